"""A known server needs no options, and vLLM's and SGLang's KV caches stay out of a snapshot."""

import json
import shlex

import pytest

from tests.support import cuda_files, images, snapshots
from tests.support.images import docker
from tests.support.snapshots import ask, logs
from warmcontainer.planner import known_servers
from warmcontainer.planner.container import Container
from warmcontainer.planner.facts import Facts

# As much of vLLM as the plug-in sees. Memory that is mapped again holds rubbish.
VLLM = {
    "site-packages/vllm/v1/worker/worker_base.py": """
class WorkerBase:
    def __init__(self, vllm_config):
        self.vllm_config = vllm_config
""",
    "site-packages/vllm/device_allocator/cumem.py": """
import contextlib, ctypes, types
cumem_available, libc = True, ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
def _map(address, size, rights):
    return libc.mmap(ctypes.c_void_p(address), size, rights, 0x32 if address else 0x22, -1, 0)
def unmap_and_release(handle):
    _map(handle[2], handle[1], 0)
    ctypes.c_uint64.from_address(handle[3]).value = 0
torch = types.SimpleNamespace(cuda=types.SimpleNamespace(empty_cache=list))
class CuMemAllocator:
    pointer_to_data, tag = {}, None
    get_instance = classmethod(lambda kind: kind)
    @classmethod
    @contextlib.contextmanager
    def use_memory_pool(kind, tag):
        kind.tag = tag
        yield
        kind.tag = None
def allocate(data):
    ctypes.memmove(address := _map(0, len(data), 3), data, len(data))
    if CuMemAllocator.tag:
        memory = ctypes.c_uint64(len(data))
        handle = (0, len(data), address, ctypes.addressof(memory))
        CuMemAllocator.pointer_to_data[address] = types.SimpleNamespace(handle=handle, kept=memory)
    return (ctypes.c_char * len(data)).from_address(address)
""",
    "bin/vllm": """#!/bin/python3
import hashlib, http.server, importlib.metadata, json, os, random, types
for plugin in importlib.metadata.entry_points(group="vllm.general_plugins"):
    plugin.load()()
from vllm.device_allocator import cumem
from vllm.v1.worker.worker_base import WorkerBase
class Worker(WorkerBase):
    def load_model(self):
        self.weights = cumem.allocate(random.Random(0).randbytes(10 << 20))
    def initialize_from_config(self):
        self.cache = cumem.allocate(bytes(150 << 20) + (b"token" + bytes(40_000)) * 1300)
model = types.SimpleNamespace(enable_sleep_mode=False)
worker = Worker(types.SimpleNamespace(kv_transfer_config=None, model_config=model))
worker.load_model()
worker.initialize_from_config()
print("afresh", flush=True)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        is_let_in = self.command == "GET" or self.headers["Authorization"] == "Bearer k3y"
        self.send_response(200 if is_let_in else 500)
        self.end_headers()
        digests = [hashlib.md5(each).hexdigest() for each in (worker.weights, worker.cache)]
        self.wfile.write(json.dumps(digests).encode())
    do_POST = do_GET
http.server.HTTPServer(("", 8080), Handler).serve_forever()
""",
}
SGLANG = """#!/bin/python3
import http.server, json, sys
asked = []
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if body := self.rfile.read(int(self.headers["Content-Length"] or 0)):
            asked.append([self.path, json.loads(body)])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([sys.argv[1:], asked]).encode())
    do_POST = do_GET
http.server.HTTPServer(("", 8080), Handler).serve_forever()
"""


@pytest.fixture
def known(helper, new_tag, tmp_path):
    files = VLLM | {"bin/sglang": SGLANG}
    return images.derived(images.python_image("python"), new_tag(), tmp_path / "image", files)


