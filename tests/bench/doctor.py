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

from tests.bench.timing import PROGRAM, Targets
from tests.support import real_libraries
from tests.support.cuda_files import cubin, library, module, ptx
from tests.support.cuda_fixtures import toolkit
from tests.support.images import REPO, busybox_image, docker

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
    large = real_libraries.cuda_13_library()
    print(f"{large.name}, {large.stat().st_size / 1e6:.0f} MB")
    cuobjdump = [toolkit() / "bin/cuobjdump", "-lelf", "-lptx", large]
    (ours, _), (theirs, _) = rounds([[*DOCTOR, "--path", large], cuobjdump])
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


def bench_growth(targets):
    """A log and an image of ten times the usual size."""
    block = Path(REPO, "tests/doctor/field_logs.txt").read_text()
    code = library(*[module(cubin(80), ptx(80))] * 50, filler=200_000)
    with tempfile.TemporaryDirectory() as folder:
        logs, tags = [], []
        for times in (1, 10):
            logs.append(Path(folder, f"{times}.log"))
            logs[-1].write_text(block * 100 * times)
            files = {f"opt/{n}/cuda_v{12 + n % 2}/lib{n}.so": code for n in range(300 * times)}
            files |= {f"site-packages/p{n // 50}/m{n}.py": "x" for n in range(5000 * times)}
            tags.append(busybox_image(f"warmcontainer-bench/growth:{times}", files=files))
        try:
            commands = [[*PROGRAM, "doctor", "--log", log] for log in logs]
            taken = [s for s, _ in rounds(commands + [[*DOCTOR, tag] for tag in tags])]
        finally:
            docker("rmi", *tags)
    compare(targets, "a log ten times as long", taken[1], taken[0], 12)
    compare(targets, "an image ten times as large", taken[3], taken[2], 12)


def main(images):
    targets = Targets()
    bench_growth(targets)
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
