# MXNet with its compile caches kept in volumes. Written by `warmcontainer generate compose`.
# No cache saves MXNet's convolution search. MXNET_CUDNN_AUTOTUNE_DEFAULT=0 skips it, and may
# cost throughput.

x-warm: &warm
  image: mxnet/python:1.6.0_gpu_cu101_py3
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}
  environment:
    CUDA_CACHE_PATH: /var/cache/warmcontainer/cuda
    CUDA_CACHE_MAXSIZE: "4294967296"
  volumes:
    - warm-driver-e74b7eb2:/var/cache/warmcontainer/cuda:nocopy

services:
  app:
    <<: *warm
    command:
      - python3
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
      - mxnet
      - |
        import mxnet as mx

        # Before 1.3 there is no way to ask, and trying a GPU that is not there aborts the process.
        count_gpus = getattr(mx.context, "num_gpus", lambda: 1)
        context = mx.gpu() if count_gpus() else mx.cpu()


        def results(value):
            x, k = mx.nd.full((8, 3, 32, 32), value, context), mx.nd.ones((16, 3, 3, 3), context)
            x.attach_grad()
            k.attach_grad()
            with mx.autograd.record():
                features = mx.nd.Convolution(x, k, kernel=(3, 3), num_filter=16, no_bias=True)
            features.backward()
            product = mx.nd.dot(x.reshape((-1, 16)), mx.nd.ones((16, 10), context))
            return [array.asnumpy() for array in (mx.nd.relu(x) * 2, product, features, k.grad)]


        # Twice, because a broken algorithm may leave the right answer of its first trial in memory.
        names = ("element-wise", "matrix product", "convolution forward", "convolution backward")
        wrong = [
            name
            for value in (1.0, 3.0)
            for name, got, factor in zip(names, results(value), (2, 16, 27, 7200))
            if not abs(got / (factor * value) - 1).max() < 0.01
        ]
        if wrong:
            raise SystemExit("MXNet computed wrong numbers in: " + ", ".join(sorted(set(wrong))))
        print("warmed MXNet %s on the %s" % (mx.__version__, context.device_type.upper()))

  # Opens the volumes to any user, and adds the cache entries that the image has.
  app-warm-prepare:
    image: mxnet/python:1.6.0_gpu_cu101_py3
    user: "0:0"
    network_mode: none
    volumes:
      - warm-driver-e74b7eb2:/warmcontainer/warm-driver-e74b7eb2
    command: [
      cuda, /var/cache/warmcontainer/cuda, warm-driver-e74b7eb2,
      cuda, /root/.nv/ComputeCache, warm-driver-e74b7eb2,
      ]
    entrypoint:
      - /bin/sh
      - "-c"
      - |
        umask 0 && mkdir -p /warmcontainer && cd /warmcontainer || exit
        chmod 700 . 2>/dev/null
        add() {
          for new in "$$1"/* "$$1"/.[!.]*; do
            name=$${new##*/}
            if [ -d "$$new" ] && [ -d "$$2/$$name" ]; then add "$$new" "$$2/$$name"
            elif [ -e "$$new" ] && [ ! -e "$$2/$$name" ]; then
              cp -pR "$$new" "$$tmp" 2>/dev/null && mv "$$tmp/$$name" "$$2" || echo "could not add $$new" >&2
            fi
          done
        }
        while [ $$# -gt 0 ]; do
          mkdir -p "$$3" && tmp=$$(mktemp -d "$$3/.XXXXXX") || exit
          [ ! -d "$$2" ] || add "$$2" "$$3"
          if [ "$$1" = cuda ]; then
            hex="0 1 2 3 4 5 6 7 8 9 a b c d e f"
            (cd "$$3" && mkdir -p $$(for a in $$hex; do for b in $$hex; do echo $$a/$$b; done; done))
            [ -s "$$3/index" ] || { printf 'A\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0' >"$$tmp/index" && mv "$$tmp/index" "$$3"; }
          fi
          rm -rf "$$tmp"; chmod -R a+rwX "$$3"; shift 3
        done
      - prepare

volumes:
  warm-driver-e74b7eb2:
