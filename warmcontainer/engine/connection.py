"""HTTP requests to the Engine API, without the SDK."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from warmcontainer.engine import podman
from warmcontainer.engine.api_version import ApiVersion
from warmcontainer.engine.endpoint import Endpoint, unreachable
from warmcontainer.errors import BadRequest, EngineError
from warmcontainer.store.root import Store
from warmcontainer.system import trace

TIMEOUT_S = 20
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._/:@")


class HttpRequest(NamedTuple):
    """One request to the Engine API."""

    method: str
    target: str
    content_type: str
    data: bytes
    timeout_s: float | None


class Reply(NamedTuple):
    """The engine's answer, whose body is still to be read."""

    status: int
    headers: Mapping[str, str]
    """By lower-case name."""
    body: IO[bytes]


def quote(text: str) -> str:
    """Escape text for a URL. Importing `urllib` would slow every start."""
    return "".join(chr(b) if b in _PLAIN else f"%{b:02X}" for b in os.fsencode(text))


class Connection:
    """A connection to Docker's or Podman's API."""

    def __init__(self, endpoint: Endpoint, store: Store | None = None) -> None:
        """With a `store`, only the first command after the engine's start asks for its version."""
        self.endpoint, self._store, self._api = endpoint, store, ApiVersion(endpoint, store)

    @contextlib.contextmanager
    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        timeout_s: float | None = TIMEOUT_S,
    ) -> Iterator[Reply]:
        """Send a request, and yield the reply whatever its status.

        `body` is JSON, or a tar as bytes.
        """
        target = quote(path) + "?" + "&".join(f"{k}={quote(v)}" for k, v in (query or {}).items())
        kind = "application/x-tar" if isinstance(body, bytes) else "application/json"
        if not isinstance(body, bytes):
            body = b"" if body is None else json.dumps(body).encode()
        started = time.monotonic()
        with contextlib.ExitStack() as stack:
            try:
                request = HttpRequest(method, target, kind, body, timeout_s)
                reply = self._send_versioned(stack, request)
            except (OSError, ValueError, IndexError) as error:
                raise unreachable(self.endpoint, error) from error
            seconds = round(time.monotonic() - started, 4)
            trace.event("engine", method=method, path=path, status=reply.status, seconds=seconds)
            try:
                yield reply
            except (ConnectionError, TimeoutError) as error:
                raise unreachable(self.endpoint, error) from error

    @property
    def api_version(self) -> str:
        """The version that the last request used."""
        return self._api.known()

    def _send_versioned(self, stack: contextlib.ExitStack, request: HttpRequest) -> Reply:
        """Send the request under the API version, which is settled first if it is unknown."""
        ping = request._replace(method="GET", target="/_ping", data=b"")
        if not self._api.known():
            self._api.learn(self._send(stack, ping).headers.get("api-version", ""))
        self._api.save()
        reply = self._send(stack, request._replace(target=f"/v{self.api_version}{request.target}"))
        offered = reply.headers.get("api-version", "")
        if reply.status != 400 or offered in ("", self.api_version):
            return reply
        # The engine may have been replaced. One that lacks this version refuses even a ping.
        if self._send(stack, ping._replace(target=f"/v{self.api_version}/_ping")).status != 400:
            return reply
        self._api.learn(offered, is_only_choice=True)
        return self._send(stack, request._replace(target=f"/v{offered}{request.target}"))

    def _send(self, stack: contextlib.ExitStack, request: HttpRequest) -> Reply:
        """Send the request on a connection that `stack` closes, and read the reply's head."""
        method, target, content_type, data, timeout_s = request
        connection = self._connect(stack)
        connection.settimeout(timeout_s)
        # HTTP/1.0 replies are never chunked: the body simply runs to the end of the stream.
        head = f"{method} {target} HTTP/1.0\r\nHost: docker\r\nContent-Type: {content_type}\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        stream = stack.enter_context(connection.makefile("rb"))
        status = int(stream.readline().split()[1])
        headers = {}
        while line := stream.readline().decode("latin-1").strip():
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        return Reply(status, headers, stream)

    def _connect(self, stack: contextlib.ExitStack) -> socket.socket:
        """Open the engine's socket, or for a remote engine a tunnel through the CLI."""
        if path := self.endpoint.socket_path:
            if podman.is_on_demand(path):
                podman.ensure_service(self.endpoint.cli, path)
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(TIMEOUT_S)
            connection.connect(path)
            return connection
        import subprocess

        # The CLI knows the TLS files, SSH options and contexts; this lends us its connection.
        connection, theirs = socket.socketpair()
        with theirs:
            bridge = subprocess.Popen(
                self.endpoint.command("system", "dial-stdio"),
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
            )
        stack.callback(bridge.wait)
        stack.callback(bridge.kill)
        return stack.enter_context(connection)

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        timeout_s: float | None = TIMEOUT_S,
    ) -> Any:
        """Send a request and return its JSON: {} for an empty reply, and None for what does not
        exist.
        """
        with self.request(method, path, query, body, timeout_s) as reply:
            text = reply.body.read().decode(errors="replace")
        if reply.status == 404:
            return None
        try:
            answer = json.loads(text.strip() or "{}")
        except ValueError:
            answer = {"message": text.strip()[:200] or "no reason given"}
            if reply.status < 400:
                raise unreachable(self.endpoint, ConnectionResetError()) from None
        if reply.status >= 400:
            kind = BadRequest if reply.status == 400 else EngineError
            raise kind(
                f"the container engine refused: {answer.get('message', text)}",
                fix="correct what it names, or see the engine's log",
            )
        return answer
