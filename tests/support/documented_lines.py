"""The `docker run` lines of the servers' own documentation, each with a stand-in for its program.

`--gpus` is left out. The stand-in does with its mounts what the real one does.
"""

import json
import subprocess
import urllib.request
from typing import NamedTuple

from tests.support import images
from tests.support.images import docker
from tests.support.snapshots import logs
from tests.support.stand_in import wait_for

_STAND_IN = """
import fcntl, http.server, json, os, sys
port, folder = int(os.environ["LISTENS_ON"]), os.environ["KEEPS"]
weights = f"{folder}/model/weights"
if os.access(folder, os.W_OK):
    os.makedirs(f"{folder}/model", exist_ok=True)
    with open(f"{folder}/model.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(weights):
            print("downloaded", file=open(weights, "w"), flush=True)
    log = open(f"{folder}/server.log", "a", buffering=1)
else:
    log = sys.stderr
seen = {"weights": open(weights).read(), "terminal": os.isatty(1), "uid": os.getuid()}
print("afresh", flush=True)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        status = [row for row in open("/proc/self/status") if row.startswith(("Cap", "Seccomp:"))]
        now = [status, open("/proc/self/limits").read(), os.statvfs("/dev/shm").f_blocks]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([seen, now]).encode())
    do_POST = do_GET
    def log_message(self, *_):
        print(self.path, file=log)
http.server.HTTPServer(("", port), Handler).serve_forever()
"""


class Line(NamedTuple):
    flags: str
    command: str
    port: int
    folder: str
    """Where it has its models."""
    ready: str = ""
    """Our option, for a server that is not a known one."""

    @property
    def needs_sys_resource(self):
        return "memlock" in self.flags or "-u " in self.flags


_HUB = "/root/.cache/huggingface"
LINES = {
    "vLLM": Line("-e HF_TOKEN --ipc=host", "vllm serve Qwen/Qwen3-8B", 8000, _HUB),
    "SGLang": Line(
        "--shm-size 32g --ipc host --network host --privileged --ulimit memlock=-1",
        "sglang serve --model-path m --host 0.0.0.0 --port 30000",
        30000,
        _HUB,
    ),
    "Triton": Line(
        "--net=host --shm-size=1g --ulimit memlock=-1 --ulimit stack=67108864",
        "tritonserver --model-repository=/models",
        8000,
        "/models",
    ),
    "NIM": Line("-it -u 1000 --shm-size=16GB", "start", 8000, "/opt/nim/.cache", "tcp:8000"),
    "ComfyUI": Line("-it -w /ComfyUI", "main.py --listen", 8188, "/ComfyUI/user"),
    "TGI": Line("--shm-size 1g -e PORT=80", "tgi-entrypoint.sh --model-id m", 80, "/data"),
    "TEI": Line("-e PORT=80", "text-embeddings-router --model-id m", 80, "/data"),
    "Ollama": Line("-e OLLAMA_HOST=0.0.0.0:11434", "ollama serve", 11434, "/root/.ollama"),
    "llama.cpp": Line(
        "", "llama-server -m /models/m.gguf --host 0.0.0.0 --port 8000", 8000, "/models"
    ),
    "speaches": Line("-u 1000", "uvicorn app", 8000, "/home/ubuntu/.cache", "tcp:8000"),
    "Kokoro": Line("-u 1001", "entrypoint", 8880, "/app/models", "tcp:8880"),
}


def check(wc, line, image, python, folder, network=(), before_restore=lambda wc, words: None):
    """Take the line's snapshot, and compare a restored copy with a fresh one."""
    images.write_files(folder, {f"bin/{line.command.split()[0]}": f"#!{python}{_STAND_IN}"})
    (data := folder / "data").mkdir()
    data.chmod(0o777)
    words = [*line.flags.split(), f"-v{data}:{line.folder}", f"-v{folder}/bin:/opt/bin:ro"]
    if "host" not in line.flags.replace("--ipc=host", "").replace("--ipc host", ""):
        words += [*network, f"-p127.0.0.1::{line.port}"]
    words += [f"-eLISTENS_ON={line.port}", f"-eKEEPS={line.folder}", "-ePATH=/opt/bin"]
    words += [image, *line.command.split()]
    wc("snapshot", *([f"--ready={line.ready}"] if line.ready else []), *words)
    before_restore(wc, words)

    images.write_files(data, {"another-model/weights": "other"})
    fresh, said = _answer(docker("run", "-d", *words), line.port)
    log = (data / "server.log").read_text()
    restored, resumed = _answer(
        wc("run", "--warm-snapshot", "-d", *words).stdout.strip(), line.port
    )
    assert "afresh" in said, said
    assert resumed == "", resumed
    assert restored == fresh, (restored, fresh)
    assert (data / "server.log").read_text() == f"{log}/\n"


def _answer(container, port):
    published = subprocess.run(["docker", "port", container], capture_output=True, text=True).stdout
    address = published.split()[-1] if published else f"127.0.0.1:{port}"

    def ask():
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://{address}/", timeout=120).read()
        except OSError:
            return None

    try:
        return json.loads(wait_for(ask, 300)), logs(container)
    finally:
        docker("rm", "-f", container)
