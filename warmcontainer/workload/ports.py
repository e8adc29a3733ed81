"""Reach a container's own ports, though they are unpublished and the image has no client.

A helper in the container's network makes sockets there, and hands them to us.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator

from warmcontainer.engine.host_program import host_program
from warmcontainer.engine.scratch import scratch
from warmcontainer.helper import web
from warmcontainer.prepare.setup import Setup
from warmcontainer.system import tree

_HELPER = """
import socket
channel = socket.socket(socket.AF_UNIX)
channel.connect("/link/socket")
while family := channel.recv(1):
    try:
        with socket.socket(family[0]) as made:
            socket.send_fds(channel, [b"."], [made.fileno()])
    except OSError:
        channel.send(b".")
"""
_HELPER_START_S = 30


@contextlib.contextmanager
def ports_of(setup: Setup, container: str) -> Iterator["Ports"]:
    """Start the helper in a container's network, and yield the way to its ports."""
    store, engine = setup.store, setup.engine
    with (
        scratch(store, engine) as space,
        tree.folder(space.path) as fd,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"/proc/self/fd/{fd}/socket")  # The store's path may be too long.
        listener.listen()
        listener.settimeout(_HELPER_START_S)
        command = [os.path.realpath(sys.executable), "-I", "-S", "-c", _HELPER]
        user = "0" if engine.info(store).rootless else str(os.geteuid())
        network = f"container:{container}"
        with (
            host_program(engine, command, user, {"/link": space.path}, network, space.labels),
            listener.accept()[0] as channel,
        ):
            yield Ports(channel)


class Ports:
    """Connects to the ports of one container. Both methods raise OSError if nothing answers."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel

    def connect(self, port: int, timeout_s: float) -> socket.socket:
        return web.connect(self._new_socket, port, timeout_s)

    def ask(
        self, method: str, port: int, path: str, body: bytes, timeout_s: float, key: str = ""
    ) -> tuple[int, str]:
        """Send an HTTP request, and return the reply's status and the start of its body."""
        return web.ask(self.connect(port, timeout_s), method, path, body, key)

    def _new_socket(self, family: socket.AddressFamily) -> socket.socket | None:
        self._channel.send(bytes([family]))
        fds = socket.recv_fds(self._channel, 1, 1)[1]
        return socket.socket(fileno=fds[0]) if fds else None
