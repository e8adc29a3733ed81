"""Look at a running container from the host: its CPU time, its signals and its size."""

import shutil
from collections.abc import Sequence

from warmcontainer.gpu.detect import GpuMemory
from warmcontainer.helper import proc
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.paths import ROOM_BYTES
from warmcontainer.system import resources
from warmcontainer.text.units import format_size


def cpu_ticks(pid: int) -> int:
    """Return the hundredths of a second for which a process and all below it have run."""
    return sum(int(ticks) for each in _tree(pid) for ticks in proc.stat(each)[11:15])


def caught_signals(pid: int) -> int:
    return int(proc.status(pid).get("SigCgt", "0"), 16)


def memory_bytes(pid: int) -> int:
    """Return the memory that a process and all below it hold, apart from mapped files."""
    statuses = [proc.status(each) for each in _tree(pid)]
    sizes = (status.get(name, "0") for status in statuses for name in ("RssAnon", "RssShmem"))
    return sum(int(size.split()[0]) for size in sizes) << 10


def gpu_bytes(pid: int, now: Sequence[GpuMemory], before: Sequence[GpuMemory] = ()) -> int:
    """Return the GPU memory that a process and all below it hold.

    If the driver names none of them, all that has been taken since `before` counts as theirs.
    """
    pids = set(_tree(pid))
    own_bytes = sum(size for gpu in now for holder, size in gpu.holders if holder in pids)
    taken_bytes = sum(gpu.used_bytes for gpu in now) - sum(gpu.used_bytes for gpu in before)
    return own_bytes or max(0, taken_bytes)


def _tree(pid: int) -> list[int]:
    return [pid, *proc.descendants(pid)]


def room_bytes(setup: Setup) -> int:
    """Return how large a new snapshot may be."""
    free_bytes = shutil.disk_usage(setup.store.root).free
    return min(setup.settings.snapshot_max_size, free_bytes - ROOM_BYTES)


def over_the_limit(setup: Setup, size_bytes: int) -> str:
    limit = setup.settings.snapshot_max_size
    text = f"it needs about {format_size(size_bytes)}, and `snapshot_max_size` is"
    return f"{text} {format_size(limit)}" if size_bytes > limit else ""


def lack_of_room(setup: Setup, size_bytes: int, more_memory_bytes: int) -> str:
    """Return why a snapshot of about this size cannot be taken now, if it cannot."""
    size = f"it needs about {format_size(size_bytes)}" if size_bytes else "it needs room"
    if excess := over_the_limit(setup, size_bytes):
        return excess
    # A store with less than that to spare keeps no framework's cache.
    if size_bytes + ROOM_BYTES > (free := shutil.disk_usage(setup.store.root).free):
        disk = f"the store's disk has {format_size(free)} free"
        return f"{size}, and {disk}, of which {format_size(ROOM_BYTES)} must stay"
    if more_memory_bytes > (free := resources.free_memory_bytes()):
        return (
            f"it needs {format_size(more_memory_bytes)} of memory, and {format_size(free)} is free"
        )
    return ""
