"""What to precompile, in which order, and on how many workers."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from warmcontainer.binary.fatbin import Entry
from warmcontainer.core.compatibility import jit_entry
from warmcontainer.core.diagnosis import PTX_BYTES_PER_CORE_SECOND
from warmcontainer.core.facts import Machine
from warmcontainer.core.inventory import Inventory, Library
from warmcontainer.core.units import version_tuple

# Lazy loading came with CUDA 11.7, whose PTX is 7.7. Older libraries load every module at once.
_FIRST_LAZY_PTX = 707
# Drivers before CUDA 12 compile only inside a context, which took 527 MiB on an H100.
_FIRST_CONTEXT_FREE_DRIVER = (525,)
_CONTEXT_BYTES = 600 << 20


class Job(NamedTuple):
    """One distinct module on one architecture."""

    id: str
    arch: int
    library: str
    offset: int
    size_bytes: int
    ptx_bytes: int

    @property
    def memory_bytes(self) -> int:
        """About twice what workers were seen to take."""
        return (150 << 20) + 60 * self.ptx_bytes


def jit_entries(library: Library, archs: Iterable[int]) -> list[Entry]:
    return [e for arch in archs for module in library.modules if (e := jit_entry(module, arch))]


def needing_jit(libraries: Iterable[Library], archs: Sequence[int]) -> list[Library]:
    return [library for library in libraries if jit_entries(library, archs)]


def loads_eagerly(library: Library, archs: Sequence[int], env: Mapping[str, str]) -> bool:
    """Whether using any of the library compiles all of it."""
    if env.get("CUDA_MODULE_LOADING", "").upper() == "EAGER":
        return True
    return all(entry.version < _FIRST_LAZY_PTX for entry in jit_entries(library, archs))


def predates_lazy_loading(ptx: bytes) -> bool:
    version = re.search(rb"\.version (\d{1,3})\.(\d{1,2})", ptx[:4096])
    return not version or int(version[1]) * 100 + int(version[2]) < _FIRST_LAZY_PTX


def named(libraries: Iterable[Library], pattern: str) -> list[Library]:
    """By path, file name, glob or any part of the name."""
    from fnmatch import fnmatchcase

    return [
        library
        for library in libraries
        if pattern in (library.path, library.soname)
        or fnmatchcase(library.path, pattern)
        or fnmatchcase(library.name.lower(), f"*{pattern.lower()}*")
    ]


def active_compat_driver(inventory: Inventory, env: Mapping[str, str], driver: str) -> str:
    """The path of a libcuda in the image that will stand in for the host's, if there is one.

    NVIDIA's toolkit switches to it only if it is newer; LD_LIBRARY_PATH does so regardless.
    """
    searched = [folder.rstrip("/") for folder in env.get("LD_LIBRARY_PATH", "").split(":")]
    for path, version in inventory.compat_drivers:
        folder = path.rpartition("/")[0]
        on_path = folder in searched or re.sub(r"cuda-[\d.]+", "cuda", folder) in searched
        if version != driver and (
            on_path or version_tuple(version)[:1] > version_tuple(driver)[:1]
        ):
            return path
    return ""


def worker_limit(machine: Machine, cores: int, jobs: int) -> int:
    """`jobs` is the user's own limit, or 0."""
    limits = [cores, jobs or cores]
    if version_tuple(machine.driver) < _FIRST_CONTEXT_FREE_DRIVER:
        # Leave three quarters of the smallest GPU to the workload.
        limits += [gpu.memory_bytes // 4 // _CONTEXT_BYTES for gpu in machine.gpus]
    return max(1, min(limits))


def next_job(pending: Sequence[Job], running: Collection[Job], memory_bytes: int) -> Job | None:
    """The first that fits beside those running. One always runs, however little is free."""
    free_bytes = memory_bytes - sum(job.memory_bytes for job in running)
    return next((job for job in pending if not running or job.memory_bytes <= free_bytes), None)


def estimate_s(jobs: Collection[Job], workers: int) -> float:
    sizes = [job.ptx_bytes for job in jobs]
    return max([sum(sizes) / workers, *sizes]) / PTX_BYTES_PER_CORE_SECOND


def worth_waiting_for(
    choices: Iterable[Collection[Job]], suspects: Iterable[Collection[Job]], workers: int
) -> Collection[Job]:
    """The first choice that workers finish before the workload could finish alone.

    `suspects` holds what is left of each library that the workload may be loading.
    """
    alone_s = min((estimate_s(jobs, 1) for jobs in suspects if jobs), default=0)
    return next((jobs for jobs in choices if estimate_s(jobs, workers) < alone_s), ())
