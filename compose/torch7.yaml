# Torch7 with its compile caches kept in volumes. Written by `warmcontainer generate compose`.
# cutorch and cudnn initialise every GPU that they can see, so give it only those that it uses.

x-warm: &warm
  image: my-torch7:latest
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}
  environment:
    CUDA_CACHE_PATH: /var/cache/warmcontainer/cuda
    CUDA_CACHE_MAXSIZE: "4294967296"
  volumes:
    - warm-driver-932a06ed:/var/cache/warmcontainer/cuda:nocopy

services:
  app:
    <<: *warm
    command:
      - th
      - train.lua
    depends_on:
      app-warm-precompile: {condition: service_completed_successfully}
      app-warm-up: {condition: service_completed_successfully, required: false}

  # Fills the caches first. If it fails, the service still starts.
  app-warm-up:
    <<: *warm
    depends_on:
      app-warm-precompile: {condition: service_completed_successfully}
    restart: "no"
    healthcheck: {disable: true}
    entrypoint: [luajit]
    command:
      - "-e"
      - |
        local torch, nn = require("torch"), require("nn")
        local gpu, problem = pcall(require, "cunn")
        if not gpu then
          print("Torch7 cannot use a GPU: " .. tostring(problem):match("[^\n]*"))
        end
        local has_cudnn, cudnn = false, nil
        if gpu then
          has_cudnn, cudnn = pcall(require, "cudnn")
        end

        local model = nn.Sequential()
        model:add((has_cudnn and cudnn or nn).SpatialConvolution(3, 16, 3, 3))
        model:add(nn.View(16 * 30 * 30))
        model:add(nn.Linear(16 * 30 * 30, 10))
        local input = torch.ones(8, 3, 32, 32)
        if gpu then
          model, input = model:cuda(), input:cuda()
        end
        local output = model:forward(input)
        local total = model:backward(input, output:clone():fill(1)):sum()
        assert(total == total, "Torch7 computed a gradient that is not a number")
        print("warmed Torch7 on the " .. (gpu and "GPU" or "CPU"))

  # Opens the volumes to any user, and adds the cache entries that the image has.
  app-warm-prepare:
    image: my-torch7:latest
    user: "0:0"
    network_mode: none
    volumes:
      - warm-driver-932a06ed:/warmcontainer/warm-driver-932a06ed
    command: [
      cuda, /var/cache/warmcontainer/cuda, warm-driver-932a06ed,
      cuda, /root/.nv/ComputeCache, warm-driver-932a06ed,
      ]
    entrypoint:
      - /bin/sh
      - "-c"
      - |
        umask 0 && mkdir -p /warmcontainer && cd /warmcontainer || exit
        chmod 700 . 2>/dev/null
        # Triton before 3.4 builds two helpers for one Python, and would hand them to any other.
        python=$$(for folder in $$(echo "$$PATH" | tr : ' ') /usr/bin /usr/local/bin /opt/*/bin; do
          for path in "$$folder"/python3.[0-9] "$$folder"/python3.[0-9][0-9]; do
            [ ! -e "$$path" ] || echo "$${path##*/}"
          done
        done)
        add() {
          for new in "$$1"/* "$$1"/.[!.]*; do
            name=$${new##*/}
            if [ "$$foreign" ] && [ -e "$$new/cuda_utils.so" -o -e "$$new/__triton_launcher.so" ]; then :
            elif [ -d "$$new" ] && [ -d "$$2/$$name" ]; then add "$$new" "$$2/$$name"
            elif [ -e "$$new" ] && [ ! -e "$$2/$$name" ]; then
              cp -pR "$$new" "$$tmp" 2>/dev/null && mv "$$tmp/$$name" "$$2" || echo "could not add $$new" >&2
            fi
          done
        }
        while [ $$# -gt 0 ]; do
          mkdir -p "$$3" && tmp=$$(mktemp -d "$$3/.XXXXXX") || exit
          if [ "$$1" = triton ] && [ -n "$$python" ] && [ "$$python" != "$$(cat "$$3.python" 2>/dev/null)" ]; then
            rm -f "$$3"/*/cuda_utils.so "$$3"/*/__triton_launcher.so
            echo "$$python" >"$$3.python"
          fi
          # A cache image has no Python, and may come from another.
          foreign=; [ -n "$$python" ] && [ "$$2" = "$${2#/warmcontainer-seed/}" ] || foreign=1
          if [ -d "$$2" ] && { [ "$$1" = "$${1%:*}" ] || fits "$$1"; }; then add "$$2" "$$3"; fi
          if [ "$$1" = cuda ]; then
            hex="0 1 2 3 4 5 6 7 8 9 a b c d e f"
            (cd "$$3" && mkdir -p $$(for a in $$hex; do for b in $$hex; do echo $$a/$$b; done; done))
            [ -s "$$3/index" ] || { printf 'A\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0' >"$$tmp/index" && mv "$$tmp/index" "$$3"; }
          fi
          rm -rf "$$tmp"; chmod -R a+rwX "$$3"
          # Without a listing, a user finds only the bytecode of the sources that it can read.
          [ "$$1" != bytecode ] || chmod 311 "$$3"/?? "$$3" 2>/dev/null
          shift 3
        done
      - prepare

  # Compiles on every core what the driver's cache lacks, or else does nothing.
  app-warm-precompile:
    image: my-torch7:latest
    depends_on:
      app-warm-prepare: {condition: service_completed_successfully}
    user: "0:0"
    network_mode: none
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}
    volumes:
      - warm-driver-932a06ed:/warmcontainer/warm-driver-932a06ed
    entrypoint:
      - /bin/sh
      - "-c"
      - "\"$$(command -v python3 || command -v python || echo python)\" -c \"$$0\" \"$$@\"; exit 0"
      - |
        # Compiles PTX on every core. Arguments: the driver's cache, then libraries by path or by name.
        # It prints the counts as one JSON line. Python 2.7 must be able to run it.
        import collections, ctypes, fcntl, fnmatch, glob, hashlib, json, mmap, os, re, shutil, struct, sys

        IS_REPEAT = bool(os.environ.get("PRECOMPILE_AGAIN"))  # `warm` sets this.
        FIRST_LAZY_PTX, WORKER_BYTES, MAX_ATTEMPTS = (7, 7), 1 << 30, 2
        FATBIN_MAGIC, FATBIN_SECTION, PTX_KIND = b"\x50\xed\x55\xba", b".nv_fatbin\0", 1
        ELF_HEADER = struct.Struct("<40xQ12xHH")  # Section table, section count, section of names
        SECTION = struct.Struct("<I20xQQ24x")  # Name, offset, size
        FATBIN = struct.Struct("<8xQ")  # Size of its entries
        ENTRY = struct.Struct("<H2xIQ8xHH")  # Kind, header size, code size, minor and major version
        NUMBER_BYTES = 8
        Module = collections.namedtuple("Module", "ptx_bytes data start stop")


        def find_libraries(wanted):
            """Return the files that the arguments name, by path or by a pattern for the file name."""
            names = [word for word in wanted if word[0] != "/"]
            found = set(word for word in wanted if word[0] == "/")
            roots = sys.path + os.environ.get("LD_LIBRARY_PATH", "").split(":")
            roots += ["/lib", "/usr/lib", "/usr/local/lib", "/usr/local/cuda", "/root/torch/install/lib"]
            for root in set(map(os.path.realpath, filter(os.path.isabs, roots))) if names else ():
                for folder, _, files in os.walk(root):
                    found.update(folder + "/" + f for name in names for f in fnmatch.filter(files, name))
            return sorted(set(map(os.path.realpath, filter(os.path.isfile, found))))


        def read_modules(path, takes_lazy):
            """Yield the library's modules that have PTX. Lazily loaded ones count only if asked for."""
            with open(path, "rb") as file:
                data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            table, count, names_index = ELF_HEADER.unpack_from(data)
            sections = [SECTION.unpack_from(data, table + SECTION.size * n) for n in range(count)]
            for name_offset, offset, size in sections:
                name_at = sections[names_index][1] + name_offset
                if data[name_at : name_at + len(FATBIN_SECTION)] != FATBIN_SECTION:
                    continue
                start = data.find(FATBIN_MAGIC, offset, offset + size)
                while start >= 0:
                    stop = start + FATBIN.size + FATBIN.unpack_from(data, start)[0]
                    ptx_bytes = largest_ptx(data, start + FATBIN.size, stop, takes_lazy)
                    if ptx_bytes:
                        yield Module(ptx_bytes, data, start, stop)
                    start = data.find(FATBIN_MAGIC, stop, offset + size)


        def largest_ptx(data, position, stop, takes_lazy):
            """Return the size of the largest PTX among a module's entries, or 0."""
            largest = 0
            while position < stop:
                kind, header_bytes, code_bytes, minor, major = ENTRY.unpack_from(data, position)
                if kind == PTX_KIND and (takes_lazy or (major, minor) < FIRST_LAZY_PTX):
                    largest = max(largest, code_bytes)
                position += max(header_bytes, 1) + code_bytes
            return largest


        def start_driver(cuda, folder, may_compile, needs_context):
            """Start the driver in this process, with `folder` as its cache."""
            os.environ.update(CUDA_CACHE_PATH=folder, CUDA_CACHE_MAXSIZE=str((1 << 32) - 1))
            os.environ.update(CUDA_DISABLE_PTX_JIT="0" if may_compile else "1", CUDA_MODULE_LOADING="LAZY")
            if cuda.cuInit(0):
                raise OSError("the CUDA driver did not start")
            if needs_context:
                context = ctypes.c_void_p()
                cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
                cuda.cuCtxSetCurrent(context)


        def load(cuda, module, as_library):
            """Have the driver load the module, and return whether it could."""
            handle, code = ctypes.c_void_p(), module.data[module.start : module.stop]
            if as_library:
                failed = cuda.cuLibraryLoadData(ctypes.byref(handle), code, None, None, 0, None, None, 0)
            else:
                failed = cuda.cuModuleLoadData(ctypes.byref(handle), code)
            if not failed:
                (cuda.cuLibraryUnload if as_library else cuda.cuModuleUnload)(handle)
            return not failed


        def cgroup_numbers(pattern):
            """Return the numbers in a cgroup's file. No limit reads as a very large one."""
            words = " ".join(open(path).read() for path in sorted(glob.glob("/sys/fs/cgroup/" + pattern)))
            return [int(word) if word.isdigit() else 1 << 62 for word in words.split()]


        def worker_count(has_libraries):
            """Return how many workers the container's cores and memory allow."""
            mask = re.search(r"Cpus_allowed:\s*(\S+)", open("/proc/self/status").read()).group(1)
            limits = [bin(int(mask.replace(",", ""), 16)).count("1"), int(os.environ.get("JOBS", 999))]
            cpu = cgroup_numbers("cpu.max")
            cpu = cpu or cgroup_numbers("cpu/cpu.cfs_quota_us") + cgroup_numbers("cpu/cpu.cfs_period_us")
            if cpu:
                quota, period = cpu
                limits.append((quota + period - 1) // period)
            memory = cgroup_numbers("memory.max") + cgroup_numbers("memory/memory.limit_in_bytes")
            memory.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
            limits.append(min(memory) // WORKER_BYTES)
            if not has_libraries:
                limits.append(4)  # An old driver takes half a gigabyte of the GPU for each process.
            return max(1, min(limits))


        def work(cuda, modules, cache, todo_fd, done_fd):
            """Compile each module whose number arrives, and write a byte for each new entry."""
            # Its own cache: processes that share one miss while another holds the index.
            folder = "%s/.precompiling/%d" % (cache, os.getpid())
            has_libraries = hasattr(cuda, "cuLibraryLoadData")
            for turn, number in enumerate(iter(lambda: os.read(todo_fd, NUMBER_BYTES), b"")):
                if turn == 0:
                    os.makedirs(folder)
                    start_driver(cuda, folder, True, not has_libraries)
                if load(cuda, modules[int(number)], has_libraries):
                    for entry in glob.glob(folder + "/?/?/*"):
                        os.chmod(entry, 0o666)
                        os.rename(entry, cache + entry[len(folder) :])
                        os.write(done_fd, b".")


        def start_workers(cuda, modules, cache, count):
            """Fork the workers. Return the pipe that takes module numbers, and the one of results."""
            (todo_fd, offer_fd), (results_fd, done_fd) = os.pipe(), os.pipe()
            for _ in range(count):
                if os.fork() == 0:
                    try:
                        os.close(offer_fd)
                        work(cuda, modules, cache, todo_fd, done_fd)
                    finally:
                        os._exit(0)
            os.close(todo_fd)
            os.close(done_fd)
            return offer_fd, results_fd


        def identity(cuda, paths):
            """Return a digest of the GPU's name, the driver and the libraries."""
            name = ctypes.create_string_buffer(256)
            cuda.cuDeviceGetName(name, 256, 0)
            driver = sorted(set(re.findall(r"\S*libcuda\.so\S*", open("/proc/self/maps").read())))
            files = [(path, os.path.getsize(path), int(os.path.getmtime(path))) for path in driver + paths]
            return hashlib.sha256(repr([name.value, files]).encode()).hexdigest()[:16]


        def precompile(cache, paths, modules):
            """Hand the workers each module that the cache lacks. Return how many were new and cached."""
            cuda = ctypes.CDLL("libcuda.so.1")
            fcntl.flock(os.open(cache, os.O_RDONLY), fcntl.LOCK_EX)
            cores = worker_count(hasattr(cuda, "cuLibraryLoadData"))
            # A process cannot fork once its driver has started.
            offer_fd, results_fd = start_workers(cuda, modules, cache, cores)
            shutil.rmtree(cache + "/.precompiling", True)
            start_driver(cuda, cache, False, True)
            # Attempts are counted first, so that one which is killed cannot hold a pod up for ever.
            with open(cache + "/.precompiled-" + identity(cuda, paths), "ab", 0) as attempts:
                if os.fstat(attempts.fileno()).st_size >= MAX_ATTEMPTS and not IS_REPEAT:
                    return 0, 0
                attempts.write(b".")
                cached = 0
                for number, module in enumerate(modules):
                    # As a library, it would load without an error even where the JIT was needed.
                    if load(cuda, module, False):
                        cached += 1
                    else:
                        os.write(offer_fd, str(number).rjust(NUMBER_BYTES).encode())
                os.close(offer_fd)
                cuda.cuDevicePrimaryCtxRelease(0)
                compiled = len(os.fdopen(results_fd, "rb").read())
                attempts.write(b"." * MAX_ATTEMPTS)
            shutil.rmtree(cache + "/.precompiling", True)
            said = "compiled %d modules on %d cores, %d were cached already\n"
            sys.stderr.write(said % (compiled, cores, cached))
            return compiled, cached


        def main(cache, wanted):
            """Compile the modules of the wanted libraries, largest first, and print the counts as JSON."""
            os.umask(0)
            paths, modules = find_libraries(wanted), []
            for path in paths:
                try:
                    modules += read_modules(path, IS_REPEAT and path in wanted)
                except (EnvironmentError, ValueError, IndexError, OverflowError, struct.error):
                    sys.stderr.write("could not read " + path + "\n")
            modules.sort(key=lambda module: -module.ptx_bytes)
            try:
                compiled, cached = precompile(cache, paths, modules) if modules else (0, 0)
            except EnvironmentError as error:
                sys.exit("did not precompile: %s" % error)
            print(json.dumps({"compiled": compiled, "cached": cached}))


        main(sys.argv[1], sys.argv[2:])
      - /warmcontainer/warm-driver-932a06ed
      - "libcublas*.so*"
      - "libcudnn*.so*"
      - "libcurand.so*"
      - "libtensorflow*.so*"
      - "_pywrap_tensorflow*.so"
      - libmxnet.so
      - "libTHC*.so*"
      - "libtorch*.so"

volumes:
  warm-driver-932a06ed:
