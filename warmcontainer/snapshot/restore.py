"""Restore a snapshot into a container whose init is waiting at a gate."""

import contextlib
import os
from typing import Any, NamedTuple, TypedDict

from warmcontainer.engine.scratch import Scratch
from warmcontainer.errors import WorkloadFailed
from warmcontainer.helper import protocol
from warmcontainer.helper.protocol import Failure, Obstacle
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.setup import Setup, SetupMessage
from warmcontainer.snapshot import helper, sleep, tools
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.helper import Helper, HelperNeeds
from warmcontainer.store.snapshots import Snapshot
from warmcontainer.workload.server import DEFAULT_TIMEOUT_S, ServerClient

LABEL = "io.warmcontainer.snapshot"
_SLOWEST_BYTES_PER_S = 20 << 20
_SHORT_REQUEST_S = 120


class RestorerRequest(TypedDict):
    """A snapshot, and the gate of the container that waits for it."""

    setup: SetupMessage
    snapshot: str
    needs: list[Any]
    gate: tuple[str, int]
    reservation: list[Any]
    """Its container is the helper."""
    attempt: str
    outcome_fd: int | None
    """A pipe for the outcome: one line that says why the program starts afresh, or is empty."""


class Restore(NamedTuple):
    """One snapshot, on its way into the container of one gate."""

    setup: Setup
    snapshot: Snapshot
    needs: HelperNeeds
    gate: Gate
    is_proof: bool = False

    def helper(self) -> contextlib.AbstractContextManager[Helper]:
        """Start the helper. It takes as long as the container, so start it before that."""
        image = self.snapshot.record.helper_image
        return helper.started(self.setup, image, self._mounts(), self.needs)

    def create_helper(self, space: Scratch) -> str:
        image = self.snapshot.record.helper_image
        return helper.create(self.setup, space, image, self._mounts(), self.needs)

    def run(self, started: Helper, client: ServerClient, releases_job: bool = True) -> float:
        """Resume the program, send it the `--after-restore` requests, and commit. Raises Failure.

        Return the seconds that only a proof takes.
        """
        hooks = self.snapshot.record.after_restore
        timeout_s = self.setup.settings.timeout or DEFAULT_TIMEOUT_S
        limit_s = _SHORT_REQUEST_S + self.snapshot.size_bytes / _SLOWEST_BYTES_PER_S
        target, gate = self.needs.target(self.setup, client.container), f"/gates/{self.gate.name}"
        request = protocol.Resume(target, gate, bool(hooks), self.is_proof)
        done = started.ask(request, max(limit_s, timeout_s) if self.is_proof else limit_s)
        for number, (hook, body) in enumerate(sleep.requests_of(hooks), 1):
            try:
                client.send(hook, body, timeout_s)
            except WorkloadFailed as failure:
                problem = f"--after-restore {number} {failure}"
                raise Failure([Obstacle(problem, "correct that request")]) from failure
        started.ask(protocol.Commit(releases_job), _SHORT_REQUEST_S)
        return done.proving_s

    def undo(self, container: str) -> bool:
        """Take back what a killed helper left. Return True if the program had resumed by then."""
        with self.helper() as started:
            request = protocol.Undo(self.needs.target(self.setup, container))
            return started.ask(request, _SHORT_REQUEST_S).was_committed

    def _mounts(self) -> list[Mount]:
        return [
            Mount(protocol.SNAPSHOT, self.snapshot.path, read_only=not self.is_proof),
            tools.helpers_mount(self.setup, self.snapshot.record),
            Mount("/gates", os.path.dirname(self.gate.path), read_only=True),
        ]
