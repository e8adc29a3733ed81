"""Tell the agent how to take and wake a pod's snapshot."""

import base64

from warmcontainer.config.server_options import ProbeKind, parse_probe
from warmcontainer.errors import UsageError
from warmcontainer.generate.common import DeployedContainer
from warmcontainer.generate.k8s_pods import Node
from warmcontainer.helper.pods import Recipe
from warmcontainer.helper.protocol import Step
from warmcontainer.planner import known_servers
from warmcontainer.planner.known_servers import KnownServer
from warmcontainer.snapshot import sleep
from warmcontainer.snapshot.line import as_step
from warmcontainer.workload.server import DEFAULT_TIMEOUT_S

_ITS_KEY = "known"
"""In place of a server's API key, which the agent finds by itself."""


def recipe_for(container: Node, target: DeployedContainer) -> Recipe:
    settings, known = target.setup.settings, known_servers.find(target.seen)
    if known:
        known = known._replace(key=_ITS_KEY)
    hooks = sleep.for_server(settings, known)
    requests = list(map(as_step, sleep.hooks_of(settings.requests)))
    before = list(map(as_step, hooks.before_snapshot))
    if any(step.command for step in (*requests, *before)):
        raise UsageError(
            "a Job sends --request and --before-snapshot only over HTTP", fix="give a URL"
        )
    return Recipe(
        ready=_ready(container, settings.ready, known),
        timeout_s=settings.timeout or DEFAULT_TIMEOUT_S,
        requests=requests or _first_request(known),
        may_refuse=not requests,
        before_snapshot=before,
        after_restore=list(map(as_step, hooks.after_restore)),
        key_options=list(known.row.key_options) if known else [],
        has_plugin=hooks.has_plugin,
        option=hooks.option,
    )


def _ready(container: Node, given: str, known: KnownServer | None) -> Step:
    """Return the user's probe, or the container's own, or a known server's."""
    if given and (probe := parse_probe(given)).kind in (ProbeKind.TCP, ProbeKind.HTTP):
        return _get(probe.port, probe.text)
    named = {port.text("name"): port.text("containerPort") for port in container.children("ports")}
    for name in () if given else ("readinessProbe", "startupProbe"):
        for asked in (container.child(name, way) for way in ("httpGet", "tcpSocket")):
            port = named.get(asked.text("port") or "-", asked.text("port"))
            is_plain = asked.text("scheme") != "HTTPS" and not asked.children("httpHeaders")
            if port.isdigit() and is_plain:
                is_http = asked.path[-1] == "httpGet"
                return _get(int(port), "/" + asked.text("path").lstrip("/") if is_http else "")
    if known and not given:
        return _get(known.port, known.row.ready)
    raise UsageError(
        f"{container.where}: cannot tell when {container.text('name')} is ready",
        fix="give --ready tcp:PORT or http://localhost:PORT/PATH, or such a readinessProbe",
    )


def _get(port: int, path: str) -> Step:
    return Step([], "GET", port, path, "", "")


def _first_request(known: KnownServer | None) -> list[Step]:
    if not (known and (first := known.row.first_request)):
        return []
    body = base64.b64encode(first.body.encode()).decode()
    return [Step([], "POST", known.port, first.path, body, known.key)]
