"""Read a snapshot from its disk while its container starts, and while CRIU is at work.

`run` begins with that, and the agent does for every start. Each skips what the other has begun.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

from warmcontainer.helper import proc
from warmcontainer.helper.container import Child
from warmcontainer.helper.format import HELPER_IMAGE
from warmcontainer.helper.stored import Snapshot

_PIECE_BYTES = 32 << 20
_THREADS = 8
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
        waiting = iter(pieces)
        readers = [threading.Thread(target=_read, args=[waiting]) for _ in range(_THREADS)]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()

    if pieces and snapshot.size_bytes < proc.free_memory_bytes():  # Or it would push itself out.
        Child(read_all)


def _read(pieces: Iterator[tuple[str, int]]) -> None:
    # Conda's Python has no `preadv`.
    with contextlib.suppress(OSError, AttributeError), open(os.devnull, "wb", 0) as nowhere:
        for path, offset in pieces:
            with open(path, "rb", 0) as file:
                try:
                    os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
                except BlockingIOError:
                    os.sendfile(nowhere.fileno(), file.fileno(), offset, _PIECE_BYTES)
