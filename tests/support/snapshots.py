"""A server to take snapshots of, and a helper image from Debian's packages."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

from tests.support import images
from tests.support.stand_in import built, helpers_of, wait_for
from warmcontainer.planner.keys import digest

HELPER_IMAGE = "warmcontainer-test/criu:2"


def unpack_helper(root):
    unpack, packages = images.REPO / ".ci/debian-unpack", ("criu", "python3", "busybox-static")
    check = "chroot . /sbin/criu --version && chroot . /bin/python3 -c 'import ctypes, hashlib'"
    subprocess.run([unpack, root, check, "--with-dependencies", *packages], check=True)
    shutil.rmtree(root / "usr/share")
    (root / "tmp").mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)
    root.chmod(0o755)
    # Debian does this as it installs Python. Without it, each helper compiles its imports.
    subprocess.run(["chroot", root, "/usr/bin/python3", "-m", "compileall", "-qq", "/usr/lib"])


def helper_image():
    def build(root, tag):
        unpack_helper(root)
        images.import_folder(root, tag)

    return images.built_once(HELPER_IMAGE, build)


def use_helper(monkeypatch):
    """Keep any snapshot, however slow its restore. A release without that setting needs DELAY."""
    monkeypatch.setenv("WARMCONTAINER_SNAPSHOT_IMAGE", helper_image())
    if not os.environ.get("TEST_RELEASE"):
        monkeypatch.setenv("WARMCONTAINER_SNAPSHOT_SPEEDUP", "0")


DELAY_S = 6 if os.environ.get("TEST_RELEASE") else 0
# Only its second start can be slow, which is the one that a restore must beat.
SERVER = """
import http.server, json, mmap, os, random, signal, sys, threading, time
cache = os.environ["TRITON_CACHE_DIR"]
os.makedirs(cache, exist_ok=True)
starts = len([name for name in os.listdir(cache) if name.startswith("start-")])
open(f"{cache}/start-{os.urandom(4).hex()}", "w").close()
if starts == 1 or os.environ.get("ALWAYS_SLOW"):
    time.sleep(float(os.environ.get("DELAY", DELAY_S)))
print("starting", flush=True)
state = {"boot": os.urandom(8).hex(), "seed": 0}
state["weights"] = open("/model/weights").read() if os.path.exists("/model") else ""
os.path.exists("/model/new")
if not os.path.exists(f"{cache}/kernel"):
    open(f"{cache}/kernel", "w").write("compiled")
kernel = mmap.mmap(os.open(f"{cache}/kernel", os.O_RDONLY), 0, prot=mmap.PROT_READ)
gpu = open("/dev/nvidia0") if os.path.exists("/dev/nvidia0") else None
for _ in range(2 if gpu else 0):
    threading.Thread(target=time.sleep, args=(1e6,), daemon=True).start()
ballast = bytes(range(251)) * 50_000
open("/tmp/starts", "a").write("x")
exec(os.environ.get("SETUP", ""))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
signal.signal(signal.SIGUSR1, lambda *_: print("got USR1", file=sys.stderr, flush=True))
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/reseed":
            state["seed"] = os.urandom(4).hex()
        extra = eval(os.environ.get("ANSWER", "0"))
        self.send_response(200)
        self.end_headers()
        answer = {"starts": open("/tmp/starts").read(), "kernel": kernel[:].decode()}
        answer["intact"] = ballast == bytes(range(251)) * 50_000
        self.wfile.write(json.dumps({**state, **answer, "extra": extra}).encode())
    def log_message(self, *_):
        print("asked", self.path, flush=True)
http.server.HTTPServer(("0.0.0.0", 8080), Handler).serve_forever()
"""
READY = ["--ready=tcp:8080", "--request=http://localhost:8080/"]
HELD_HOOK = (
    "sh -c 'echo hook waits >/proc/1/fd/1; while [ -e /usr/local/nvidia/hold ]; do sleep 0.1; done'"
)


def server_image(tag, folder, files=(), changes=()):
    files = {"server.py": f"DELAY_S = {DELAY_S}{SERVER}", **dict(files)}
    command = 'CMD ["python3", "/server.py"]'
    return images.derived(images.python_image("python"), tag, folder, files, command, *changes)


def job(before, after="print(seen)"):
    """The command of a job that runs one piece of code before its point, and one after."""
    point = f"time.sleep({DELAY_S})\nos.system(os.getenv('WARMCONTAINER_POINT', ':'))"
    return ["python3", "-c", f"import os, socket, time\n{before}\n{point}\n{after}"]


def ask(container, port=8080):
    """The server's answer, once it gives one."""

    def answer():
        assert images.docker("inspect", "-f", "{{.State.Running}}", container) == "true", logs(
            container
        )
        wget = ("wget", "-qO-", f"http://127.0.0.1:{port}/")
        return images.docker("exec", container, *wget, check=False)

    return json.loads(wait_for(answer))


def logs(container):
    done = subprocess.run(["docker", "logs", container], capture_output=True, text=True)
    return done.stdout + done.stderr


def start_agent(wc, line):
    """Do so ahead of a restore. In a busy emulator it takes longer than a container waits."""
    images.docker("rm", "-v", wc("create", "--warm-snapshot", *line).stdout.strip())


def agent_of(store_path):
    return f"warmcontainer-agent-{digest(str(store_path))[:12]}"


def settle(store_path):
    """Wait until each running container of the store has had its outcome."""

    def is_settled():
        label = "io.warmcontainer.snapshot"
        rows = images.docker(
            "ps", f"--filter=label={label}", f'--format={{{{.ID}}}} {{{{.Label "{label}"}}}}'
        )
        for container, token in map(str.split, rows.splitlines()):
            if (store_path / f"agent/tickets/{token}.ticket.json").exists():
                pid = images.docker("inspect", "-f", "{{.State.Pid}}", container, check=False)
                with contextlib.suppress(OSError):
                    state = Path(f"/proc/{pid}/root/var/cache/warmcontainer/.state/state")
                    if state.read_text().strip() in ("waiting", "changing"):
                        return False
        journals = store_path.glob("agent/tickets/*.journal.json")
        return all(json.loads(path.read_text())["has_outcome"] for path in journals)

    # An earlier release has a process for each restore.
    wait_for(lambda: not helpers_of(store_path, rb"snapshot") and is_settled(), 200)


def await_outcome(store_path, said):
    """Wait for the agent, unless `run` has said how it went."""
    if "resumed in" not in said and "starting from the caches" not in said:
        settle(store_path)


def start_detached(program, *words, env=None):
    """Return the ID of a container as soon as it runs, while `run` waits for its restore."""
    line, env = [*program, "run", "--warm-snapshot", "-d", *words], {**os.environ, **(env or {})}
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env)
    threading.Thread(target=process.wait, daemon=True).start()
    with process.stdout:
        container = process.stdout.readline().decode().strip()
    wait_for(lambda: images.docker("inspect", "-f", "{{.State.Status}}", container) != "created")
    return container


def driver_flags(folder):
    """A GPU whose driver is mounted by hand. The stand-in logs its calls to `folder`."""
    libraries = {f"lib64/{path.name}": path for path in (built() / "new").iterdir()}
    images.write_files(folder, libraries | {"calls": ""})
    return ["--device=/dev/null:/dev/nvidia0", f"--volume={folder}:/usr/local/nvidia"]
