"""A real registry on loopback, and one that accepts connections and never answers."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import urllib.request

from tests.support.stand_in import wait_for

USER, PASSWORD = "builder", "correct horse"


class Registry:
    def __init__(self, folder, with_password=False):
        program = shutil.which("docker-registry")
        assert program, "install docker-registry"
        folder.mkdir()
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"addr": "127.0.0.1:0"},
        }
        if with_password:
            subprocess.run(
                ["htpasswd", "-Bbc", folder / "passwords", USER, PASSWORD],
                check=True,
                capture_output=True,
            )
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "passwords")}}
        (folder / "config.yml").write_text(json.dumps(config))
        self._log = folder / "log"
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(
                [program, "serve", folder / "config.yml"], stdout=log, stderr=log
            )
        listening = wait_for(lambda: re.search(r"listening on ([\d.:]+)", self._log.read_text()))
        self.address = listening[1]
        self.repository = f"{self.address}/team/caches"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._process.kill()
        self._process.wait()

    def requests(self):
        """The method and path of each request so far."""
        return re.findall(r'"([A-Z]+ /v2/\S*) HTTP', self._log.read_text())

    def tags(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.address}/v2/team/caches/tags/list") as reply:
            return sorted(json.load(reply)["tags"])


@contextlib.contextmanager
def silent_repository():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}/team/caches"
