"""Let the containers of a generated override resume their services' snapshots.

Plain Compose makes those, any number of times, from files that may have been edited since. So each
service gets one ticket for all its containers, which holds what such a container must look like.
"""

import os
import tempfile
from collections.abc import Sequence

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.compose import line
from warmcontainer.errors import EngineError
from warmcontainer.helper import format, tickets
from warmcontainer.housekeeping.agent import TICKET_LABEL
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import check, start
from warmcontainer.snapshot.line import INIT_VARIABLE, Additions, Line, Mode
from warmcontainer.snapshot_commands import taking
from warmcontainer.store import snapshots
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import version_tuple


class Resuming:
    """Call `prepare` for each service, and then `admit` with the override."""

    def __init__(self, paths: Sequence[str], flags: Sequence[Flag], say: Reporter) -> None:
        self._paths, self._flags, self._say = paths, tuple(flags), say
        self._prepared: dict[str, tuple[Setup, str]] = {}

    def prepare(self, service: str) -> tuple[Line, Additions]:
        """Return a service's line, and what its containers need. Raises NoFit."""
        args = RunArgs((), (), (service,), self._flags)
        own = taking.of_service(_compose(self._paths), args, self._say).line
        found = check.fitting(own, self._say)
        _refuse_unknown_storage(own.planned.setup)
        added = start.with_ticket(own, found, Mode.RESTORE, self._say)
        self._prepared[service] = own.planned.setup, added.labels[TICKET_LABEL]
        return own, added

    def admit(self, override: str) -> None:
        """Check a container of each service as the override makes it, and admit all like it."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
            print(override, file=file, flush=True)
            for service, (setup, token) in self._prepared.items():
                self._admit(_compose([*self._paths, file.name]), service, setup, token)

    def _admit(self, compose: line.ComposeLine, service: str, setup: Setup, token: str) -> None:
        folder, once = snapshots.tickets_folder(setup.store), os.urandom(12).hex()
        ticket = format.read(folder, tickets.ticket_name(token), tickets.Ticket)
        format.write(folder, tickets.ticket_name(once), ticket._replace(only_checks=True))
        request = taking.request_of_service(compose, service)[0]
        init = (request.env[INIT_VARIABLE] or "").replace(
            f"{Mode.RESTORE} {token}", f"{Mode.CHECK} {once}"
        )
        seen = check.of_request(
            setup, request.with_variables({INIT_VARIABLE: init}), once, self._say
        )
        format.write(folder, tickets.ticket_name(token), ticket._replace(launch=seen.launch))


def _compose(paths: Sequence[str]) -> line.ComposeLine:
    return line.read((), [f"--file={path}" for path in paths], os.environ)


def _refuse_unknown_storage(setup: Setup) -> None:
    """The agent knows a rebuilt image by the layers below the engine's own."""
    info = setup.engine.call("GET", "/info")
    has_own_layer = version_tuple(info["ServerVersion"]) >= (25,)
    if info["Driver"] != "overlay2" and not (info["Driver"] == "overlayfs" and has_own_layer):
        raise EngineError(
            f"with the storage driver {info['Driver']}, a rebuilt image would go unnoticed",
            fix="make the containers with `warmcontainer compose create`",
        )
