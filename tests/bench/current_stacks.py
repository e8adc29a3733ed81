"""A real server's first answer, bytecode, readiness, and what the `docker` stand-in adds."""

import json
import os
import re
import statistics
import subprocess
from pathlib import Path

from tests.bench.folders import folder_for_stores
from tests.bench.timing import PROGRAM, Targets, interleaved, seconds
from tests.support import images, servers
from tests.support.images import docker

OFFLINE = ("--rm", "--network=none")
PROBES = ("health", "log:listening", f"tcp:{servers.PORT}", f"http://localhost:{servers.PORT}/")


def ours(store, *words):
    env = {**os.environ, "WARMCONTAINER_HOME": str(store)}
    done = subprocess.run([*PROGRAM, *words], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def server(folder, image_and_flags, layers):
    """The times of `bench`, for a JAX training step behind HTTP."""
    options, command = servers.jax_server(layers)
    line = [*options, *image_and_flags, *command]
    return json.loads(ours(Path(folder, "server"), "bench", "--json", *line).stdout)


def bytecode(folder):
    shipped, store = images.python_image("bytecode", "numba", "sympy"), Path(folder, "bytecode")
    strip = "find /site-packages -name __pycache__ -prune | xargs rm -r"
    container = docker("run", "-d", "--network=none", shipped, "sh", "-c", strip)
    docker("wait", container)
    docker("commit", container, bare := "warmcontainer-test/no-bytecode:1")
    docker("rm", container)
    ours(store, "warm", bare)
    command = ["python3", "-c", "import numba, sympy"]
    medians = interleaved(
        9,
        shipped=lambda: seconds(["docker", "run", *OFFLINE, shipped, *command]),
        lacking=lambda: seconds(["docker", "run", *OFFLINE, bare, *command]),
        warmed=lambda: seconds([*PROGRAM, "run", *OFFLINE, bare, *command], store),
    )
    docker("rmi", bare)
    return medians


def readiness(folder):
    """From listening to the arrival of the first request, by the container's own clock."""
    image = servers.server_image("warmcontainer-test/server:1", Path(folder, "files"))
    line = [*OFFLINE, "-eDELAY=2", "--health-cmd=test -e /tmp/up", "--health-interval=1h"]
    line += ["--request=sh -c 'python3 -c \"import time; print(time.time())\" >/proc/1/fd/1'"]

    def lag_s(probe):
        said = ours(Path(folder, "ready"), "warm", f"--ready={probe}", *line, image).stderr
        listening, asked = map(float, re.findall(r"\d{10}\.\d+", said))
        return asked - listening

    lags = {probe: statistics.median(lag_s(probe) for _ in range(3)) for probe in PROBES}
    docker("rmi", image)
    return lags


def stand_in(folder):
    (link := Path(folder, "docker")).symlink_to(PROGRAM[0])
    return interleaved(
        40, real=lambda: seconds(["docker", "ps"]), ours=lambda: seconds([link, "ps"])
    )


if __name__ == "__main__":
    targets = Targets()
    with folder_for_stores() as folder:
        print("server:", server(folder, [*OFFLINE, images.jax_image()], 12))
        print("imports:", took := bytecode(folder))
        targets.check("imports, warmed / shipped", took["warmed"] / took["shipped"], at_most=1.25)
        for probe, lag_s in readiness(folder).items():
            targets.check(f"seconds to notice {probe}", lag_s, at_most=0.5)
        print("docker ps:", took := stand_in(folder))
        targets.check("seconds that the stand-in adds", took["ours"] - took["real"], at_most=0.05)
    targets.exit()
