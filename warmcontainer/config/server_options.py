"""Read `--ready` and `--request`. Each reader raises ValueError."""

import re
from typing import NamedTuple

from warmcontainer.config.warm_up_command import parse_warm_up
from warmcontainer.text.enums import TextEnum

_URL = r"(?i:http://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]))(?::([0-9]{1,5}))?(/[!-~]*)?"
_URL_SHAPE = "http://localhost:PORT/PATH"


class ProbeKind(TextEnum):
    """The ways to tell that a server is ready."""

    HEALTH = "health"
    LOG = "log"
    TCP = "tcp"
    HTTP = "http"


class Probe(NamedTuple):
    """A parsed `--ready`."""

    kind: ProbeKind
    text: str = ""
    """The pattern, or the URL's path."""
    port: int = 0


class ServerRequest(NamedTuple):
    """A parsed `--request`: a command to run in the container, or an HTTP request."""

    command: tuple[str, ...] = ()
    """Empty for one over HTTP."""
    method: str = ""
    port: int = 0
    path: str = ""
    body_file: str = ""
    key: str = ""
    """A known server's API key."""
    may_be_refused: bool = False
    """For a known server's first request, which not every model takes."""


def parse_probe(text: str) -> Probe:
    """Read a `--ready` value."""
    kind, _, rest = text.strip().partition(":")
    kind = kind.lower()
    if kind == "health" and not rest:
        return Probe(ProbeKind.HEALTH)
    if kind == "log" and rest:
        try:
            return Probe(ProbeKind.LOG, re.compile(rest).pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{rest!r} is not a regular expression: {error}") from error
    if kind == "tcp" and re.fullmatch(r"\s*[0-9]{1,5}", rest):
        return Probe(ProbeKind.TCP, "", _port(rest))
    if url := re.fullmatch(_URL, text.strip()):
        return Probe(ProbeKind.HTTP, url[2] or "/", _port(url[1] or "80"))
    raise ValueError(f"{text!r} is not health, log:REGEX, tcp:PORT or {_URL_SHAPE}")


def parse_request(text: str) -> ServerRequest:
    """Read a `--request` value."""
    http = re.fullmatch(r"(?i)(?:(GET|POST|PUT)\s+)?(https?://\S*)\s*(.*)", text.strip(), re.DOTALL)
    if not http:
        return ServerRequest(parse_warm_up(text).command)
    url, body = re.fullmatch(_URL, http[2]), http[3]
    if not url or (body and not (body[0] == "@" and body[1:])):
        raise ValueError(f"{text!r} is not [GET|POST|PUT] {_URL_SHAPE} [@FILE]")
    method = (http[1] or ("POST" if body else "GET")).upper()
    return ServerRequest((), method, _port(url[1] or "80"), url[2] or "/", body[1:])


def _port(text: str) -> int:
    if not 0 < int(text) < 1 << 16:
        raise ValueError(f"{text.strip()} is not a port")
    return int(text)
