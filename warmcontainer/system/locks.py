"""Locks that end with their process. Never pid files: pids repeat across containers."""

import contextlib
import fcntl
import os
from collections.abc import Iterator


def acquire(path: str, *, shared: bool = False, wait: bool = True) -> int | None:
    """Return a descriptor that holds the lock, or None if it is taken and `wait` is false.

    Raises FileNotFoundError if the folder is gone, also when it went while we waited.
    """
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
        try:
            fcntl.flock(
                fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (not wait and fcntl.LOCK_NB)
            )
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                return fd
        except BlockingIOError:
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
