"""Send a request to a port in a container's own network. Both functions raise OSError."""

import contextlib
import http.client
import socket
from collections.abc import Callable

_ANSWER_BYTES = 1 << 16
NewSocket = Callable[[socket.AddressFamily], socket.socket | None]
"""Makes a socket in that network, if it has the family."""


def connect(new_socket: NewSocket, port: int, timeout_s: float) -> socket.socket:
    """Return a socket that is connected to the port, over IPv4 or IPv6."""
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        if made := new_socket(family):
            made.settimeout(timeout_s)
            if made.connect_ex((address, port)) == 0:
                return made
            made.close()
    raise ConnectionRefusedError(f"nothing listens on port {port}")


def ask(link: socket.socket, method: str, path: str, body: bytes, key: str) -> tuple[int, str]:
    """Send an HTTP request, and return the reply's status and the start of its body."""
    headers: dict[str, str | bytes] = {}
    if body:
        is_json = body.lstrip()[:1] in (b"{", b"[")
        headers["Content-Type"] = "application/json" if is_json else "application/octet-stream"
    if key and key.isprintable():
        headers["Authorization"] = f"Bearer {key}".encode()
    port = link.getpeername()[1]
    with contextlib.closing(http.client.HTTPConnection("localhost", port)) as connection:
        connection.sock = link
        try:
            connection.request(method, path, body or None, headers)
            reply = connection.getresponse()
            start = reply.read(_ANSWER_BYTES)
            while reply.read(_ANSWER_BYTES):
                pass
        except http.client.HTTPException as error:
            raise ConnectionError(f"the reply is not HTTP: {error!r}") from error
        return reply.status, start.decode(errors="replace")
