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
      app-warm-prepare: {condition: service_completed_successfully}
      app-warm-up: {condition: service_completed_successfully, required: false}

  # Fills the caches first. If it fails, the service still starts.
  app-warm-up:
    <<: *warm
    depends_on:
      app-warm-prepare: {condition: service_completed_successfully}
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
  warm-driver-932a06ed:
