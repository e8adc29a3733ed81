"""What to precompile, in which order, and on how many workers."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from warmcontainer.binary.fatbin import Entry, Module
from warmcontainer.cuda.compatibility import PTX_BYTES_PER_CORE_SECOND, jit_entry, judge
from warmcontainer.cuda.inventory import Library
from warmcontainer.planner.facts import Machine
from warmcontainer.text.units import version_tuple

# Lazy loading came with CUDA 11.7, whose PTX is 7.7. Older libraries load every module at once.
FIRST_LAZY_PTX = 707
# Drivers before CUDA 12 compile only inside a context, which took 527 MiB on an H100.
_FIRST_CONTEXT_FREE_DRIVER = (525,)
_CONTEXT_BYTES = 600 << 20
_LONG_KERNEL_BYTES = 75_000


class Job(NamedTuple):
    """One distinct module on one architecture."""

    id: str
    arch: int
    library: str
    offset: int
    size_bytes: int
    ptx_bytes: int
    kernels: int = 1
    is_relocatable: bool = False

    @property
    def cost_s(self) -> float:
        """The estimated seconds on one core.

        A byte of a long kernel takes up to four times as long.
        """
        length = self.ptx_bytes / max(1, self.kernels) / _LONG_KERNEL_BYTES
        return self.ptx_bytes / PTX_BYTES_PER_CORE_SECOND * min(4, max(1, length))

    @property
    def max_threads(self) -> int:
        """The most threads that help. The driver splits between kernels, and not what it links."""
        return 1 if self.is_relocatable else self.kernels


def jit_modules(library: Library, arch: int) -> Iterator[tuple[Module, Entry, bool]]:
    """Yield each module that the driver compiles, its PTX, and whether it is `-rdc` code."""
    modules = [(module, False) for module in library.modules]
    if library.relocatable and judge(library, arch).relocatable.jit:
        modules += [(module, True) for module in library.relocatable]
    for module, is_relocatable in modules:
        if entry := jit_entry(module, arch):
            yield module, entry, is_relocatable


def jit_entries(library: Library, archs: Iterable[int]) -> list[Entry]:
    """Return the PTX that the driver compiles of a library, on these architectures."""
    return [entry for arch in archs for _, entry, _ in jit_modules(library, arch)]


def needing_jit(libraries: Iterable[Library], archs: Sequence[int]) -> list[Library]:
    """Return the libraries that have anything to compile on these architectures."""
    return [library for library in libraries if jit_entries(library, archs)]


def loads_eagerly(library: Library, archs: Sequence[int], env: Mapping[str, str]) -> bool:
    """Return whether using any of the library compiles all of it."""
    if env.get("CUDA_MODULE_LOADING", "").upper() == "EAGER":
        return True
    return all(entry.version < FIRST_LAZY_PTX for entry in jit_entries(library, archs))


def predates_lazy_loading(ptx: bytes) -> bool:
    """Return whether PTX is from before CUDA 11.7, or does not say."""
    version = re.search(rb"\.version (\d{1,3})\.(\d{1,2})", ptx[:4096])
    return not version or int(version[1]) * 100 + int(version[2]) < FIRST_LAZY_PTX


def is_a_frameworks(ptx: bytes) -> bool:
    """Return whether the names in PTX show a framework's library, which takes many minutes to
    compile.
    """
    return bool(re.search(rb"mshadow|mxnet|tensorflow|cudnn|THC|at6native|caffe2", ptx))


def named(libraries: Iterable[Library], pattern: str) -> list[Library]:
    """Return the libraries that match by path, file name, glob or any part of the name."""
    from fnmatch import fnmatchcase

    return [
        library
        for library in libraries
        if pattern in (library.path, library.soname)
        or fnmatchcase(library.path, pattern)
        or fnmatchcase(library.name.lower(), f"*{pattern.lower()}*")
    ]


def worker_limit(machine: Machine, cores: int, jobs: int) -> int:
    """Return how many workers may run. `jobs` is the user's own limit, or 0."""
    limits = [cores, jobs or cores]
    if version_tuple(machine.driver) < _FIRST_CONTEXT_FREE_DRIVER:
        # Leave three quarters of the smallest GPU to the workload.
        limits += [gpu.memory_bytes // 4 // _CONTEXT_BYTES for gpu in machine.gpus]
    return max(1, min(limits))
