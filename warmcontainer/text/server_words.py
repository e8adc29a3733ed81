"""Read `--ready` and `--request`. Each reader raises ValueError."""

import re
from typing import NamedTuple

from warmcontainer.text.warm_up_command import parse_warm_up

_URL = r"(?i:http://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]))(?::([0-9]{1,5}))?(/[!-~]*)?"
_URL_SHAPE = "http://localhost:PORT/PATH"


class Probe(NamedTuple):
    kind: str
    """`health`, `log`, `tcp` or `http`."""
    text: str = ""
    """The pattern, or the URL's path."""
    port: int = 0


class Request(NamedTuple):
    command: tuple[str, ...] = ()
    """Empty for one over HTTP."""
    method: str = ""
    port: int = 0
    path: str = ""
    body_file: str = ""


def parse_probe(text: str) -> Probe:
    kind, _, rest = text.strip().partition(":")
    kind = kind.lower()
    if kind == "health" and not rest:
        return Probe(kind)
    if kind == "log" and rest:
        try:
            return Probe(kind, re.compile(rest).pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{rest!r} is not a regular expression: {error}") from error
    if kind == "tcp" and re.fullmatch(r"\s*[0-9]{1,5}", rest):
        return Probe(kind, "", _port(rest))
    if url := re.fullmatch(_URL, text.strip()):
        return Probe("http", url[2] or "/", _port(url[1] or "80"))
    raise ValueError(f"{text!r} is not health, log:REGEX, tcp:PORT or {_URL_SHAPE}")


def parse_request(text: str) -> Request:
    http = re.fullmatch(r"(?i)(?:(GET|POST|PUT)\s+)?(https?://\S*)\s*(.*)", text.strip(), re.DOTALL)
    if not http:
        return Request(parse_warm_up(text).command)
    url, body = re.fullmatch(_URL, http[2]), http[3]
    if not url or (body and not (body[0] == "@" and body[1:])):
        raise ValueError(f"{text!r} is not [GET|POST|PUT] {_URL_SHAPE} [@FILE]")
    method = (http[1] or ("POST" if body else "GET")).upper()
    return Request((), method, _port(url[1] or "80"), url[2] or "/", body[1:])


def _port(text: str) -> int:
    if not 0 < int(text) < 1 << 16:
        raise ValueError(f"{text.strip()} is not a port")
    return int(text)
