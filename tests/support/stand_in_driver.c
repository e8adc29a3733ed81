/* Stands in for libcuda and NVML where there is no GPU, with the cache behaviour that was measured
 * on the real driver. With -DWORKLOAD it is also a program that loads a library's modules.
 *
 * A module's PTX steers it: "takes N" costs N ms of CPU, "gate NAME" waits for that file in
 * $STAND_IN_DIR, "crash" and "reject" fail, and "unsplittable" fails on several threads. Each
 * compile is logged to $STAND_IN_DIR/compiled. $STAND_IN_SPLIT breaks split compiles: "refused",
 * "other-code", "other-key" or "unfound". */
#define _GNU_SOURCE
#include <dirent.h>
#include <elf.h>
#include <fcntl.h>
#include <stdint.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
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

static void note(const char *file, const char *ptx, int threads) {
  if (*ptx == '.') ptx = "probe";
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", setting("STAND_IN_DIR", "/nowhere"), file);
  FILE *log = fopen(path, "a");
  if (!log) return;
#ifdef WORKLOAD
  const char *who = "workload";
#else
  const char *who = "worker";
#endif
  fprintf(log, "%.*s %s %s %d %d %d\n", (int)strcspn(ptx, " "), ptx, who, arch(), getpid(),
          getpriority(PRIO_PROCESS, 0), threads);
  fclose(log);
}

static int is_broken(const char *how) { return !strcmp(setting("STAND_IN_SPLIT", ""), how); }

struct cubin { /* One kernel, and a note that tells how it was compiled. */
  Elf64_Ehdr header;
  Elf64_Shdr sections[3];
  char names[24];
  uint64_t code, note;
};

static struct cubin cubin_of(uint64_t code, uint64_t note) {
  return (struct cubin){
      {ELFMAG, .e_shoff = 64, .e_shentsize = 64, .e_shnum = 3},
      {{.sh_offset = 256, .sh_size = 24}, {1, 1, .sh_offset = 280, .sh_size = 8},
       {9, 7, .sh_offset = 288, .sh_size = 8}},
      "\0.text.k\0.note", code, note};
}

static uint64_t fnv(const char *bytes, size_t size) {
  uint64_t hash = 14695981039346656037u;
  while (size--) hash = (hash ^ (unsigned char)*bytes++) * 1099511628211u;
  return hash;
}

static int load(const unsigned char *module, int threads, const char *linking) {
  const char *ptx = *module == '.' ? (const char *)module
                                   : strndup((const char *)module + 80, *(uint64_t *)(module + 24));
  const char *cache = setting("CUDA_CACHE_PATH", "/nowhere"), *word;
  char *key, path[4096], index[4096], split[40] = "";
  if (threads > 1) sprintf(split, "--split-compile=%d%s", threads, is_broken("other-key") ? " " : "");
  if (threads > 1 && (is_broken("refused") || strstr(ptx, "unsplittable"))) return 1;
  uint64_t key_bytes =
      asprintf(&key, "Jan  1 202612:00:00HOST64sm_%s%s%c %s%s", arch(), ptx, 0, linking, split);
  uint64_t name = fnv(key, key_bytes), cubin_bytes = sizeof(struct cubin);
  struct cubin cubin = cubin_of(fnv(ptx, strlen(ptx)) + (threads > 1 && is_broken("other-code")), threads);
  snprintf(path, sizeof path, "%s/%lx/%lx/%014lx", cache, name >> 60, name >> 56 & 15,
           name << 8 >> 8);
  snprintf(index, sizeof index, "%s/index", cache);
  close(open(index, O_RDWR));
  int is_disabled = atoi(setting("CUDA_CACHE_DISABLE", "0"));
  FILE *found = is_disabled ? NULL : fopen(path, "r");
  if (found) { /* As the driver does, it compares the whole key. */
    char *held = calloc(1, 28 + key_bytes);
    fread(held, 1, 28 + key_bytes, found), fclose(found);
    int is_hit = !memcmp(held + 4, &key_bytes, 8) && !memcmp(held + 28, key, key_bytes);
    if (is_hit && !(*ptx == '.' && is_broken("unfound"))) return 0;
  }
  if (atoi(setting("CUDA_DISABLE_PTX_JIT", "0"))) return 223;

  note("started", ptx, threads);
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
  note("compiled", ptx, threads);
  if (is_disabled) return 0;

  for (size_t end = strlen(cache) + 2; end <= strlen(cache) + 4; end += 2)
    mkdir(strndup(path, end), 0700);
  FILE *listing = fopen(index, "a"), *entry = fopen(path, "w");
  if (!listing || !entry) return 0;
  uint32_t magic = 0x41;
  fwrite(&magic, 4, 1, entry), fwrite(&key_bytes, 8, 1, entry), fwrite(&cubin_bytes, 8, 1, entry);
  fwrite(&name, 8, 1, entry), fwrite(key, 1, key_bytes, entry), fwrite(&cubin, 1, cubin_bytes, entry);
  fclose(entry);
  fwrite(&name, 8, 1, listing), fwrite(&key_bytes, 8, 1, listing);
  fclose(listing);
  return 0;
}

