"""Keep clients away from a restored program until its hooks have run.

A client that came first would be answered with the old random state, or by a sleeping server.
The hooks connect by loopback, so each listening TCP socket is bound to that device meanwhile.
"""

import contextlib
import select
import socket
from collections.abc import Iterable, Iterator

from warmcontainer.helper import sockets

_DEVICE = (socket.SOL_SOCKET, socket.SO_BINDTODEVICE)
_DEVICE_NAME_BYTES = 16


@contextlib.contextmanager
def on_loopback_only(pids: Iterable[int]) -> Iterator[list[socket.socket]]:
    """Yield the listeners of stopped processes. During the block they refuse other hosts."""
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(sockets.copy_of(pid, fd))
            for pid in pids
            for fd, each in sockets.all_of(pid)
            if each.family in sockets.INTERNET and sockets.is_listening(each)
        ]
        # Processes can share a socket, so every device is read before any is changed.
        devices = [each.getsockopt(*_DEVICE, _DEVICE_NAME_BYTES) for each in listeners]
        for each in listeners:
            each.setsockopt(*_DEVICE, b"lo")
        yield listeners
        for each, device in zip(listeners, devices, strict=True):
            each.setsockopt(*_DEVICE, device)


def drop_queued(listeners: Iterable[socket.socket]) -> None:
    """Close the connections that have come while the program was stopped."""
    for each in listeners:
        queue = select.poll()
        queue.register(each, select.POLLIN)
        while queue.poll(0):
            each.accept()[0].close()


def ports_of(pids: Iterable[int]) -> list[int]:
    """Return the TCP ports that these processes listen on."""
    return [
        each.getsockname()[1]
        for pid in pids
        for _, each in sockets.all_of(pid)
        if each.family in sockets.INTERNET and sockets.is_listening(each)
    ]
