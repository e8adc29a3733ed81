"""Read a snapshot from its disk while its container is still being made."""

import contextlib
import os
import threading
from collections.abc import Iterator

from warmcontainer.store.snapshots import Snapshot
from warmcontainer.system import resources

_PIECE_BYTES = 32 << 20
_THREADS = 4


def start(snapshot: Snapshot) -> None:
    """Have threads bring into the page cache what it lacks, in the order that a restore needs."""
    names = sorted(snapshot.record.files, key=lambda name: name.startswith(("memory-", "gpu-")))
    names.sort(key=lambda name: name.startswith("gpu-"))
    pieces = iter(
        [
            (os.path.join(snapshot.path, name), offset)
            for name in names
            for offset in range(0, snapshot.record.files[name].size_bytes, _PIECE_BYTES)
            if snapshot.record.files[name].size_bytes > _PIECE_BYTES
        ]
    )
    if snapshot.size_bytes < resources.free_memory_bytes():  # Or else it would push itself out.
        for _ in range(_THREADS):
            threading.Thread(target=_read, args=[pieces], daemon=True).start()


def _read(pieces: Iterator[tuple[str, int]]) -> None:
    with contextlib.suppress(OSError), open(os.devnull, "wb", 0) as nowhere:
        for path, offset in pieces:
            with open(path, "rb", 0) as file:
                try:
                    os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
                except BlockingIOError:
                    os.sendfile(nowhere.fileno(), file.fileno(), offset, _PIECE_BYTES)
