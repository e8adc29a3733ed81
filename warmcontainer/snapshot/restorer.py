"""The background process that restores a snapshot into the containers of one `run` or service."""

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

from warmcontainer.errors import in_words
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import start
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.helper import Helper, StepFailed
from warmcontainer.snapshot.line import HelperNeeds
from warmcontainer.snapshot.restore import Restore, pid_of
from warmcontainer.store import snapshots
from warmcontainer.system import locks, processes, trace

_AWAIT_REPLICAS_S, _HELPER_WAITS_S = 3, 10
_TIME_TO_READ_WARNING_S = 2


def main() -> None:
    """Restore, then open the gate, whatever happens."""
    request: start.RestorerRequest = json.loads(processes.read_request())
    setup, gate = Setup.from_message(request["setup"]), Gate(*request["gate"])
    os.set_inheritable(gate.fd, False)
    with contextlib.ExitStack() as stack:
        try:
            _restore_all(setup, gate, request, stack)
        except Exception as error:
            trace.failure(error)
            gate.warn(f"starting from the caches, since the restore failed: {in_words(error)}")
        finally:
            gate.open()
    time.sleep(_TIME_TO_READ_WARNING_S)
    gate.remove()


def _restore_all(
    setup: Setup, gate: Gate, request: start.RestorerRequest, stack: contextlib.ExitStack
) -> None:
    """Restore into each container of the gate."""
    snapshot = snapshots.read(request["snapshot"])
    if snapshot is None:
        raise FileNotFoundError("the snapshot was removed")
    stack.enter_context(locks.holding(snapshot.lock_path, shared=True))
    restore = Restore(setup, snapshot, HelperNeeds(*request["needs"]), gate)
    early = stack.enter_context(contextlib.ExitStack())
    helpers = [early.enter_context(restore.helper())]
    containers = _await_containers(setup, gate.name, _HELPER_WAITS_S, request["replicas"])
    if containers is None:  # It waits for another service, and no helper should wait with it.
        early.close()
        helpers.clear()
        containers = _await_containers(setup, gate.name, None, request["replicas"]) or []
    helpers += [early.enter_context(restore.helper()) for _ in containers[len(helpers) :]]
    failures = _side_by_side(restore, containers, helpers)
    if any(failures):
        early.close()  # No helper may still be at work when its restore is taken back.
    for container, failure in zip(containers, failures, strict=True):
        _settle(restore, container, failure)


def _side_by_side(
    restore: Restore, containers: list[str], helpers: list[Helper]
) -> list[BaseException | None]:
    """Restore into the containers at once, and return each one's error."""
    with ThreadPoolExecutor(max(1, len(containers))) as pool:
        runs = [pool.submit(restore.run, h, c) for h, c in zip(helpers, containers, strict=False)]
    return [run.exception() for run in runs]


def _await_containers(
    setup: Setup, token: str, timeout_s: float | None, replicas: int = 1
) -> list[str] | None:
    """Return the running containers with our label, or None if none has come in time.

    The list is empty if the command that was to start them has ended without.
    """
    began, first_seen = time.monotonic(), 0.0
    while True:
        has_ended = processes.is_released(0.01 if time.monotonic() - began < 10 else 0.2)
        found = [str(row["Id"]) for row in setup.engine.containers(f"{start.LABEL}={token}")]
        now = time.monotonic()
        first_seen = first_seen or (now if found else 0)
        if has_ended or len(found) >= replicas or (found and now - first_seen > _AWAIT_REPLICAS_S):
            return found
        if not found and timeout_s is not None and now - began > timeout_s:
            return None


def _settle(restore: Restore, container: str, failure: BaseException | None) -> None:
    """Record a restore's outcome. After a failure, leave the container ready to start afresh."""
    if failure is None:
        restore.snapshot.note_restore()
    elif isinstance(failure, StepFailed) and failure.is_stale:
        restore.gate.warn(f"starting from the caches, since the snapshot no longer fits: {failure}")
    else:
        restore.gate.warn(f"starting from the caches, since the restore failed: {failure}")
        with contextlib.suppress(StepFailed):
            if pid_of(restore.setup, container) and not restore.undo(container):
                restore.snapshot.note_restore(str(failure))
