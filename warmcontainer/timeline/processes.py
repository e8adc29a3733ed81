"""Sample what a container's processes do, from this host's /proc."""

import os
from typing import NamedTuple

from warmcontainer.system.resources import read_text

_COMPILERS = (
    *("cc1", "cc1plus", "nvcc", "cicc", "cudafe++", "ptxas", "nvlink", "fatbinary", "tileiras"),
    *("clang", "clang++", "hipcc", "ld", "lld", "ptxas-blackwell"),
)
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Sample(NamedTuple):
    """One look at a container."""

    at_s: float
    cpu_s: float
    """The CPU time of all its processes so far."""
    runs_compiler: bool
    awaits_driver: bool
    """Whether it is waiting for the modules that the companion compiles."""


class _Process(NamedTuple):
    name: str
    parent: int
    cpu_s: float


class Sampler:
    """Follows one process and its descendants. It reads every other process only once."""

    def __init__(self, first_pid: int, index_path: str) -> None:
        """`index_path` is that of the driver's cache, on which a workload waits."""
        self._members, self._others = {first_pid}, set[int]()
        self._index_path = index_path

    def sample(self, at_s: float) -> Sample:
        """Return the CPU time of the container's processes so far, and what they are doing."""
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._members &= pids
        self._others &= pids
        found = []
        for pid in sorted(pids - self._others):
            process = _read_process(pid)
            if process and (pid in self._members or process.parent in self._members):
                self._members.add(pid)
                found.append(process)
            else:
                self._others.add(pid)
        runs_compiler = any(process.name in _COMPILERS for process in found)
        return Sample(at_s, sum(p.cpu_s for p in found), runs_compiler, self._awaits_lease())

    def _awaits_lease(self) -> bool:
        """Return whether the kernel lists a waiter for the lease on the driver's index."""
        try:
            inode = os.stat(self._index_path).st_ino
            with open("/proc/locks") as file:
                return any("BREAKING" in line and f":{inode} " in line for line in file)
        except OSError:
            return False


def _read_process(pid: int) -> _Process | None:
    """Return None for one that has ended. Its CPU time includes that of its ended children."""
    start, _, rest = read_text(f"/proc/{pid}/stat").rpartition(")")
    if not (fields := rest.split()):
        return None
    return _Process(
        start.partition("(")[2], int(fields[1]), sum(map(int, fields[11:15])) / _TICKS_PER_S
    )