@pytest.fixture
def gpu_flags(gpu):
    driver = "-eLD_LIBRARY_PATH=/usr/local/nvidia/lib64"
    return ["--network=none", *snapshots.driver_flags(gpu.folder), driver]


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("vllm serve Qwen/Qwen3-8B", ("vLLM", 8000)),
        ("python3 -u -m vllm.entrypoints.openai.api_server --port=9 --model m", ("vLLM", 9)),
        ("bash -c 'cd /x && exec vllm serve m --port 81'", ("vLLM", 81)),
        ("/opt/nvidia/nvidia_entrypoint.sh python3 -m sglang.launch_server", ("SGLang", 30000)),
        ("PORT=80 /tgi-entrypoint.sh --model-id m", ("TGI", 80)),
        ("PORT=80 text-embeddings-router -p 82", ("TEI", 82)),
        ("OLLAMA_HOST=http://0.0.0.0:7/ /bin/ollama serve", ("Ollama", 7)),
        ("OLLAMA_HOST=0.0.0.0 /bin/ollama serve", ("Ollama", 11434)),
        ("LLAMA_ARG_PORT=5 /app/llama-server -m m", ("llama.cpp", 5)),
        ("tritonserver --model-repository=/m --http-port=6", ("Triton", 6)),
        ("python /opt/ComfyUI/main.py --listen --cpu", ("ComfyUI", 8188)),
        ("python main.py --listen", None),
        ("/entrypoint.sh", None),
        ("python3", None),
        ("vllm bench serve", None),
        ("vllm serve --help", None),
        ("vllm serve m --ssl_certfile c", None),
        ("vllm serve m --host 10.0.0.5", None),
        ("vllm serve m --port 99999", None),
        ("sh -c 'vllm serve m --port $PORT'", None),
        ("sh -c 'ollama serve & sleep 5; ollama run llama3 hello'", None),
        ("ollama run llama3", None),
    ],
)
def test_a_row_is_found_only_where_its_port_is_certain(line, found):
    words = shlex.split(line)
    env = dict([words.pop(0).split("=")]) if "=" in words[0] else {}
    known = known_servers.find(Facts(Container("image", env=env, command=tuple(words))))
    assert (known and (known.row.name, known.port)) == found


@pytest.mark.docker_cli
def test_vllm_keeps_every_byte_and_stores_no_zeros(wc, known, gpu_flags, start, store_path):
    line = [*gpu_flags, "-eVLLM_API_KEY=k3y", known, "vllm", "serve", "m", "--port", "8080"]
    assert "vLLM gets a plug-in" in wc("snapshot", *line).stderr
    (saved,) = store_path.glob("snapshots/*/gpu-*")
    assert saved.stat().st_size <= 16 << 20  # The weights, and a page for each token.
    assert sum(path.stat().st_size for path in saved.parent.glob("[gmp]*")) < 80 << 20

    restored, _ = start(*line)
    fresh = docker("run", "-d", "--rm", *line)
    try:
        assert ask(restored) == ask(fresh) and "afresh" not in logs(restored)
    finally:
        docker("rm", "-f", fresh)
    assert "sleeper" not in docker("exec", restored, "cat", "/proc/net/unix")


@pytest.mark.docker_cli
def test_sglang_drops_its_cache_unless_the_user_has_hooks(wc, known, gpu_flags, start):
    line = [*gpu_flags, known, "sglang", "serve", "--port", "8080"]
    wc("snapshot", "--after-restore=true", *line)
    words, asked = ask(start("--warm-after-restore=true", *line)[0])
    steps = [f"/{step}_memory_occupation" for step in ("release", "resume")]
    assert words[-1] == "--enable-memory-saver"
    assert asked == [[step, {"tags": ["kv_cache"]}] for step in steps]
    wc("snapshot", "--before-snapshot=true", *line)
    assert ask(start(*line)[0]) == [line[-3:], []]


@pytest.mark.docker_cli
def test_the_other_commands_know_it_too(wc, known):
    line = ["--network=none", known, "sglang", "serve", "--port", "8080"]
    for command in ("warm", "verify", "timeline"):
        assert "GET /health" in wc(command, "--timeout=60s", *line).stderr
    assert json.loads(wc("bench", "--json", "--timeout=60s", *line).stdout)
    assert "GET /own" in wc("verify", "--ready=http://localhost:8080/own", *line).stderr


@pytest.mark.docker_cli
def test_several_gpus_and_an_images_own_libcuda_are_refused_before_any_start(
    wc, known, gpu_flags, new_tag, tmp_path
):
    said = wc("snapshot", *gpu_flags, known, "vllm", "serve", "-tp", "2", status=1).stderr
    assert "on 2 GPUs, vLLM shares memory by CUDA IPC" in said and "start 1" not in said

    files = {"compat/libcuda.so.999.1": cuda_files.library()}
    image = images.derived(known, new_tag(), tmp_path / "compat", files)
    line = [*gpu_flags, "-eLD_LIBRARY_PATH=/compat", image, "sglang", "serve", "--port", "8080"]
    said = wc("snapshot", *line, status=1).stderr
    assert "libcuda 999.1 stands in" in said and "add --tmpfs /compat" in said
    assert "start 1" not in said
    wc("snapshot", "--tmpfs=/compat", *line)
