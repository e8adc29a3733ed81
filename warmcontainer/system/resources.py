"""The cores and memory that this process may really use, cgroup limits included."""

import contextlib
import math
import os
import re
from collections.abc import Iterator

_CGROUPS = "/sys/fs/cgroup"


def usable_cores(root: str = _CGROUPS, membership: str = "/proc/self/cgroup") -> int:
    """Return how many cores this process may use, by its affinity and its cgroups' quotas."""
    limits = [len(os.sched_getaffinity(0))]
    for folder in _cgroup_folders(root, membership, "cpu"):
        text = read_text(folder, "cpu.max") or (
            f"{read_text(folder, 'cpu.cfs_quota_us')} {read_text(folder, 'cpu.cfs_period_us')}"
        )
        if match := re.fullmatch(r"(\d+) (\d+)", text):
            limits.append(math.ceil(int(match[1]) / int(match[2])))
    return max(1, min(limits))


def free_memory_bytes(root: str = _CGROUPS, membership: str = "/proc/self/cgroup") -> int:
    """Return how much more memory this process may take, by the host and its cgroups."""
    available = re.search(r"MemAvailable:\s+(\d+)", read_text("/proc", "meminfo"))
    limits = [int(available[1]) << 10 if available else 0]
    for folder in _cgroup_folders(root, membership, "memory"):
        limit = read_text(folder, "memory.max") or read_text(folder, "memory.limit_in_bytes")
        # The page cache counts as use too, but gives way; anonymous memory does not.
        used = re.search(r"(?m)^(?:anon|total_rss) (\d+)", read_text(folder, "memory.stat"))
        if limit.isdigit():
            limits.append(int(limit) - (int(used[1]) if used else 0))
    return max(0, min(limits))


def cpu_seconds(pid: int) -> float:
    """Return the CPU time that a process has used, or 0 if it is gone."""
    fields = read_text(f"/proc/{pid}", "stat").rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") if fields else 0


def busy_threads(pid: int) -> int:
    """Return how many of a process's threads run, or would if they had a core."""
    with contextlib.suppress(OSError):
        states = (
            read_text(f"/proc/{pid}/task", t, "stat") for t in os.listdir(f"/proc/{pid}/task")
        )
        return sum(state.rpartition(")")[2].startswith(" R") for state in states)
    return 0


def _cgroup_folders(root: str, membership: str, controller: str) -> Iterator[str]:
    """Yield our cgroup and each one above it, in version 2 or in version 1's `controller`."""
    for line in read_text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            names = path.strip("/").split("/")
            for depth in range(len(names) + 1):
                yield os.path.join(root, controller if controllers else "", *names[:depth])


def read_text(*path: str) -> str:
    """Return one of the kernel's files, or nothing."""
    with contextlib.suppress(OSError), open(os.path.join(*path), errors="replace") as file:
        return file.read(1 << 14).strip()
    return ""