int cuInit(unsigned flags) { return atoi(setting("STAND_IN_CUINIT", "0")); }
int cuDeviceGetName(char *text, int size, int device) {
  return snprintf(text, size, "Stand-in %s", arch()), 0;
}
static int has_context;
/* The checkpoint calls are steered, and logged, by files in the driver's mount. */
#define STEER "/usr/local/nvidia/"
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetUuid(char *uuid, int device) {
  return memset(uuid, access(STEER "other-gpu", F_OK) ? 'a' : 'b', 16), 0;
}
static int checkpoint_call(const char *name, int pid, char **pairs) {
  char path[99];
  FILE *log = fopen(STEER "calls", "a");
  fprintf(log, "%s%s%.32s\n", name, pairs && *pairs ? ":" : "", pairs && *pairs ? *pairs : "");
  fclose(log);
  snprintf(path, sizeof path, STEER "hang-%s", name);
  while (!access(path, F_OK)) usleep(10000);
  snprintf(path, sizeof path, STEER "fail-%s", name);
  return !access(path, F_OK) || kill(pid, 0) ? 304 : 0;
}
int cuCheckpointProcessGetState(int pid, int *state) { return *state = 0; }
/* Counts a process's running threads. Its second thread stands for the driver's own. */
static int threads_of(int pid, int *ours, int *ours_runs) {
  char path[99], line[99];
  int running = 0, seen = 0;
  snprintf(path, sizeof path, "/proc/%d/task", pid);
  DIR *folder = opendir(path);
  for (struct dirent *entry; folder && (entry = readdir(folder));) {
    if (entry->d_name[0] == '.') continue;
    snprintf(path, sizeof path, "/proc/%d/task/%d/stat", pid, atoi(entry->d_name));
    FILE *file = fopen(path, "r");
    /* The state follows the thread's name, which may hold spaces and brackets. */
    int runs = file && fgets(line, sizeof line, file) && !strchr("tTZX", strrchr(line, ')')[2]);
    if (seen++ < 2) *ours = atoi(entry->d_name), *ours_runs = runs;
    running += runs;
    if (file) fclose(file);
  }
  if (folder) closedir(folder);
  return running;
}
/* A real program crashes if another of its threads runs while the GPU's mappings are missing. */
static int moving_call(const char *name, int pid, char **pairs) {
  int ours, ours_runs = 0, running = threads_of(pid, &ours, &ours_runs);
  return checkpoint_call(name, pid, pairs) ?: running == 1 && ours_runs ? 0 : 700;
}
int cuCheckpointProcessGetRestoreThreadId(int pid, int *thread) {
  int runs;
  return threads_of(pid, thread, &runs), 0;
}
/* The GPU's memory is the host's. */
int cuCtxGetCurrent(void **context) { return *context = &has_context, 0; }
int cuCtxSynchronize(void) { return 0; }
int cuStreamCreate(void **stream, unsigned flags) { return 0; }
int cuStreamSynchronize(void *stream) { return 0; }
int cuStreamDestroy_v2(void *stream) { return 0; }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { return !(*address = malloc(size)); }
int cuMemFreeHost(void *address) { return free(address), 0; }
/* A handle is its allocation's size. New memory holds rubbish. */
static const int on_this_gpu[8] = {1, 0, 1, 7}, its_access[3] = {1, 7, 3};
int cuMemGetAllocationPropertiesFromHandle(void *properties, size_t handle) {
  return memcpy(properties, on_this_gpu, sizeof on_this_gpu), !handle;
}
int cuMemCreate(size_t *handle, size_t size, void *properties) {
  return *handle = size, memcmp(properties, on_this_gpu, sizeof on_this_gpu);
}
int cuMemMap(void *at, size_t size, size_t offset, size_t handle) { return offset || handle != size; }
int cuMemSetAccess(void *at, size_t size, void *access) {
  return memcmp(access, its_access, sizeof its_access) || mprotect(at, size, PROT_READ | PROT_WRITE) ||
         !memset(at, 255, size);
}
int cuMemsetD8_v2(void *to, int byte, size_t size) { return memset(to, byte, size), 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size) { return memcpy(to, from, size), 0; }
int cuCheckpointProcessLock(int pid) { return checkpoint_call("lock", pid, 0); }
int cuCheckpointProcessCheckpoint(int pid) { return moving_call("checkpoint", pid, 0); }
int cuCheckpointProcessRestore(int pid, char **pairs) { return moving_call("restore", pid, pairs); }
int cuCheckpointProcessUnlock(int pid) { return moving_call("unlock", pid, 0); }

