"""A stand-in GPU: driver and NVML libraries for the host, and a workload for containers."""

import functools
import hashlib
import json
import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import cuda_files, images

LIB = "/lib/libkernels.so"
SOURCE = Path(__file__).with_name("stand_in_driver.c")


@functools.cache
def built():
    folder = images.BUILD / f"stand-in-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:8]}"
    with images.one_at_a_time("stand-in"):
        if not (folder / "workload").exists():
            for name, flags in {
                "new/libcuda.so.1": ["-shared", "-fPIC"],
                "new/libnvidia-ml.so.1": ["-shared", "-fPIC"],
                "old/libcuda.so.1": ["-shared", "-fPIC", "-DOLD_DRIVER"],
                "workload": ["-static", "-DWORKLOAD"],
            }.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                subprocess.run(["gcc", *flags, "-o", folder / name, SOURCE], check=True)
    return folder


def library(*modules, version=(6, 4), **options):
    """Each module is its PTX: a name, then words that steer the stand-in, then `x` for bulk."""
    built = {False: [], True: []}
    for ptx in modules:
        entry = cuda_files.entry(1, 70, ptx.encode() + b"\0", version=version)
        built[ptx.startswith("rdc")].append(cuda_files.module(entry))
    return cuda_files.library(*built[False], relocatable=built[True], **options)


class Compile(NamedTuple):
    module: str
    by: str
    arch: str
    pid: str
    niceness: str
    threads: str


class StandIn:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self._changes = folder, monkeypatch, 0
        folder.mkdir()
        # `--device` is how `run` learns that the container has a GPU.
        self.flags = ["--rm", "--network=none", "--device=/dev/null:/dev/nvidia0"]
        self.flags += ["-v", f"{folder}:/stand-in", "-e", "STAND_IN_DIR=/stand-in"]
        self.workload = {"bin/workload": built() / "workload"}
        self.change(dir=folder)

    def change(self, libraries="new", **settings):
        """Set STAND_IN_* variables. A new library path makes warmcontainer ask NVML again."""
        self._changes += 1
        path = f"{built() / libraries}:{built() / 'new'}:/nowhere/{self._changes}"
        self._monkeypatch.setenv("LD_LIBRARY_PATH", path)
        for name, value in settings.items():
            self._monkeypatch.setenv(f"STAND_IN_{name.upper()}", str(value))

    def log(self, name="compiled", probes=False):
        """With `probes`, the compiles that tried the driver, and not the others."""
        path = self.folder / name
        rows = [row.split() for row in path.read_text().splitlines()] if path.exists() else []
        return [Compile(*row) for row in rows if (row[0] == "probe") == probes]

    def modules(self, name="compiled", by=None):
        return [row.module for row in self.log(name) if by in (None, row.by)]


def warm(wc, *words, **options):
    return json.loads(wc("warm", "--json", *words, **options).stdout)["images"][0]


def entries(store_path):
    return sorted(store_path.glob("caches/*/driver-*/data/?/?/*"))


def wait_for(condition, timeout_s=90):
    """The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.05)
    return result


def helpers_of(store_path, named=b""):
    """The pids of warmcontainer's background processes that work on this store."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            is_helper = re.search(
                rb"warmcontainer\.(precompile|background|housekeeping|launch|snapshot)\.|cuda_worker",
                command,
            )
            is_helper = is_helper and named in command.rpartition(b"; from ")[2]
            if is_helper and os.fsencode(store_path) in Path(f"/proc/{pid}/environ").read_bytes():
                found.append(int(pid))
        except OSError:
            continue
    return found


def image_with_driver(tag, folder, modules, files=(), changes=()):
    """With Python, and a libcuda that logs to the mount at /stand-in."""
    files = {
        "lib/libcublas.so.10": library(*modules),
        "bin/workload": built() / "workload",
        "driver/libcuda.so.1": built() / "new/libcuda.so.1",
        **dict(files),
    }
    changes = ["ENV LD_LIBRARY_PATH=/driver STAND_IN_DIR=/stand-in", *changes]
    changes.append('CMD ["workload", "/lib/libcublas.so.10"]')
    return images.derived(images.python_image("python"), tag, folder, files, *changes)
