"""Locks that end with their process. Never pid files: pids repeat across containers."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from warmcontainer.system import trace


def acquire(
    path: str, *, shared: bool = False, wait: bool = True, make_folder: bool = False
) -> int | None:
    """Return a descriptor that holds the lock, or None if it is taken and `wait` is false.

    A lock file that its last holder removed is made again. If its folder is gone too, this raises
    FileNotFoundError, unless `make_folder` is set.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    trace.event("lock-wanted", path=path, shared=shared)
    while True:
        if make_folder:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        try:
            fd = _lock_file(path, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            trace.event("lock-busy", path=path)
            return None
        except FileNotFoundError:
            if not make_folder:
                raise
        else:
            if fd is not None:
                trace.event("lock-held", path=path)
                return fd


def wait_for(path: str, *, shared: bool = False, make_folder: bool = False) -> int:
    """Wait for the lock, and return the descriptor that holds it."""
    fd = acquire(path, shared=shared, make_folder=make_folder)
    assert fd is not None
    return fd


def _lock_file(path: str, mode: int) -> int | None:
    """Open and lock the file. Return None if it was removed or replaced meanwhile."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, fd)
        fcntl.flock(fd, mode)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                undo.pop_all()
                return fd
    return None


@contextlib.contextmanager
def holding(path: str, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Hold a lock for the block. Yield whether it was had, which with `wait` is always."""
    fd = acquire(path, shared=shared, wait=wait)
    try:
        yield fd is not None
    finally:
        if fd is not None:
            os.close(fd)
