"""Keep clients away from a restored program until its hooks have run.

A client that came first would be answered with the old random state, or by a sleeping server.
The hooks connect by loopback, so each listening TCP socket is bound to that device meanwhile.
"""

import contextlib
import ctypes
import os
import select
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from container import Failure

_PIDFD_GETFD = 438  # The same on every architecture.
_DEVICE = (socket.SOL_SOCKET, socket.SO_BINDTODEVICE)
_DEVICE_NAME_BYTES = 16
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def on_loopback_only(pids: Iterable[int]) -> Iterator[list[socket.socket]]:
    """Yield the listeners of stopped processes. During the block they refuse other hosts."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(found) for pid in pids for found in _listeners_of(pid)]
        # Processes can share a socket, so every device is read before any is changed.
        devices = [each.getsockopt(*_DEVICE, _DEVICE_NAME_BYTES) for each in sockets]
        for each in sockets:
            each.setsockopt(*_DEVICE, b"lo")
        yield sockets
        for each, device in zip(sockets, devices):
            each.setsockopt(*_DEVICE, device)


def drop_queued(sockets: Iterable[socket.socket]) -> None:
    """Close the connections that have come while the program was stopped."""
    for each in sockets:
        queue = select.poll()
        queue.register(each, select.POLLIN)
        while queue.poll(0):
            each.accept()[0].close()


def _listeners_of(pid: int) -> Iterator[socket.socket]:
    """Yield a copy of each listening TCP socket of a stopped process."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        if os.readlink(link).startswith("socket:"):
            found = socket.socket(fileno=_copy_fd(pid, int(link.name)))
            is_listening = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if is_listening and found.family in (socket.AF_INET, socket.AF_INET6):
                yield found
            else:
                found.close()


def _copy_fd(pid: int, fd: int) -> int:
    with open(os.pidfd_open(pid), "rb", 0) as process:
        copy: int = _libc.syscall(_PIDFD_GETFD, process.fileno(), fd, 0)
    if copy < 0:
        raise Failure(f"a socket of the program is out of reach: {os.strerror(ctypes.get_errno())}")
    return copy
