"""Locks that end with their process. Never pid files: pids repeat across containers."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from warmcontainer.system import trace


def acquire(path: str, *, shared: bool = False, wait: bool = True) -> int | None:
    """Return a descriptor that holds the lock, or None if it is taken and `wait` is false.

    Raises FileNotFoundError if the folder is gone, also when it went while we waited.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    trace.event("lock-wanted", path=path, shared=shared)
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
        try:
            fcntl.flock(fd, mode if wait else mode | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                trace.event("lock-held", path=path)
                return fd
        except BlockingIOError:
            trace.event("lock-busy", path=path)
            os.close(fd)
            return None
        except BaseException:
            os.close(fd)
            raise
        os.close(fd)


@contextlib.contextmanager
def holding(path: str, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Yields whether the lock was had, which with `wait` is always."""
    fd = acquire(path, shared=shared, wait=wait)
    try:
        yield fd is not None
    finally:
        if fd is not None:
            os.close(fd)
