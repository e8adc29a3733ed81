/* Stands in for libcuda and NVML where there is no GPU, with the cache behaviour that was measured
 * on the real driver. With -DWORKLOAD it is also a program that loads a library's modules.
 *
 * A module's PTX steers it: "takes N" costs N ms of CPU, "gate NAME" waits for that file in
 * $STAND_IN_DIR, "crash" and "reject" fail. Each compile is logged to $STAND_IN_DIR/compiled. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static const char *setting(const char *name, const char *otherwise) {
  const char *value = getenv(name);
  return value ? value : otherwise;
}

static const char *arch(void) { /* The GPU's UUID is "GPU-" and its architecture. */
  return setting("CUDA_VISIBLE_DEVICES", "GPU-90") + 4;
}

static void note(const char *file, const char *ptx) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", setting("STAND_IN_DIR", "/nowhere"), file);
  FILE *log = fopen(path, "a");
  if (!log) return;
#ifdef WORKLOAD
  const char *who = "workload";
#else
  const char *who = "worker";
#endif
  fprintf(log, "%.*s %s %s %d %d\n", (int)strcspn(ptx, " "), ptx, who, arch(), getpid(),
          getpriority(PRIO_PROCESS, 0));
  fclose(log);
}

static int load(const unsigned char *module) {
  const char *ptx = strndup((const char *)module + 80, *(uint64_t *)(module + 24));
  const char *cache = setting("CUDA_CACHE_PATH", "/nowhere"), *word;
  char *key, path[4096], index[4096];
  uint64_t key_bytes = asprintf(&key, "Jan  1 202612:00:00HOST64sm_%s%s", arch(), ptx) + 1;
  uint64_t name = 14695981039346656037u, cubin_bytes = 5;
  for (const char *c = key; *c; c++) name = (name ^ *c) * 1099511628211u;
  snprintf(path, sizeof path, "%s/%lx/%lx/%014lx", cache, name >> 60, name >> 56 & 15,
           name << 8 >> 8);
  snprintf(index, sizeof index, "%s/index", cache);
  close(open(index, O_RDWR));
  int is_disabled = atoi(setting("CUDA_CACHE_DISABLE", "0"));
  if (!is_disabled && access(path, R_OK) == 0) return 0;
  if (atoi(setting("CUDA_DISABLE_PTX_JIT", "0"))) return 223;

  note("started", ptx);
  if (strstr(ptx, "crash")) abort();
  if (strstr(ptx, "reject")) return 218;
  if ((word = strstr(ptx, "takes ")))
    for (clock_t end = clock() + atol(word + 6) * 1000; clock() < end;) {}
  if ((word = strstr(ptx, "gate "))) {
    char gate[4096];
    snprintf(gate, sizeof gate, "%s/%.*s", getenv("STAND_IN_DIR"), (int)strcspn(word + 5, " "),
             word + 5);
    while (access(gate, F_OK)) usleep(10000);
  }
  note("compiled", ptx);
  if (is_disabled) return 0;

  for (size_t end = strlen(cache) + 2; end <= strlen(cache) + 4; end += 2)
    mkdir(strndup(path, end), 0700);
  FILE *listing = fopen(index, "a"), *entry = fopen(path, "w");
  if (!listing || !entry) return 0;
  uint32_t magic = 0x41;
  fwrite(&magic, 4, 1, entry), fwrite(&key_bytes, 8, 1, entry), fwrite(&cubin_bytes, 8, 1, entry);
  fwrite(&name, 8, 1, entry), fwrite(key, 1, key_bytes, entry), fwrite("cubin", 1, 5, entry);
  fclose(entry);
  fwrite(&name, 8, 1, listing), fwrite(&key_bytes, 8, 1, listing);
  fclose(listing);
  return 0;
}

int cuInit(unsigned flags) { return atoi(setting("STAND_IN_CUINIT", "0")); }
#ifdef OLD_DRIVER
static int has_context;
int cuDeviceGet(int *device, int ordinal) { return *device = 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &has_context, 0; }
int cuCtxSetCurrent(void *context) { return has_context = context == &has_context, 0; }
int cuModuleLoadData(void **handle, const void *module) { return has_context ? load(module) : 201; }
int cuModuleUnload(void *handle) { return 0; }
#else
int cuLibraryLoadData(void **handle, const void *module) { return load(module); }
int cuLibraryUnload(void *handle) { return 0; }
#endif

static int gpu_arch(long position) { /* STAND_IN_ARCHS is a list such as "90 75". */
  return atoi(setting("STAND_IN_ARCHS", "90") + 3 * position);
}
int nvmlInitWithFlags(unsigned flags) {
  if (!strcmp(setting("STAND_IN_NVML", ""), "hangs")) pause();
  if (!strcmp(setting("STAND_IN_NVML", ""), "crashes")) abort();
  return strcmp(setting("STAND_IN_NVML", ""), "fails") ? 0 : 18;
}
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  return snprintf(text, size, "%s", setting("STAND_IN_DRIVER", "580.1.1")), 0;
}
int nvmlDeviceGetCount_v2(unsigned *count) {
  return *count = (strlen(setting("STAND_IN_ARCHS", "90")) + 1) / 3, 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) {
  return *device = gpu_arch(index), 0;
}
int nvmlDeviceGetCudaComputeCapability(long device, int *major, int *minor) {
  return *major = device / 10, *minor = device % 10, 0;
}
int nvmlDeviceGetName(long device, char *text, unsigned size) {
  return snprintf(text, size, "Stand-in %ld", device), 0;
}
int nvmlDeviceGetUUID(long device, char *text, unsigned size) {
  return snprintf(text, size, "GPU-%ld", device), 0;
}

#ifdef WORKLOAD
/* Usage: workload LIBRARY [COUNT]   Loads its first COUNT modules, or all, in order. */
int main(int argc, char **argv) {
  static unsigned char data[1 << 22];
  size_t size = fread(data, 1, sizeof data, fopen(argv[1], "r"));
  int left = argc > 2 ? atoi(argv[2]) : -1;
  unsigned char *at = data;
  for (; left && (at = memmem(at, data + size - at, "\x50\xed\x55\xba", 4)); at += 4, left--)
    if (load(at)) return puts("load failed"), 1;
  return puts("loaded"), 0;
}
#endif