int cuDeviceGet(int *device, int ordinal) { return *device = 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &has_context, 0; }
int cuDevicePrimaryCtxRelease(int device) { return has_context = 0; }
int cuCtxSetCurrent(void *context) { return has_context = context == &has_context, 0; }
int cuModuleLoadData(void **handle, const void *module) {
  return has_context ? load(module, 1, "") : 201;
}
int cuModuleUnload(void *handle) { return 0; }
#ifdef OLD_DRIVER
int cuLinkCreate_v2(unsigned count, void *options, void *values, void **link) { return 0; }
int cuLinkAddData_v2(void *link, int type, const void *module) { return load(module, 1, "-c"); }
int cuLinkDestroy(void *link) { return 0; }
#else
/* A miss with the JIT disabled is no error here: it gives a library that has no kernels. */
int cuLibraryLoadData(long *handle, const void *module, int *options, long *values, unsigned count) {
  if (*(uint32_t *)module == 0x466243b1) /* A part of -rdc code compiles, but does not link. */
    return load(**(const unsigned char ***)((char *)module + 16), 1, "-c"), 218;
  int status = load(module, count && *options == 34 ? *values : 1, "");
  return *handle = !status, status == 223 ? 0 : status;
}
int cuLibraryGetKernelCount(unsigned *count, long handle) { return *count = handle, 0; }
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

typedef struct { unsigned pid; uint64_t bytes; unsigned instances[2]; } process_t;

/* Each line of $STAND_IN_DIR/memory has a process's name, and the bytes that it holds. */
static unsigned holders(process_t found[8]) {
  char text[4096], name[16];
  unsigned count = 0;
  snprintf(text, sizeof text, "%s/memory", setting("STAND_IN_DIR", STEER));
  FILE *list = fopen(text, "r");
  for (; list && count < 8 && fscanf(list, "%15s %lu", name, &found[count].bytes) == 2; count++) {
    snprintf(text, sizeof text, "grep -sx %s /proc/[0-9]*/comm", name);
    FILE *match = popen(text, "r");
    if (!match || fscanf(match, "/proc/%u", &found[count].pid) != 1) found[count].pid = 0;
    if (match) pclose(match);
  }
  if (list) fclose(list);
  return count;
}
int nvmlDeviceGetMemoryInfo(long device, uint64_t total_free_used[3]) {
  process_t found[8];
  uint64_t used = 0, total = 80ul << 30;
  for (unsigned left = holders(found); left--;) used += found[left].bytes;
  total_free_used[0] = total, total_free_used[1] = total - used, total_free_used[2] = used;
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *count, process_t *found) {
  if (!found) return *count = 8, 7; /* NVML_ERROR_INSUFFICIENT_SIZE */
  return *count = holders(found), 0;
}

#ifdef WORKLOAD
/* Usage: workload LIBRARY [COUNT]   Loads its first COUNT modules, or all, in order. Those whose
 * names begin with "rdc" are compiled for linking. */
int main(int argc, char **argv) {
  static unsigned char data[1 << 24];
  size_t size = fread(data, 1, sizeof data, fopen(argv[1], "r"));
  int left = argc > 2 ? atoi(argv[2]) : -1;
  unsigned char *at = data;
  for (; left && (at = memmem(at, data + size - at, "\x50\xed\x55\xba", 4)); at += 4, left--)
    if (load(at, 1, memcmp(at + 80, "rdc", 3) ? "" : "-c")) return puts("load failed"), 1;
  return puts("loaded"), 0;
}
#endif
