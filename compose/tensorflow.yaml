# TensorFlow with its compile caches kept in volumes. Written by `warmcontainer generate compose`.
# XLA's caches are valid for one image only, so they are kept only if it is named by digest.

x-warm: &warm
  image: tensorflow/tensorflow:2.1.0-gpu-py3
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}
  environment:
    CUDA_CACHE_PATH: /var/cache/warmcontainer/cuda
    CUDA_CACHE_MAXSIZE: "4294967296"
  volumes:
    - warm-driver-07913723:/var/cache/warmcontainer/cuda:nocopy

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
      - tensorflow
      - |
        import os

        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        import tensorflow as tf
        from tensorflow.python.client import device_lib

        gpu = any(device.device_type == "GPU" for device in device_lib.list_local_devices())


        def results(value):
            # Variables, because TensorFlow would work out a graph of constants on the CPU.
            x, k = tf.Variable(tf.fill([8, 32, 32, 3], value)), tf.Variable(tf.ones([3, 3, 3, 16]))
            found = [tf.nn.relu(x) * 2, tf.matmul(tf.reshape(x, [-1, 16]), tf.ones([16, 10]))]
            if tf.__version__.startswith("1."):
                features = tf.nn.conv2d(x, k, [1, 1, 1, 1], "VALID")
                with tf.Session() as session:
                    session.run(tf.global_variables_initializer())
                    return session.run(found + [features] + tf.gradients(features, [k, x]))
            with tf.GradientTape() as tape:
                features = tf.nn.conv2d(x, k, [1, 1, 1, 1], "VALID")
            return [tensor.numpy() for tensor in found + [features] + tape.gradient(features, [k, x])]


        # Twice, because a broken algorithm may leave the right answer of its first trial in memory.
        names = ("element-wise", "matrix product", "convolution forward", "convolution backward")
        wrong = [
            name
            for value in (1.0, 3.0)
            for name, got, factor in zip(names, results(value), (2, 16, 27, 7200))
            if not abs(got / (factor * value) - 1).max() < 0.01
        ]
        if wrong:
            raise SystemExit("TensorFlow computed wrong numbers in: " + ", ".join(sorted(set(wrong))))
        print("warmed TensorFlow %s on the %s" % (tf.__version__, "GPU" if gpu else "CPU"))

  # Opens the volumes to any user, and adds the cache entries that the image has.
  app-warm-prepare:
    image: tensorflow/tensorflow:2.1.0-gpu-py3
    user: "0:0"
    network_mode: none
    volumes:
      - warm-driver-07913723:/warmcontainer/warm-driver-07913723
    command: [
      cuda, /var/cache/warmcontainer/cuda, warm-driver-07913723,
      cuda, /root/.nv/ComputeCache, warm-driver-07913723,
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
  warm-driver-07913723:
