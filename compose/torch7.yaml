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
          [ ! -d "$$2" ] || add "$$2" "$$3"
          if [ "$$1" = cuda ]; then
            hex="0 1 2 3 4 5 6 7 8 9 a b c d e f"
            (cd "$$3" && mkdir -p $$(for a in $$hex; do for b in $$hex; do echo $$a/$$b; done; done))
            [ -s "$$3/index" ] || { printf 'A\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0' >"$$tmp/index" && mv "$$tmp/index" "$$3"; }
          fi
          rm -rf "$$tmp"; chmod -R a+rwX "$$3"; shift 3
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
        # Python 2.7 must be able to run it.
        import ctypes, fcntl, fnmatch, glob, hashlib, mmap, os, re, shutil, struct, sys

        cache, wanted = sys.argv[1], sys.argv[2:]
        AGAIN, LAZY_PTX, WORKER_BYTES, TRIES = os.environ.get("PRECOMPILE_AGAIN"), (7, 7), 1 << 30, 2


        def libraries():
            names = [word for word in wanted if word[0] != "/"]
            found = set(word for word in wanted if word[0] == "/")
            roots = sys.path + os.environ.get("LD_LIBRARY_PATH", "").split(":")
            roots += ["/lib", "/usr/lib", "/usr/local/lib", "/usr/local/cuda", "/root/torch/install/lib"]
            for root in set(map(os.path.realpath, filter(os.path.isabs, roots))) if names else ():
                for folder, _, files in os.walk(root):
                    found.update(folder + "/" + f for name in names for f in fnmatch.filter(files, name))
            return sorted(set(map(os.path.realpath, filter(os.path.isfile, found))))


        def modules(path):
            with open(path, "rb") as file:
                data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            table, count, names = struct.unpack_from("<40xQ12xHH", data)
            sections = [struct.unpack_from("<I20xQQ", data, table + 64 * n) for n in range(count)]
            for name, at, size in sections:
                end, name = at + size, name + sections[names][1]
                while data[name : name + 11] == b".nv_fatbin\0":
                    at = data.find(b"\x50\xed\x55\xba", at, end)
                    if at < 0:
                        break
                    start, stop, ptx = at, at + 16 + struct.unpack_from("<Q", data, at + 8)[0], 0
                    at += 16
                    while at < stop:
                        kind, head, body, minor, major = struct.unpack_from("<H2xIQ8xHH", data, at)
                        if kind == 1 and ((AGAIN and path in wanted) or (major, minor) < LAZY_PTX):
                            ptx = max(ptx, body)
                        at += max(head, 1) + body
                    if ptx:
                        yield ptx, data, start, stop


        def start_driver(folder, may_compile):
            os.environ.update(CUDA_CACHE_PATH=folder, CUDA_CACHE_MAXSIZE=str((1 << 32) - 1))
            os.environ.update(CUDA_DISABLE_PTX_JIT=str(1 - may_compile), CUDA_MODULE_LOADING="LAZY")
            if cuda.cuInit(0):
                raise OSError("the CUDA driver did not start")
            if API == "cuModule":
                context = ctypes.c_void_p()
                cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
                cuda.cuCtxSetCurrent(context)


        def loads(job):
            handle, (_, data, start, stop) = ctypes.c_void_p(), job
            options = (None, None, 0) * 2 * (API == "cuLibrary")
            failed = getattr(cuda, API + "LoadData")(ctypes.byref(handle), data[start:stop], *options)
            if not failed:
                getattr(cuda, API + "Unload")(handle)
            return not failed


        def numbers(pattern):
            words = " ".join(open(path).read() for path in sorted(glob.glob("/sys/fs/cgroup/" + pattern)))
            return [int(word) if word.isdigit() else 1 << 62 for word in words.split()]


        def worker_count():
            mask = re.search(r"Cpus_allowed:\s*(\S+)", open("/proc/self/status").read()).group(1)
            limits = [bin(int(mask.replace(",", ""), 16)).count("1"), int(os.environ.get("JOBS", 999))]
            cpu = numbers("cpu.max") or numbers("cpu/cpu.cfs_quota_us") + numbers("cpu/cpu.cfs_period_us")
            limits += [-(-cpu[0] // cpu[1])] if cpu else []
            memory = numbers("memory.max") + numbers("memory/memory.limit_in_bytes")
            memory.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
            # An old driver takes half a gigabyte of the GPU for each process.
            return max(1, min(limits + [min(memory) // WORKER_BYTES] + [4] * (API == "cuModule")))


        def work(folder):  # Its own cache: processes that share one miss while another holds the index.
            for turn, number in enumerate(iter(lambda: os.read(todo, 8), b"")):
                if not turn:
                    os.makedirs(folder)
                    start_driver(folder, 1)
                for entry in glob.glob(folder + "/?/?/*") if loads(jobs[int(number)]) else ():
                    os.chmod(entry, 0o666)
                    os.rename(entry, cache + entry[len(folder) :])
                    os.write(done, b".")


        def identity():
            name = ctypes.create_string_buffer(256)
            cuda.cuDeviceGetName(name, 256, 0)
            driver = sorted(set(re.findall(r"\S*libcuda\.so\S*", open("/proc/self/maps").read())))
            files = [(path, os.path.getsize(path), int(os.path.getmtime(path))) for path in driver + paths]
            return hashlib.sha256(repr([name.value, files]).encode()).hexdigest()[:16]


        os.umask(0)
        paths, jobs, workers = libraries(), [], []
        for path in paths:
            try:
                jobs += modules(path)
            except (EnvironmentError, ValueError, IndexError, OverflowError, struct.error):
                sys.stderr.write("could not read " + path + "\n")
        jobs.sort(key=lambda job: -job[0])
        cached, work_folder = 0, cache + "/.precompiling"
        (todo, offer), (results, done) = os.pipe(), os.pipe()
        try:
            if jobs:
                cuda = ctypes.CDLL("libcuda.so.1")
                API = "cuLibrary" if hasattr(cuda, "cuLibraryLoadData") else "cuModule"
                fcntl.flock(os.open(cache, os.O_RDONLY), fcntl.LOCK_EX)
                for _ in range(worker_count()):  # A process cannot fork once its driver has started.
                    workers.append(os.fork())
                    if not workers[-1]:
                        try:
                            os.close(offer)
                            work(work_folder + "/" + str(os.getpid()))
                        finally:
                            os._exit(0)
                os.close(todo)
                shutil.rmtree(work_folder, True)
                API = "cuModule"  # A library loads without an error even where the JIT was needed.
                start_driver(cache, 0)
                # Attempts are counted first, so that one which is killed cannot hold a pod up for ever.
                with open(cache + "/.precompiled-" + identity(), "ab", 0) as attempts:
                    if os.fstat(attempts.fileno()).st_size >= TRIES and not AGAIN:
                        sys.exit()
                    attempts.write(b".")
                    for number, job in enumerate(jobs):
                        if loads(job):
                            cached += 1
                        else:
                            os.write(offer, ("%8d" % number).encode())
                    os.close(offer)
                    os.close(done)
                    cuda.cuDevicePrimaryCtxRelease(0)
                    compiled = len(os.fdopen(results, "rb").read())
                    attempts.write(b"." * TRIES)
                shutil.rmtree(work_folder, True)
                said = "compiled %d modules on %d cores, %d were cached already\n"
                sys.stderr.write(said % (compiled, len(workers), cached))
        except EnvironmentError as error:
            sys.exit("did not precompile: %s" % error)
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
