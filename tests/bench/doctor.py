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
from pathlib import Path

from tests.support import real_libraries
from tests.support.cuda_fixtures import toolkit
from tests.support.images import docker

ROUNDS = 5
DOCTOR = [Path(sys.executable).with_name("warmcontainer"), "doctor", "--arch=sm_90", "--json"]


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


def report(name, value, limit, detail):
    outcome = "ok" if value < limit else "MISSED"
    print(f"  {name:<28} {value:7.3f}  limit {limit:<4} {outcome:<7}{detail}", flush=True)
    return value < limit


def compare(name, ours_s, theirs_s, limit):
    return report(name, ours_s / theirs_s, limit, f"{ours_s:.2f} s against {theirs_s:.2f} s")


def bench_path():
    library = real_libraries.cuda_13_library()
    print(f"{library.name}, {library.stat().st_size / 1e6:.0f} MB")
    cuobjdump = [toolkit() / "bin/cuobjdump", "-lelf", "-lptx", library]
    (ours, _), (theirs, _) = rounds([[*DOCTOR, "--path", library], cuobjdump])
    return [compare("--path / cuobjdump", ours, theirs, 1)]


def bench_image(image):
    print(f"{image}, {int(docker('inspect', '-f', '{{.Size}}', image)) / 1e9:.1f} GB")
    container = docker("create", "--pull=never", image, "never-runs")
    try:
        commands = [["docker", "export", container], [*DOCTOR, image], [*DOCTOR, image]]
        (export, _), (first, memory_mb), (again, _) = rounds(commands)
    finally:
        docker("rm", "-v", container)
    return [
        compare("first scan / docker export", first, export, 1.5),
        report("peak memory, MB", memory_mb, 300, ""),
        compare("repeated / first scan", again, first, 0.1),
    ]


def main(images):
    met = bench_path()
    for image in images:
        met += bench_image(image)
    if not images:
        image = real_libraries.image_of_all(f"warmcontainer-bench/cuda-10:{uuid.uuid4().hex[:8]}")
        try:
            met += bench_image(image)
        finally:
            docker("rmi", image)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
