"""The gate at which a new container's init waits until its restore has an outcome.

It is a named pipe, which reads as ended once its last writer has gone. So the container goes on
however we end, and after a restart it does not wait at all.
"""

import contextlib
import os
import time
from typing import NamedTuple

from warmcontainer.system import processes
from warmcontainer.system.small_files import write_atomically
from warmcontainer.text.printable import printable

_LIFETIME_S = 86400


class Gate(NamedTuple):
    """A gate that is held shut by `fd`."""

    path: str
    fd: int

    @classmethod
    def shut(cls, folder: str) -> "Gate":
        """Make a new gate in a cache's folder of gates."""
        make_folder(folder)
        _clear_old(folder)
        path = os.path.join(folder, os.urandom(12).hex())
        os.mkfifo(path)
        os.chmod(path, 0o666)
        with open(os.open(path, os.O_RDWR), "rb", 0) as pipe:
            return cls(path, processes.duplicate_to_give(pipe.fileno()))

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def warn(self, text: str) -> None:
        """Leave a warning for `init` to print, if it starts the program afresh."""
        with contextlib.suppress(OSError):
            line = f"warmcontainer: warning: {printable(text)}\n"
            write_atomically(f"{self.path}.why", line.encode(), 0o644)

    def open(self) -> None:
        os.close(self.fd)

    def remove(self) -> None:
        for path in (self.path, f"{self.path}.why"):
            with contextlib.suppress(OSError):
                os.unlink(path)


def make_folder(folder: str) -> None:
    """Make the folder, in which a container can find its own gate and list no other."""
    os.makedirs(folder, exist_ok=True)
    os.chmod(folder, 0o711)


def _clear_old(folder: str) -> None:
    """Remove the gates of killed commands."""
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > _LIFETIME_S:
                os.unlink(entry.path)
