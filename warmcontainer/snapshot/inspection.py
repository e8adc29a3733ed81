"""Look at a running container from the host: could it be dumped, and is there room?"""

import contextlib
import ipaddress
import os
import shutil
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from warmcontainer.gpu.detect import GpuMemory
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.paths import ROOM_BYTES
from warmcontainer.system import resources
from warmcontainer.text.units import format_size

_LISTENING, _TIME_WAIT, _CLOSED = "0A", "06", "07"


def outside_connection(pid: int) -> str:
    """Name the peer of a connection that the container has opened to another host, if any."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
                _, _, remote, state, *_, inode = row.split()[:10]
                if state not in (_LISTENING, _TIME_WAIT, _CLOSED) and inode != "0":
                    address, port = _endpoint(remote)
                    if not address.is_loopback:
                        return f"{address}, port {port}"
    return ""


def _endpoint(text: str) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    """Read an address and port as the kernel prints them: in hex, by words in host order."""
    digits, _, port = text.partition(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"{len(words)}I", *words))
    return getattr(address, "ipv4_mapped", None) or address, int(port, 16)


def memory_bytes(pid: int) -> int:
    """Return the memory that a process and all below it hold, apart from mapped files."""
    total_kib = 0
    for each in _tree(pid):
        for row in resources.read_text(f"/proc/{each}/status").splitlines():
            if row.startswith(("RssAnon:", "RssShmem:")):
                total_kib += int(row.split()[1])
    return total_kib << 10


def gpu_bytes(pid: int, now: Sequence[GpuMemory], before: Sequence[GpuMemory] = ()) -> int:
    """Return the GPU memory that a process and all below it hold.

    If the driver names none of them, all that has been taken since `before` counts as theirs.
    """
    pids = set(_tree(pid))
    own_bytes = sum(size for gpu in now for holder, size in gpu.holders if holder in pids)
    taken_bytes = sum(gpu.used_bytes for gpu in now) - sum(gpu.used_bytes for gpu in before)
    return own_bytes or max(0, taken_bytes)


def _tree(pid: int) -> Iterator[int]:
    yield pid
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in resources.read_text(f"/proc/{pid}/task/{thread}/children").split():
                yield from _tree(int(child))


def lack_of_room(setup: Setup, size_bytes: int, more_memory_bytes: int) -> str:
    """Return why a snapshot of about this size cannot be taken now, if it cannot."""
    size = f"it needs about {format_size(size_bytes)}" if size_bytes else "it needs room"
    if size_bytes > (limit := setup.settings.snapshot_max_size):
        return f"{size}, and `snapshot_max_size` is {format_size(limit)}"
    # A store with less than that to spare keeps no framework's cache.
    if size_bytes + ROOM_BYTES > (free := shutil.disk_usage(setup.store.root).free):
        disk = f"the store's disk has {format_size(free)} free"
        return f"{size}, and {disk}, of which {format_size(ROOM_BYTES)} must stay"
    if more_memory_bytes > (free := resources.free_memory_bytes()):
        return (
            f"it needs {format_size(more_memory_bytes)} of memory, and {format_size(free)} is free"
        )
    return ""
