"""An engine of a test's own, which it may stop and kill."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import images
from tests.support.images import docker
from tests.support.stand_in import wait_for


class OwnEngine:
    def __init__(self, folder, settings=None):
        self.url, self._folder, self._process = f"unix://{folder}/docker.sock", folder, None
        (folder / "daemon.json").write_text(json.dumps(settings or {}))

    def start(self):
        places = {"config-file": "daemon.json", "data-root": "data", "exec-root": "exec"}
        places["pidfile"] = "pid"
        command = ["dockerd", f"-H={self.url}", "--bridge=none", "--iptables=false"]
        command += ["--ip-forward=false", "--ip-masq=false", "--shutdown-timeout=2"]
        command += [f"--{name}={self._folder / place}" for name, place in places.items()]
        env = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin"}
        for name in ("pid", "exec/containerd/containerd.pid"):
            (self._folder / name).unlink(missing_ok=True)
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        wait_for(lambda: docker(f"-H={self.url}", "info", "-f", "{{.ID}}", check=False))

    def stop(self, how=signal.SIGTERM):
        self._process.send_signal(how)
        self._process.wait()

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        self.start()


@contextlib.contextmanager
def own_engine(monkeypatch, *tags, settings=None):
    """Have all that follows use a new engine with these images."""
    if os.geteuid() or not shutil.which("dockerd", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("starting an engine needs root")
    folder = Path(tempfile.mkdtemp(prefix="wc-engine.", dir="/tmp"))  # A socket's path is short.
    (engine := OwnEngine(folder, settings)).start()
    try:
        with subprocess.Popen(["docker", "save", *tags], stdout=subprocess.PIPE) as saved:
            images.docker(f"-H={engine.url}", "load", stdin=saved.stdout)
        with monkeypatch.context() as patch:
            patch.setenv("DOCKER_HOST", engine.url)
            yield engine
    finally:
        left = docker(f"-H={engine.url}", "ps", "-aq", check=False).split()
        docker(f"-H={engine.url}", "rm", "-f", *left, check=False)
        engine.stop()
        subprocess.run(
            ["umount", folder / "exec/netns/default", folder / "data"], capture_output=True
        )
        subprocess.run(["rm", "-rf", "--one-file-system", folder])
