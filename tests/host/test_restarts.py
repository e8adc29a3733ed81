"""A real reboot, and the manual's recipe for systemd. `make test-host` runs these."""

import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.host.machine import REBOOT_MARK
from tests.support import snapshots
from tests.support.images import REPO, docker
from tests.support.stand_in import wait_for

pytestmark = pytest.mark.timeout(1500)
SERVER = """
import json, os, signal, socket, sys
print("afresh", flush=True)
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
answer, listener = json.dumps([sys.argv[1], os.urandom(4).hex()]), socket.create_server(("", 8000))
while True:
    with listener.accept()[0] as client:
        if client.recv(999):
            client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + answer.encode())
"""


@pytest.fixture(autouse=True)
def helper(store_path, monkeypatch):
    snapshots.use_helper(monkeypatch)
    monkeypatch.setenv("WARMCONTAINER_DISABLE", "bytecode")


def create(wc, name, *flags):
    line = [snapshots.HELPER_IMAGE, "python3", "-c", SERVER, name]
    wc("snapshot", "--ready=tcp:8000", *line)
    wc("create", "--warm-snapshot", f"--name={name}", *flags, *line)


def ask(port):
    return json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=300))


def ask_when_up(port):
    def answer():
        try:
            return ask(port)
        except OSError:
            return None

    return wait_for(answer, 300)


def running():
    return set(docker("ps", "--format={{.Names}}").split()) & {"qwen", "llama"}


def test_two_models_take_turns_under_systemd(wc):
    *units, turns = re.findall(
        r"(?s)```ini\n(.*?)```", (REPO / "docs/scale-to-zero.md").read_text()
    )
    for name, port in (("qwen", 8000), ("llama", 8001)):
        create(wc, name, f"-p127.0.0.1:1{port}:8000")
        for unit in units:
            unit = unit.replace("qwen", name).replace("8000", str(port)).replace("=5min", "=40s")
            if name == "llama" and "docker start" in unit:
                unit = unit.replace("[Unit]\n", f"[Unit]\n{turns}")
            Path("/etc/systemd/system", unit.split()[1]).write_text(unit)
    subprocess.run("systemctl daemon-reload; systemctl start qwen.socket llama.socket", shell=True)
    answers = []
    for name, port in (("qwen", 8000), ("llama", 8001)) * 2:
        answers.append(ask(port))
        assert answers[-1][0] == name and running() == {name}
    assert answers[:2] == answers[2:]
    wait_for(lambda: not running(), 300)
    assert snapshots.logs("qwen") == snapshots.logs("llama") == ""
    subprocess.run("systemctl stop qwen.socket llama.socket", shell=True)


def test_a_reboot(wc, monkeypatch):
    """The machine reboots after the other tests, and then runs this one again."""
    if not os.path.exists(REBOOT_MARK):
        monkeypatch.setenv("WARMCONTAINER_HOME", "/var/lib/lasting-store")
        create(wc, "lasting", "--restart=always", "-p127.0.0.1:18002:8000")
        docker("start", "lasting")
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        Path(REBOOT_MARK).write_text(json.dumps([boot, ask_when_up(18002)]))
        return
    boot, answer = json.loads(Path(REBOOT_MARK).read_text())
    assert boot != Path("/proc/sys/kernel/random/boot_id").read_text()
    assert ask_when_up(18002) == answer, snapshots.logs("lasting")
