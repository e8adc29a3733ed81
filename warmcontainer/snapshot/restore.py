"""Restore a snapshot into a container whose `init` is waiting at a gate."""

import base64
import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from warmcontainer.config.server_options import parse_request
from warmcontainer.engine.scratch import Scratch
from warmcontainer.errors import WorkloadFailed
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import helper
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.helper import Helper, StepFailed
from warmcontainer.snapshot.line import HelperNeeds
from warmcontainer.store.snapshots import Snapshot
from warmcontainer.workload.server import DEFAULT_TIMEOUT_S, ServerClient

_SLOWEST_BYTES_PER_S = 20 << 20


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

    def run(
        self, started: Helper, container: str, prove: Callable[[ServerClient], None] | None = None
    ) -> None:
        """Resume the program, and send it the snapshot's `--after-restore` requests.

        With `prove`, the program is shown to that and never let go. Raises StepFailed.
        """
        hooks = self.snapshot.record.after_restore
        timeout_s = self.setup.settings.timeout or DEFAULT_TIMEOUT_S

        def confirm() -> bool:
            with ServerClient(self.setup, container, list) as client:
                for number, (text, body) in enumerate(hooks, 1):
                    try:
                        client.send(parse_request(text), base64.b64decode(body), timeout_s)
                    except WorkloadFailed as failure:
                        raise StepFailed(f"--after-restore {number} {failure}") from failure
                if prove:
                    prove(client)
            return not prove

        asks = bool(hooks or prove)
        limit_s = 60 + self.snapshot.size_bytes / _SLOWEST_BYTES_PER_S + (timeout_s if asks else 0)
        request = self._request("restore", container) | {"asks": asks, "has_hooks": bool(hooks)}
        started.step(request, limit_s, {"confirm": confirm})

    def undo(self, container: str) -> bool:
        """Take back what a killed helper left. Return True if the program had resumed by then."""
        with self.helper() as started:
            return bool(started.step(self._request("undo", container), 120))

    def _mounts(self) -> list[Mount]:
        return [
            Mount("/snapshot", self.snapshot.path, read_only=not self.is_proof),
            Mount("/gates", os.path.dirname(self.gate.path), read_only=True),
        ]

    def _request(self, step: str, container: str) -> dict[str, Any]:
        gate = f"/gates/{self.gate.name}"
        return step_request(self.setup, step, container, self.needs) | {"gate": gate}


def step_request(setup: Setup, step: str, container: str, needs: HelperNeeds) -> dict[str, Any]:
    """Return what the helper needs for a step on a running container."""
    pid = pid_of(setup, container)
    if not pid:
        raise StepFailed("the container has ended")
    folders = {"inputs": needs.inputs, "own_folders": needs.own_folders}
    return {"step": step, "container": container, "pid": pid, **folders}


def pid_of(setup: Setup, container: str) -> int:
    """Return the host's PID of a container's first process, or 0 if it does not run."""
    return int(setup.engine.container(container).get("State", {}).get("Pid", 0))
