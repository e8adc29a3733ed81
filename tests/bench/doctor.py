"""Time `doctor` beside what it replaces: python -m tests.bench.doctor [IMAGE...]

Each figure is the median of interleaved runs of whole commands. Exits 1 if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid

from tests.bench.timing import PROGRAM, Targets
from tests.support import real_libraries
from tests.support.cuda_fixtures import toolkit
from tests.support.images import docker

ROUNDS = 5
DOCTOR = [*PROGRAM, "doctor", "--arch=sm_90", "--json"]


def measure(command, store=""):
    """Seconds, and the peak resident memory in MB."""
    env = os.environ | {"WARMCONTAINER_HOME": store}
    started = time.perf_counter()
    child = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    assert child.returncode == 0, command
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def rounds(commands):
    """The commands share an empty store in each round. The first round only warms the disk."""
    results = []
    for _ in range(ROUNDS + 1):
        with tempfile.TemporaryDirectory() as store:
            results.append([measure(command, store) for command in commands])
    columns = list(zip(*results[1:], strict=True))
    return [(statistics.median(s for s, _ in c), max(mb for _, mb in c)) for c in columns]


def compare(targets, name, ours_s, theirs_s, limit):
    targets.check(f"{name} ({ours_s:.2f} s / {theirs_s:.2f} s)", ours_s / theirs_s, at_most=limit)


def bench_path(targets):
    library = real_libraries.cuda_13_library()
    print(f"{library.name}, {library.stat().st_size / 1e6:.0f} MB")
    cuobjdump = [toolkit() / "bin/cuobjdump", "-lelf", "-lptx", library]
    (ours, _), (theirs, _) = rounds([[*DOCTOR, "--path", library], cuobjdump])
    compare(targets, "--path / cuobjdump", ours, theirs, 1)


def bench_image(targets, image):
    print(f"{image}, {int(docker('inspect', '-f', '{{.Size}}', image)) / 1e9:.1f} GB")
    container = docker("create", "--pull=never", image, "never-runs")
    try:
        commands = [["docker", "export", container], [*DOCTOR, image], [*DOCTOR, image]]
        (export, _), (first, memory_mb), (again, _) = rounds(commands)
    finally:
        docker("rm", "-v", container)
    compare(targets, "first scan / docker export", first, export, 1.5)
    targets.check("peak memory in MB", memory_mb, at_most=300)
    compare(targets, "repeated / first scan", again, first, 0.1)


def main(images):
    targets = Targets()
    bench_path(targets)
    for image in images:
        bench_image(targets, image)
    if not images:
        image = real_libraries.image_of_all(f"warmcontainer-bench/cuda-10:{uuid.uuid4().hex[:8]}")
        try:
            bench_image(targets, image)
        finally:
            docker("rmi", image)
    targets.exit()


if __name__ == "__main__":
    main(sys.argv[1:])
