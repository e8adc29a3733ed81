"""Locks that end with their process. Never pid files: pids repeat across containers.

`replay` imports this file, so it does without `contextlib`, which is slow to import.
"""

import fcntl
import os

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
    is_held = False
    try:
        fcntl.flock(fd, mode)
        is_held = os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        pass
    finally:
        if not is_held:
            os.close(fd)
    return fd if is_held else None


class holding:
    """Hold a lock for a `with` block, which gets whether it was had. With `wait` it always is."""

    def __init__(self, path: str, *, shared: bool = False, wait: bool = True) -> None:
        self._path, self._shared, self._wait = path, shared, wait

    def __enter__(self) -> bool:
        self._fd = acquire(self._path, shared=self._shared, wait=self._wait)
        return self._fd is not None

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            os.close(self._fd)
