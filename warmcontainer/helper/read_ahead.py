"""Read a snapshot from its disk while its container starts, and while CRIU is at work.

`run` begins with that, and the agent does for every start. Each reads on one thread. The engine and
CRIU make many small reads one after another, and each of those waits behind all that we have asked
for. With two or more threads, CRIU ends only when most of the snapshot has been read.
"""

import os

from warmcontainer.helper import linux, proc
from warmcontainer.helper.container import Child
from warmcontainer.helper.format import HELPER_IMAGE
from warmcontainer.helper.stored import Snapshot

_PIECE_BYTES = 32 << 20
_LATER = ("memory", "gpu")
"""The files that a restore reads after CRIU's, in that order."""


def start(snapshot: Snapshot) -> None:
    """Have a child bring into the page cache what that lacks."""
    sizes = {name: file.size_bytes for name, file in snapshot.record.files.items()}
    names = [name for name in sizes if sizes[name] > _PIECE_BYTES and name != HELPER_IMAGE]
    names.sort(key=lambda name: [name.startswith(kind) for kind in reversed(_LATER)])

    def read_all() -> None:
        for name in names:
            _read(os.path.join(snapshot.path, name), sizes[name])

    if names and snapshot.size_bytes < proc.free_memory_bytes():  # Or it would push itself out.
        Child(read_all)


def _read(path: str, size_bytes: int) -> None:
    with open(path, "rb", 0) as file, open(os.devnull, "wb", 0) as nowhere:
        for offset in range(0, size_bytes, _PIECE_BYTES):
            last = min(offset + _PIECE_BYTES, size_bytes) - 1
            if not linux.is_cached(file.fileno(), last):
                os.sendfile(nowhere.fileno(), file.fileno(), offset, _PIECE_BYTES)
