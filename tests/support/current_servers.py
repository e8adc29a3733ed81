"""vLLM and a `torch.compile` server, and the time from a command to their first answer."""

import functools
import itertools
import json
import os
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

from tests.support.images import docker

HAND_FOLDERS = ("/root/.cache", "/root/.triton", "/root/.nv", "/tmp/torchinductor_root")
# By default Inductor picks kernels by timing them, so two cold starts can round otherwise.
UNTIMED_FLAG = "-eTORCHINDUCTOR_DETERMINISTIC=1"
# Dynamo turns that variable's mode off again at its first compile, so vLLM must set it too.
UNTIMED_OPTION = "--compilation-config=" + json.dumps(
    {
        "inductor_compile_config": {
            "combo_kernels": False,
            "benchmark_combo_kernel": False,
            "deterministic": True,
        }
    }
)
# Linux gives clients their own ports from 32768 up. A client that polls a closed port in that
# range can be given that very port, and connect to itself. So these stay below it.
_PORTS = itertools.count(12000 + os.getpid() % 200 * 100)
_PROMPT = {"prompt": "A warm cache", "max_tokens": 8, "temperature": 0, "logprobs": 1}
# ResNet-50 on a GPU. On a CPU, an encoder of MiniLM's shape.
_TORCH_SERVER = """
import http.server, sys, torch
torch.manual_seed(0)
if torch.cuda.is_available():
    import torchvision
    torch.backends.cudnn.benchmark = True
    net, batch = torchvision.models.resnet50().cuda(), torch.rand(8, 3, 224, 224).cuda()
else:
    layers = [torch.nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True) for _ in range(6)]
    net, batch = torch.nn.Sequential(*layers), torch.rand(1, 32, 384)
compiled = torch.compile(net.eval())
class Answer(http.server.BaseHTTPRequestHandler):
    @torch.no_grad()
    def do_POST(self):
        size = len(self.rfile.read(int(self.headers["Content-Length"])))
        text = f"{compiled(batch * size).abs().sum():.3g}"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Answer).serve_forever()
"""


class Server(NamedTuple):
    flags: list
    command: list
    """The port follows as its last word."""
    path: str = "/"
    body: bytes = b"{}"

    def asking(self, image, body_file):
        """Our options and the line, for `verify` and `timeline`."""
        Path(body_file).write_bytes(self.body)
        url = f"http://localhost:8000{self.path} @{body_file}"
        ready = "http://localhost:8000/health" if self.path != "/" else "tcp:8000"
        return [f"--ready={ready}", f"--request={url}", *self.flags, image, *self.command, "8000"]


def torch_server(flags):
    return Server(list(flags), ["python3", "-c", _TORCH_SERVER])


def vllm(flags, model_folder):
    variables = ("VLLM_HOST_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo", "VLLM_NO_USAGE_STATS=1")
    flags = [*flags, f"-v{model_folder}:/model:ro", "-eHF_HUB_OFFLINE=1"]
    command = ["python3", "-m", "vllm.entrypoints.cli.main", "serve", "/model"]
    # These let several servers share one GPU.
    command += ["--max-model-len=2048", "--kv-cache-memory-bytes=1000000000"]
    command += ["--gpu-memory-utilization=0.05", "--host=127.0.0.1", "--port"]
    body = json.dumps(_PROMPT).encode()
    return Server([*flags, *(f"-e{v}" for v in variables)], command, "/v1/completions", body)


def repeatable_vllm(flags, model_folder):
    server = vllm([*flags, UNTIMED_FLAG], model_folder)
    server.command.insert(-1, UNTIMED_OPTION)
    return server


def log_probabilities(answer):
    return json.loads(answer)["choices"][0]["logprobs"]["token_logprobs"]


def by_hand(folder):
    return [f"-v{folder}/{number}:{path}" for number, path in enumerate(HAND_FOLDERS)]


def first_answer(program, server, image, store=None):
    """The seconds to the server's first answer, and that answer. `program` ends with `run`."""
    port = next(_PORTS)
    flags = (
        " ".join(server.flags).replace("--network none", "").replace("--network=none", "").split()
    )
    line = [*program, f"--name=wc-{port}", "--network=host", *flags, image, *server.command]
    env = {**os.environ, "WARMCONTAINER_HOME": str(store)} if store else None
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{server.path}", server.body, {"Content-Type": "application/json"}
    )
    opener, started = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*line, str(port)], env=env, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None:
                try:
                    answer = opener.open(request, timeout=900).read()
                    return time.monotonic() - started, answer
                except OSError:
                    time.sleep(0.05)
            log.seek(0)
            raise AssertionError(log.read()[-3000:].decode(errors="replace"))
        finally:
            docker("rm", "-f", f"wc-{port}", check=False)


@functools.cache
def with_bytecode(image):
    """The same image, with a .pyc file for every module that its Python can import."""
    script = (
        "import compileall as c, sys; [c.compile_dir(p, quiet=2, workers=0) for p in sys.path if p]"
    )
    container = docker("run", "-d", "--network=none", image, "python3", "-c", script)
    docker("wait", container)
    docker("commit", container, shipped := "warmcontainer-test/with-bytecode:1")
    docker("rm", container)
    return shipped
