"""Snapshots of real GPU processes. With no network, set WARMCONTAINER_SNAPSHOT_IMAGE."""

import json
import os
import re
import subprocess
import sys
import urllib.request
import uuid
from pathlib import Path

import pytest

from tests.bench.snapshots import first_answer
from tests.support import current_servers, deploying, images, snapshot_faults, snapshots, stacks
from tests.support.current_servers import log_probabilities
from tests.support.gpu_images import GPU_FLAGS, GPU_SERVICE
from tests.support.images import docker
from tests.support.stand_in import wait_for
from warmcontainer.gpu import detect
from warmcontainer.snapshot import inspection

# Read now, since every test starts without warmcontainer's variables.
HELPER = {k: v for k, v in os.environ.items() if k == "WARMCONTAINER_SNAPSHOT_IMAGE"}
pytestmark = pytest.mark.timeout(1800)
# This cuDNN's convolutions can be wrong on a new GPU, so the values come from a matrix product.
TENSORFLOW_JOB = """
import os, subprocess
os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
import numpy, tensorflow as tf
pictures, kernel, matrix = (
    numpy.random.rand(*shape).astype("f") for shape in [(64, 28, 28, 3), (3, 3, 3, 8), (256, 256)]
)
on_gpu = tf.Variable(matrix)
def step():
    is_right = numpy.allclose(tf.matmul(on_gpu, on_gpu), matrix @ matrix, rtol=1e-3)
    return tf.nn.conv2d(pictures, kernel, 1, "SAME").numpy().shape, is_right
step()
print("at the point")
subprocess.call(os.environ.get("WARMCONTAINER_POINT", "true"), shell=True)
print(*step())
"""
# A thread is at work in pinned and in new memory when the GPU is left and entered.
FILLS_GPU_MEMORY = """
import ctypes
gpu and gpu.close()
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
size = ctypes.c_size_t(len(ballast))
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == cuda.cuMemAlloc_v2(ctypes.byref(address), size) == 0
assert cuda.cuMemcpyHtoD_v2(address, ballast, size) == 0
pinned, lost = ctypes.POINTER(ctypes.c_long)(), []
assert cuda.cuMemHostAlloc(ctypes.byref(pinned), ctypes.c_size_t(1 << 20), 0) == 0
def keep_busy():
    for count in range(1, 1 << 60):
        pinned[0] = count
        with mmap.mmap(-1, 4 << 20) as fresh:
            fresh[0] = 1
            time.sleep(0.002)
            lost.extend([count] * (pinned[0] != count or fresh[0] != 1))
threading.Thread(target=keep_busy, daemon=True).start()
def is_wrong():
    copy = ctypes.create_string_buffer(size.value)
    return cuda.cuMemcpyDtoH_v2(copy, address, size) or int(copy.raw != ballast) or len(lost)
"""
ON_THE_GPU = {"SETUP": FILLS_GPU_MEMORY, "ANSWER": "is_wrong()"}


def published_answer(wc, options, line, server):
    """A server's answer on a published port, and the processes of its container."""
    container = wc("run", *options, "-d", "-p127.0.0.1::8000", *line, env=HELPER).stdout.strip()
    url = f"http://{docker('port', container, '8000')}{server.path}"
    request = urllib.request.Request(url, server.body, {"Content-Type": "application/json"})

    def ask():
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
        except OSError:
            return None

    try:
        return wait_for(ask, 600), docker("top", container)
    finally:
        docker("rm", "-f", container)


@pytest.fixture
def bridge_flags():
    docker("network", "create", network := f"wc-{uuid.uuid4().hex[:8]}")
    yield " ".join(GPU_FLAGS).replace("--network none", f"--network={network}").split()
    docker("network", "rm", network)


@pytest.mark.parametrize("way", [(), ("--runtime=nvidia",)], ids=["as given", "nvidia runtime"])
def test_a_compiled_server_answers_on_a_published_port(wc, bridge_flags, way):
    if way and "nvidia" not in docker("info", "-f", "{{json .Runtimes}}"):
        pytest.skip("the engine lacks NVIDIA's runtime")
    server, image = current_servers.torch_server([*bridge_flags, *way]), os.environ["VLLM_IMAGE"]
    server.command[-1] = server.command[-1].replace("127.0.0.1", "0.0.0.0")
    line = [*server.flags, image, *server.command, "8000"]
    wc("snapshot", *server.asking(image, "body"), env=HELPER)
    restored, processes = published_answer(wc, ["--warm-snapshot"], line, server)
    assert ".init/parent" in processes and restored == published_answer(wc, [], line, server)[0]


def test_vllm_needs_none_of_our_variables_on_a_bridge(wc, bridge_flags):
    server = current_servers.repeatable_vllm(bridge_flags, os.environ["VLLM_MODEL"])
    server.flags[:] = [flag for flag in server.flags if not re.search("_IFNAME|_HOST_IP", flag)]
    server.command.remove("--host=127.0.0.1")
    line = [*server.flags, image := os.environ["VLLM_IMAGE"], *server.command, "8000"]
    wc("snapshot", *server.asking(image, "body"), env=HELPER)
    restored, processes = published_answer(wc, ["--warm-snapshot"], line, server)
    cached, _ = published_answer(wc, [], line, server)
    assert ".init/parent" in processes and log_probabilities(restored) == log_probabilities(cached)


