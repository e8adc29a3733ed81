"""A front for a real registry that adds a public registry's rules, and counts the bytes."""

import contextlib
import http.client
import http.server
import json
import re
import threading
import time

# The status, code and message with which each refuses to move a tag.
IMMUTABLE = {
    "ecr": (400, "TAG_INVALID", "The image tag already exists and cannot be overwritten"),
    "harbor": (412, "PRECONDITION", "Failed to process request: configured as immutable"),
    "quay": (409, "TAG_IMMUTABLE", "tag is immutable and cannot be overwritten"),
    "artifact-registry": (400, "MANIFEST_INVALID", "cannot update tag"),
}
RATE_LIMIT = (429, "TOOMANYREQUESTS", "You have reached your pull rate limit")
OUTAGE = (503, "UNAVAILABLE", "service unavailable")


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def handle(self):
        """Engines try TLS first, and go on without it only after an answer in HTTP."""
        if self.rfile.peek(1)[:1] == b"\x16":
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        else:
            super().handle()


class StrictRegistry:
    def __init__(
        self, real, immutable=None, denies_until_pushed=False, hangs_on_upload=False, max_blob=None
    ):
        self.refusals = []
        """Each answers one request for a manifest, in turn."""
        self.refused_at, self.uploaded, self.downloaded = [], 0, 0
        self._real, self._immutable, self._max_blob = real, immutable, max_blob
        self._denies, self._hangs = denies_until_pushed, hangs_on_upload
        self._tags, self._stopped = set(), threading.Event()
        methods = {
            f"do_{name}": lambda h: self._serve(h)
            for name in ("GET", "HEAD", "POST", "PUT", "PATCH")
        }
        handler = type("Handler", (_Handler,), methods)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self._server.handle_error = lambda *_: None
        self.repository = f"127.0.0.1:{self._server.server_port}/team/caches"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, handler):
        body = _body_of(handler)
        if refusal := self._refusal(handler.command, handler.path, body):
            status, code, message = refusal
            headers = [("Content-Type", "application/json")]
            answer = json.dumps({"errors": [{"code": code, "message": message}]}).encode()
            headers.append(("Content-Length", len(answer)))
        else:
            sent = {k: ", ".join(handler.headers.get_all(k)) for k in handler.headers}
            sent.pop("Transfer-Encoding", None)
            with contextlib.closing(http.client.HTTPConnection(self._real.address)) as real:
                real.request(handler.command, handler.path, body, sent)
                reply = real.getresponse()
                status, headers, answer = reply.status, reply.getheaders(), reply.read()
            self.uploaded, self.downloaded = (
                self.uploaded + len(body),
                self.downloaded + len(answer),
            )
        handler.send_response(status)
        for name, value in headers:
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(b"" if handler.command == "HEAD" else answer)

    def _refusal(self, method, path, body):
        if method == "POST":  # With the first upload, the repository exists.
            self._denies = False
        if self._hangs and "/uploads" in path:
            self._stopped.wait()
        if self._max_blob and len(body) > self._max_blob:
            return 413, "SIZE_INVALID", "Uploaded blob is larger than allowed by this registry"
        if not (named := re.search("/manifests/(.*)", path)):
            return None
        if self.refusals:
            self.refused_at.append(time.monotonic())
            return self.refusals.pop(0)
        if method != "PUT":
            is_denied = self._denies
            return (
                (403, "DENIED", "requested access to the resource is denied") if is_denied else None
            )
        if self._immutable and named[1] in self._tags and ":" not in named[1]:
            return IMMUTABLE[self._immutable]
        self._tags.add(named[1])
        return None


def _body_of(handler):
    if not handler.headers.get("Transfer-Encoding"):
        return handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
    chunks = []
    while size := int(handler.rfile.readline(), 16):
        chunks.append(handler.rfile.read(size + 2)[:-2])
    handler.rfile.readline()
    return b"".join(chunks)
