"""Read a snapshot from its disk while its restore is still busy with the first files."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from warmcontainer.helper import proc
from warmcontainer.helper.container import Child
from warmcontainer.helper.format import HELPER_IMAGE
from warmcontainer.helper.stored import Snapshot

_PIECE_BYTES = 32 << 20
_THREADS = 4
_LATER = ("memory", "gpu")
"""The files that a restore reads after CRIU's, in that order."""


def start(snapshot: Snapshot) -> None:
    """Have a child bring into the page cache what that lacks."""
    sizes = {name: file.size_bytes for name, file in snapshot.record.files.items()}
    names = [name for name in sizes if sizes[name] > _PIECE_BYTES and name != HELPER_IMAGE]
    names.sort(key=lambda name: [name.startswith(kind) for kind in reversed(_LATER)])
    pieces = [
        (os.path.join(snapshot.path, name), offset)
        for name in names
        for offset in range(0, sizes[name], _PIECE_BYTES)
    ]

    def read_all() -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(_read, [iter(pieces)] * _THREADS))

    if pieces and snapshot.size_bytes < proc.free_memory_bytes():  # Or it would push itself out.
        Child(read_all)


def _read(pieces: Iterator[tuple[str, int]]) -> None:
    with contextlib.suppress(OSError), open(os.devnull, "wb", 0) as nowhere:
        for path, offset in pieces:
            with open(path, "rb", 0) as file:
                try:
                    os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
                except BlockingIOError:
                    os.sendfile(nowhere.fileno(), file.fileno(), offset, _PIECE_BYTES)
