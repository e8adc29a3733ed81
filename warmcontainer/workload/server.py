"""Tell when a server is ready, and send it requests."""

import codecs
import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.config.server_options import (
    Probe,
    ProbeKind,
    ServerRequest,
    parse_probe,
    parse_request,
)
from warmcontainer.errors import EngineError, UsageError, WorkloadFailed
from warmcontainer.planner import known_servers
from warmcontainer.planner.facts import Facts
from warmcontainer.prepare.setup import Setup
from warmcontainer.text import text_files

if TYPE_CHECKING:
    from warmcontainer.workload.ports import Ports

DEFAULT_TIMEOUT_S = 1800
_MAX_BODY_BYTES = 64 << 20
_PROBE_TIMEOUT_S = 10


Requests = tuple[tuple[ServerRequest, bytes], ...]
"""Each with its body."""


class Server(NamedTuple):
    """How to tell that a server is ready, and what to ask it then."""

    probe: Probe
    requests: Requests = ()


def server_for(setup: Setup, args: RunArgs, facts: Facts) -> Server | None:
    """Return the server of a `docker run` line, as `server_of` does."""
    has_check = bool(args.last("--health-cmd") or facts.image.health_check)
    return server_of(setup, facts, has_check and not args.is_on("--no-healthcheck"))


def server_of(setup: Setup, facts: Facts, has_health_check: bool) -> Server | None:
    """Return the server that `--ready` and `--request` describe, or a known one, or None.

    Raise if it cannot work.
    """
    store, engine, settings = setup.store, setup.engine, setup.settings
    known = known_servers.find(facts) if engine.info(store).local else None
    if not (settings.ready or known):
        if settings.requests:
            raise UsageError("a request needs a server that is ready", fix="add --ready")
        return None
    requests = with_bodies(settings.requests)
    if known and not settings.ready:
        probe = Probe(ProbeKind.HTTP, known.row.ready, known.port)
        return Server(probe, requests or _first_request(known))
    probe = parse_probe(settings.ready)
    if probe.kind == ProbeKind.HEALTH and not has_health_check:
        fix = "add --health-cmd, or use log:REGEX, tcp:PORT or a URL"
        raise UsageError(f"--ready health: {facts.container.image} has no HEALTHCHECK", fix=fix)
    if (probe.port or any(r.port for r, _ in requests)) and not engine.info(store).local:
        fix = "use health or log:REGEX, and commands as requests"
        raise UsageError("the ports of a remote engine's container are out of reach", fix=fix)
    return Server(probe, requests)


def _first_request(known: known_servers.KnownServer) -> Requests:
    if not (first := known.row.first_request):
        return ()
    request = ServerRequest((), "POST", known.port, first.path, key=known.key, may_be_refused=True)
    return ((request, first.body.encode()),)


def with_bodies(texts: Iterable[str]) -> Requests:
    """Read requests, each with its body."""
    return tuple((request, _body(request.body_file)) for request in map(parse_request, texts))


def _body(path: str) -> bytes:
    """Return a request's body from its file, without a BOM."""
    data = text_files.read_bytes(path, _MAX_BODY_BYTES) if path else b""
    return data.removeprefix(codecs.BOM_UTF8)


class ServerClient(contextlib.ExitStack):
    """Probes a running container for readiness, and sends it requests.

    `new_lines` returns the container's output, or what is new of it.
    """

    def __init__(self, setup: Setup, container: str, new_lines: Callable[[], Iterable[bytes]]):
        super().__init__()
        self._setup, self.container, self._new_lines = setup, container, new_lines

    @functools.cached_property
    def _ports(self) -> "Ports":
        from warmcontainer.workload.ports import ports_of

        return self.enter_context(ports_of(self._setup, self.container))

    def is_ready(self, probe: Probe, left_s: float = _PROBE_TIMEOUT_S) -> bool:
        """Probe once, and return whether the server is ready."""
        engine, timeout_s = self._setup.engine, max(0.1, min(left_s, _PROBE_TIMEOUT_S))
        if probe.kind == ProbeKind.LOG:
            lines = (line.decode(errors="replace").rstrip("\r\n") for line in self._new_lines())
            return any(re.search(probe.text, re.sub(r"^[\1\2]\0{3}.{4}", "", x)) for x in lines)
        try:
            if probe.kind == ProbeKind.HEALTH:
                how, *words = engine.container(self.container)["Config"]["Healthcheck"]["Test"]
                command = ["/bin/sh", "-c", *words] if how == "CMD-SHELL" else words
                return engine.execute(self.container, command, timeout_s)[0] == 0
            if probe.kind == ProbeKind.TCP:
                self._ports.connect(probe.port, timeout_s).close()
                return True
            return self._ports.ask("GET", probe.port, probe.text, b"", timeout_s)[0] < 400
        except (ConnectionError, TimeoutError, KeyError):
            return False
        except EngineError:
            if engine.container(self.container).get("State", {}).get("Running"):
                raise
            return False

    def send(self, request: ServerRequest, body: bytes, left_s: float) -> str:
        """Send one request, and return up to 64 KiB of its answer.

        Raise WorkloadFailed unless the server answers it well.
        """
        try:
            if request.command:
                status, said = self._setup.engine.execute(self.container, request.command, left_s)
                if status:
                    raise WorkloadFailed(f"exited with status {status}: {said.strip()[-2000:]}")
                return said
            status, said = self._ports.ask(
                request.method, request.port, request.path, body, left_s, request.key
            )
        except (OSError, EngineError) as error:
            raise WorkloadFailed(f"failed: {getattr(error, 'problem', error)}") from error
        if status >= (500 if request.may_be_refused else 400):
            raise WorkloadFailed(f"got status {status}: {said.strip()[:300]}")
        return said
