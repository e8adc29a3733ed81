"""The background process that restores a snapshot into one container."""

import contextlib
import json
import math
import os
import time

from warmcontainer.engine import scratch
from warmcontainer.engine.reservation import Reservation
from warmcontainer.errors import in_words
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import helper, start
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.helper import StepFailed
from warmcontainer.snapshot.line import HelperNeeds
from warmcontainer.snapshot.restore import Restore, pid_of
from warmcontainer.store import snapshots
from warmcontainer.system import locks, processes, trace

_HELPER_WAITS_S = 10
_TIME_TO_READ_WARNING_S = 2


def main() -> None:
    """Restore, then open the gate, whatever happens."""
    request: start.RestorerRequest = json.loads(processes.read_request())
    setup, gate = Setup.from_message(request["setup"]), Gate(*request["gate"])
    os.set_inheritable(gate.fd, False)
    with contextlib.ExitStack() as stack:
        stack.callback(scratch.clear, setup.store, setup.engine, request["reservation"][0])
        try:
            _restore(setup, gate, request, stack)
        except Exception as error:
            trace.failure(error)
            gate.warn(f"starting from the caches, since the restore failed: {in_words(error)}")
        finally:
            gate.open()
    time.sleep(_TIME_TO_READ_WARNING_S)
    gate.remove()


def _restore(
    setup: Setup, gate: Gate, request: start.RestorerRequest, stack: contextlib.ExitStack
) -> None:
    """Restore into the container of the gate, if that starts."""
    snapshot = snapshots.read(request["snapshot"])
    if snapshot is None:
        raise FileNotFoundError("the snapshot was removed")
    stack.enter_context(locks.holding(snapshot.lock_path, shared=True))
    restore = Restore(setup, snapshot, HelperNeeds(*request["needs"]), gate)
    at_work = stack.enter_context(contextlib.ExitStack())
    reserved = Reservation(*request["reservation"]).container
    started = at_work.enter_context(helper.attached(setup, reserved))
    container = _await_container(setup, gate.name, _HELPER_WAITS_S)
    if container is None:  # It waits for another service, and no helper should wait with it.
        at_work.close()
        if container := _await_container(setup, gate.name, math.inf):
            started = at_work.enter_context(restore.helper())
    if not container:
        return
    try:
        restore.run(started, container)
    except Exception as failure:
        at_work.close()  # No helper may still be at work when its restore is taken back.
        _take_back(restore, container, failure)
    else:
        snapshot.note_restore()


def _await_container(setup: Setup, token: str, timeout_s: float) -> str | None:
    """Return the running container with our label, or None if it has not come in time.

    The text is empty if the command that was to start it has ended without.
    """
    began = time.monotonic()
    while time.monotonic() - began < timeout_s:
        has_ended = processes.is_released(0.01 if time.monotonic() - began < 10 else 0.2)
        found = setup.engine.containers(f"{start.LABEL}={token}")
        if found or has_ended:
            return str(found[0]["Id"]) if found else ""
    return None


def _take_back(restore: Restore, container: str, failure: Exception) -> None:
    """Record a failed restore, and leave the container ready to start afresh."""
    if isinstance(failure, StepFailed) and failure.is_stale:
        restore.gate.warn(f"starting from the caches, since the snapshot no longer fits: {failure}")
    else:
        restore.gate.warn(f"starting from the caches, since the restore failed: {failure}")
        with contextlib.suppress(StepFailed):
            if pid_of(restore.setup, container) and not restore.undo(container):
                restore.snapshot.note_restore(str(failure))
