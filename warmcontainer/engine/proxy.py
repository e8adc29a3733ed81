"""A private socket that passes everything on to the engine, and lets us see each request first.

Answers are copied untouched. Of a request, only enough is read to find where the next one starts.
"""

import contextlib
import json
import os
import re
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from warmcontainer.engine import podman
from warmcontainer.engine.endpoint import Endpoint, unreachable
from warmcontainer.errors import EngineError, in_words
from warmcontainer.system import trace, tree

_PIECE_BYTES = 256 << 10


class Answer(NamedTuple):
    """What the client gets in place of the engine's own answer."""

    status: int
    body: Any


class Request:
    """A request whose body is still to be read."""

    def __init__(self, head: list[bytes], client: IO[bytes], proxy: "Proxy") -> None:
        self._head, self._client, self._proxy = head, client, proxy
        self.method, target, _ = head[0].decode("latin-1").split(" ", 2)
        self.path, _, self.query = re.sub(r"^/v[\d.]+/", "/", target).partition("?")
        fields = (line.lower().partition(b":") for line in head[1:])
        self._headers = {name: value.strip() for name, _, value in fields}
        self._length = int(self._headers.get(b"content-length", 0))
        self.creates_container = self.path == "/containers/create" and self._length > 0
        self.leaves_http = b"upgrade" in self._headers or self.method == "PRI"

    def pieces(self) -> Iterator[bytes]:
        """Yield the whole request as it arrives."""
        yield b"".join(self._head) + b"\r\n"
        yield from self._read(self._length)
        if b"transfer-encoding" in self._headers:
            while size := int((line := self._client.readline()).partition(b";")[0], 16):
                yield line
                yield from self._read(size + 2)
            yield line + b"".join(_lines_of_a_head(self._client)) + b"\r\n"

    def json(self) -> Any:
        """Read the body. A path of our socket in it becomes the engine's, which outlasts ours."""
        text = self._client.read(self._length).decode()
        return json.loads(text.replace(self._proxy.path, self._proxy.engine_path))

    def send(self, body: Any) -> Answer:
        """Send the request to the engine with another body, and return the answer."""
        from http.client import HTTPResponse

        data = json.dumps(body).encode()
        head = [line for line in self._head if not line.lower().startswith(b"content-length:")]
        with socket.socket(socket.AF_UNIX) as engine, HTTPResponse(engine) as response:
            self._proxy.connect(engine)
            engine.sendall(b"%sContent-Length: %d\r\n\r\n%s" % (b"".join(head), len(data), data))
            response.begin()
            return Answer(response.status, json.load(response))

    def _read(self, count: int) -> Iterator[bytes]:
        while count and (piece := self._client.read(min(count, _PIECE_BYTES))):
            count -= len(piece)
            yield piece


Handler = Callable[[Request], Answer | None]
"""Returns None to let a request pass, unread. An error that it raises refuses the request."""


class Proxy(socketserver.ThreadingUnixStreamServer):
    """The socket, in a new folder that only this user can enter."""

    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, engine: Endpoint) -> None:
        self.engine, self.engine_path = engine, engine.socket_path or ""
        self.clients: set[socket.socket] = set()
        # A socket's path must be short, which TMPDIR and the store's often are not.
        self.folder = f"/tmp/warmcontainer-proxy-{os.urandom(8).hex()}"
        self.path = f"{self.folder}/socket"
        os.mkdir(self.folder, 0o700)
        super().__init__(self.path, socketserver.BaseRequestHandler)

    @contextlib.contextmanager
    def serving(self, handler: Handler) -> Iterator[None]:
        """Serve clients until the block ends, and then remove the socket."""
        self._handler = handler
        threading.Thread(target=self.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            tree.remove(self.folder)
            self.socket.shutdown(socket.SHUT_RDWR)  # Or the loop would sleep for half a second.
            self.shutdown()
            self.server_close()

    def connect(self, connection: socket.socket) -> None:
        """Connect a new socket to the engine."""
        if podman.is_on_demand(self.engine_path):
            podman.ensure_service(self.engine.cli, self.engine_path)
        try:
            connection.connect(self.engine_path)
        except OSError as error:
            raise unreachable(self.engine, error) from error

    def finish_request(self, client: Any, _address: object) -> None:
        """Serve one connection, on a thread of its own."""
        self.clients.add(client)
        engine = socket.socket(socket.AF_UNIX)
        answers = threading.Thread(target=_copy, args=[engine.recv, client], daemon=True)
        with engine, client.makefile("rb") as requests, contextlib.suppress(OSError):
            try:
                self.connect(engine)
                answers.start()
                while head := _lines_of_a_head(requests):
                    request = Request(head, requests, self)
                    if answer := _answer_of(self._handler, request):
                        client.sendall(answer)
                        continue
                    for piece in request.pieces():
                        engine.sendall(piece)
                    if request.leaves_http:
                        _copy(requests.read1, engine)
            except (EngineError, OSError, ValueError) as error:
                trace.failure(error)  # One side has gone. The other may still have words to read.
            self.clients.discard(client)
            engine.shutdown(socket.SHUT_WR)
            answers.join()


def _lines_of_a_head(client: IO[bytes]) -> list[bytes]:
    """Read up to the next empty line, or to the end."""
    lines = []
    while (line := client.readline(_PIECE_BYTES)).strip():
        lines.append(line)
    return lines


def _answer_of(handler: Handler, request: Request) -> bytes:
    """Return the handler's answer as HTTP, or nothing if it lets the request pass."""
    try:
        answer = handler(request)
    except Exception as error:
        trace.failure(error)
        answer = Answer(500, {"message": f"warmcontainer: {in_words(error)}"})
    if answer is None:
        return b""
    data = json.dumps(answer.body).encode()
    head = b"HTTP/1.1 %d \r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (answer.status, len(data)) + data


def _copy(read: Callable[[int], bytes], target: socket.socket) -> None:
    """Copy one direction of a connection, and pass its end on. The other direction stays open."""
    with contextlib.suppress(OSError):
        try:
            while piece := read(_PIECE_BYTES):
                target.sendall(piece)
        finally:
            target.shutdown(socket.SHUT_WR)