def test_a_sleeping_vllm_is_woken_and_answers_a_request_that_came_early(program, store_path):
    server = current_servers.repeatable_vllm(GPU_FLAGS, os.environ["VLLM_MODEL"])
    server.flags.extend(["-eVLLM_SERVER_DEV_MODE=1", "-eVLLM_USE_FLASHINFER_SAMPLER=0"])
    server.command.insert(-1, "--enable-sleep-mode")
    image, url = os.environ["VLLM_IMAGE"], "POST http://localhost:8000"
    hooks = [f"--before-snapshot={url}/sleep?level=1", f"--after-restore={url}/wake_up"]
    line = [*program, "snapshot", *hooks, *server.asking(image, "body")]
    subprocess.run(line, env={**os.environ, **HELPER}, check=True)
    restored, cached = (
        first_answer([*program, "run", *option], server, image, store_path)
        for option in (["--warm-snapshot"], [])
    )
    print(f"restored: {restored[0]:.1f} s, from the caches: {cached[0]:.1f} s")
    assert log_probabilities(restored[1]) == log_probabilities(cached[1])


def test_tensorflow_resumes_past_its_convolution_search(wc):
    (stack,) = [stack for stack in stacks.STACKS if stack.name == "tensorflow"]
    logs_the_search = "-eTF_CPP_VMODULE=gpu_utils=1"
    line = [*GPU_FLAGS, logs_the_search, stack.image(), "python3", "-u", "-c", TENSORFLOW_JOB]
    print(wc("snapshot", *line, env=HELPER).stdout)
    ordinary, restored = wc("run", *line), wc("run", "--warm-snapshot", *line, env=HELPER)
    assert ordinary.stdout == "at the point\n(64, 28, 28, 8) True\n"
    assert restored.stdout == "(64, 28, 28, 8) True\n"
    assert "autotune_map" in ordinary.stderr and "autotune_map" not in restored.stderr


@pytest.fixture
def cuda_server(new_tag, store_path, monkeypatch):
    """An image whose server needs nothing but the driver."""
    for name, value in HELPER.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("WARMCONTAINER_SNAPSHOT_SPEEDUP", "0")
    root = store_path.with_name("image")
    images.add_shared_libraries(root, Path(sys.executable).resolve())
    images.add_driver_needs(root)
    return snapshots.server_image(new_tag(), root)


@pytest.mark.parametrize("has_terminal", [False, True])
def test_a_service_gets_a_snapshot_and_is_checked_after_its_hooks(
    wc, cuda_server, tmp_path, has_terminal
):
    check = {"test": "wget -qO- http://127.0.0.1:8080/health", "interval": "200ms"}
    service = GPU_SERVICE | {"image": cuda_server, "stop_grace_period": "0s"}
    service |= {"tty": has_terminal, "stdin_open": has_terminal}
    service["healthcheck"] = check | {"start_period": "60s"}
    service["environment"] = service.get("environment", {}) | ON_THE_GPU
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"app": service}}))
    hooks = ["sleep 1", "http://localhost:8080/wake"]
    config = tmp_path / "warmcontainer.yaml"
    config.write_text(json.dumps({"snapshot": True, "ready": "tcp:8080", "after_restore": hooks}))
    env = deploying.with_plugin(tmp_path) | {"COMPOSE_PROJECT_NAME": f"wc{uuid.uuid4().hex[:8]}"}
    env["WARMCONTAINER_CONFIG"] = str(config)
    up = ("compose", "--warm-service=app", "up", "--wait")
    try:
        wc("compose", "snapshot", "app", env=env)
        assert "restoring the snapshot" in (said := wc(*up, env=env).stderr), said
        container = wc("compose", "ps", "-q", env=env).stdout.strip()
        assert snapshots.logs(container).splitlines()[:2] == ["asked /wake", "asked /health"]
        assert snapshots.ask(container)["extra"] == 0
    finally:
        wc("compose", "down", env=env)


def test_another_job_takes_none_of_a_snapshots_room(cuda_server):
    flags = [*GPU_FLAGS, "-eTRITON_CACHE_DIR=/tmp"]
    grows = "assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(4 << 30)) == 0"
    containers = [
        docker("run", "-d", *flags, f"-eSETUP={FILLS_GPU_MEMORY}{more}", cuda_server)
        for more in ("", grows)
    ]
    try:
        assert all(map(snapshots.ask, containers))
        pids = [int(docker("inspect", "-f", "{{.State.Pid}}", each)) for each in containers]
        small, large = (inspection.gpu_bytes(pid, detect.gpu_memory()) for pid in pids)
        assert 0 < small < 1 << 30 and 4 << 30 < large < 5 << 30
    finally:
        docker("rm", "-f", *containers)


@pytest.mark.parametrize("seed", snapshot_faults.SEEDS)
def test_no_fault_leaves_gpu_memory_held(wc, program, cuda_server, store_path, seed):
    def used_bytes():
        return sum(gpu.used_bytes for gpu in detect.gpu_memory())

    used_before = used_bytes()
    flags = [flag for flag in GPU_FLAGS if flag != "--rm"]
    flags += [f"-e{name}={value}" for name, value in ON_THE_GPU.items()]
    snapshot_faults.go_through(seed, flags, cuda_server, wc, program, store_path)
    wait_for(lambda: used_bytes() <= used_before, 600)
