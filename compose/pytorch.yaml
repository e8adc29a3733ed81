# PyTorch with its compile caches kept in volumes. Written by `warmcontainer generate compose`.
# Compiled extensions are valid for one image only, so they are kept only if it is named by digest.

x-warm: &warm
  image: pytorch/pytorch:2.4.0-cuda12.1-cudnn9-runtime
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}
  environment:
    CUDA_CACHE_PATH: /var/cache/warmcontainer/cuda
    CUDA_CACHE_MAXSIZE: "4294967296"
    TORCHINDUCTOR_CACHE_DIR: /var/cache/warmcontainer/cpu/inductor
    TRITON_CACHE_DIR: /var/cache/warmcontainer/tag/triton
    PYTORCH_KERNEL_CACHE_PATH: /var/cache/warmcontainer/tag/jiterator
    DG_JIT_CACHE_DIR: /var/cache/warmcontainer/tag/deepgemm
    CUDA_TILE_CACHE_DIR: /var/cache/warmcontainer/tag/cutile
  volumes:
    - warm-driver-d3119ea9:/var/cache/warmcontainer/cuda:nocopy
    - warm-cpu-d89cecc6:/var/cache/warmcontainer/cpu:nocopy
    - warm-tag-83b2ed9b:/var/cache/warmcontainer/tag:nocopy
    - {type: tmpfs, target: "/var/cache/warmcontainer/cpu/inductor/aotautograd", tmpfs: {mode: 1023}}

services:
  app:
    <<: *warm
    command:
      - python
      - train.py
    depends_on:
      app-warm-prepare: {condition: service_completed_successfully}
      app-warm-up: {condition: service_completed_successfully, required: false}

  # Fills the caches first. If it fails, the service still starts.
  app-warm-up:
    <<: *warm
    depends_on:
      app-warm-prepare: {condition: service_completed_successfully}
    restart: "no"
    healthcheck: {disable: true}
    entrypoint: [/bin/sh]
    command:
      - "-c"
      - |
        has="import importlib.util as u, sys; sys.exit(not u.find_spec('$$1'))"
        if python3 -c "$$has" 2>/dev/null || ! command -v python >/dev/null; then exec python3 -c "$$2"; fi
        exec python -c "$$2"
      - warm-up
      - torch
      - |
        import torch

        gpu = torch.cuda.is_available()
        device = "cuda" if gpu else "cpu"


        def results(value):
            x = torch.full((8, 3, 32, 32), value, device=device, requires_grad=True)
            k = torch.ones((16, 3, 3, 3), device=device, requires_grad=True)
            features = torch.nn.functional.conv2d(x, k)
            features.sum().backward()
            return x.relu() * 2, x.reshape(-1, 16).mm(torch.ones((16, 10), device=device)), features, k.grad


        # Twice, because a broken algorithm may leave the right answer of its first trial in memory.
        names = ("element-wise", "matrix product", "convolution forward", "convolution backward")
        wrong = [
            name
            for value in (1.0, 3.0)
            for name, got, factor in zip(names, results(value), (2, 16, 27, 7200))
            if not abs(got / (factor * value) - 1).max() < 0.01
        ]
        if wrong:
            raise SystemExit("PyTorch computed wrong numbers in: " + ", ".join(sorted(set(wrong))))
        print("warmed PyTorch %s on the %s" % (torch.__version__, "GPU" if gpu else "CPU"))

  # Opens the volumes to any user, and adds the cache entries that the image has.
  app-warm-prepare:
    image: pytorch/pytorch:2.4.0-cuda12.1-cudnn9-runtime
    user: "0:0"
    network_mode: none
    volumes:
      - warm-driver-d3119ea9:/warmcontainer/warm-driver-d3119ea9
      - warm-cpu-d89cecc6:/warmcontainer/warm-cpu-d89cecc6
      - warm-tag-83b2ed9b:/warmcontainer/warm-tag-83b2ed9b
    command: [
      cuda, /var/cache/warmcontainer/cuda, warm-driver-d3119ea9,
      cuda, /root/.nv/ComputeCache, warm-driver-d3119ea9,
      inductor, /var/cache/warmcontainer/cpu/inductor, warm-cpu-d89cecc6/inductor,
      triton, /var/cache/warmcontainer/tag/triton, warm-tag-83b2ed9b/triton,
      jiterator, /var/cache/warmcontainer/tag/jiterator, warm-tag-83b2ed9b/jiterator,
      deepgemm, /var/cache/warmcontainer/tag/deepgemm, warm-tag-83b2ed9b/deepgemm,
      cutile, /var/cache/warmcontainer/tag/cutile, warm-tag-83b2ed9b/cutile,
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

volumes:
  warm-driver-d3119ea9:
  warm-cpu-d89cecc6:
  warm-tag-83b2ed9b:
