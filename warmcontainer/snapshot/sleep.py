"""How a known server gets its KV cache out of a snapshot, unless the user's own hooks do."""

import base64
from typing import NamedTuple

from warmcontainer.config.server_options import parse_request
from warmcontainer.config.settings import Settings
from warmcontainer.helper import launch
from warmcontainer.helper.format import Hook
from warmcontainer.planner import known_servers
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.known_servers import KnownServer
from warmcontainer.prepare.planned import Planned
from warmcontainer.workload.server import Requests, with_bodies


class Sleep(NamedTuple):
    """What a line's private starts get for that."""

    before_snapshot: list[Hook]
    after_restore: list[Hook]
    has_plugin: bool = False
    option: str = ""
    note: str = ""
    """Says how the container differs from the line."""

    def applied_to(self, request: CreateRequest, planned: Planned) -> CreateRequest:
        if self.has_plugin:
            path = launch.with_plugin(planned.facts.env.get("PYTHONPATH"))
            return request.with_variables({"PYTHONPATH": path})
        if self.option:
            entrypoint = request.body.get("Entrypoint") or planned.facts.image.entrypoint
            command = planned.facts.argv[len(entrypoint if any(entrypoint) else ()) :]
            return request.changed(Cmd=[*command, self.option])
        return request


def of(planned: Planned) -> Sleep:
    known = known_servers.find(planned.facts) if planned.has_gpu else None
    return for_server(planned.setup.settings, known)


def for_server(settings: Settings, known: KnownServer | None) -> Sleep:
    given = Sleep(hooks_of(settings.before_snapshot), hooks_of(settings.after_restore))
    if not known or given.before_snapshot:
        return given
    row = known.row
    if row.has_plugin:
        note = f"{row.name} gets a plug-in that keeps its empty KV cache out of the snapshot"
        return given._replace(has_plugin=True, note=note)
    if row.before_snapshot and row.after_restore and known.is_last:
        return Sleep(
            [_hook(known, row.before_snapshot)],
            [_hook(known, row.after_restore), *given.after_restore],
            option=row.sleep_option,
            note=f"{row.name} gets {row.sleep_option}, and drops its KV cache for the snapshot",
        )
    return given


def _hook(known: KnownServer, request: known_servers.Request) -> Hook:
    body = base64.b64encode(request.body.encode()).decode()
    return Hook(f"POST http://localhost:{known.port}{request.path}", body, known.key)


def hooks_of(texts: list[str]) -> list[Hook]:
    """Return requests as a snapshot stores them, with their bodies."""
    bodies = (base64.b64encode(body).decode() for _, body in with_bodies(texts))
    return list(map(Hook, texts, bodies))


def requests_of(hooks: list[Hook]) -> Requests:
    return tuple(
        (parse_request(hook.request)._replace(key=hook.key), base64.b64decode(hook.body))
        for hook in hooks
    )
