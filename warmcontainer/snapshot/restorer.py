"""The background process that restores a snapshot into one container."""

import contextlib
import json
import math
import os
import time

from warmcontainer.engine import scratch
from warmcontainer.engine.reservation import Reservation
from warmcontainer.errors import in_words
from warmcontainer.helper.protocol import Cause, Failure
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import helper, read_ahead
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.helper import HelperNeeds
from warmcontainer.snapshot.restore import LABEL, Restore, RestorerRequest
from warmcontainer.store import snapshots
from warmcontainer.store.snapshots import Afresh
from warmcontainer.system import locks, processes, trace
from warmcontainer.workload.server import ServerClient

_HELPER_WAITS_S = 10
_TIME_TO_READ_WARNING_S = 2


def main() -> None:
    """Restore, then open the gate, whatever happens."""
    request: RestorerRequest = json.loads(processes.read_request())
    setup, gate = Setup.from_message(request["setup"]), Gate(*request["gate"])
    os.set_inheritable(gate.fd, False)
    with contextlib.ExitStack() as stack:
        stack.callback(scratch.clear, setup.store, setup.engine, request["reservation"][0])
        warning = None
        try:
            warning = _restore(setup, gate, request, stack)
        except Exception as error:
            trace.failure(error)
            warning = _warning(error)
            gate.warn(warning)
        finally:
            gate.open()
            _tell(request["outcome_fd"], warning)
    time.sleep(_TIME_TO_READ_WARNING_S)
    gate.remove()


def _restore(
    setup: Setup, gate: Gate, request: RestorerRequest, stack: contextlib.ExitStack
) -> str | None:
    """Restore into the container of the gate.

    Return why it starts afresh, an empty text if it has resumed, or None if it never started.
    """
    snapshot = snapshots.read(request["snapshot"])
    if snapshot is None:
        raise FileNotFoundError("the snapshot was removed")
    stack.enter_context(locks.holding(snapshot.lock_path, shared=True))
    read_ahead.start(snapshot)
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
        return None
    try:
        restore.run(started, at_work.enter_context(ServerClient(setup, container, list)))
    except Exception as failure:
        gate.warn(_warning(failure))
        at_work.close()  # No helper may still be at work when its restore is taken back.
        if not _take_back(restore, container, failure, request["attempt"]):
            return _warning(failure)
    snapshot.note_restore()
    return ""


def _await_container(setup: Setup, token: str, timeout_s: float) -> str | None:
    """Return the running container with our label, or None if it has not come in time.

    The text is empty if the command that was to start it has ended without.
    """
    began = time.monotonic()
    while time.monotonic() - began < timeout_s:
        has_ended = processes.is_released(0.01 if time.monotonic() - began < 10 else 0.2)
        found = setup.engine.containers(f"{LABEL}={token}")
        if found or has_ended:
            return str(found[0]["Id"]) if found else ""
    return None


def _take_back(restore: Restore, container: str, failure: Exception, attempt: str) -> bool:
    """Leave the container ready to start afresh, and record why.

    Return True if the program had resumed after all.
    """
    if not _is_stale(failure):
        try:
            if restore.undo(container):
                return True
        except Failure:
            return False  # The container has been stopped, which is not the snapshot's fault.
        restore.snapshot.note_failure(attempt, str(failure))
    restore.snapshot.note_afresh(Afresh(str(failure), _is_stale(failure)))
    return False


def _is_stale(failure: Exception) -> bool:
    return isinstance(failure, Failure) and failure.cause == Cause.STALE


def _warning(failure: Exception) -> str:
    what = "the snapshot no longer fits" if _is_stale(failure) else "the restore failed"
    reason = failure if isinstance(failure, Failure) else in_words(failure)
    return f"starting from the caches, since {what}: {reason}"


def _tell(outcome_fd: int | None, warning: str | None) -> None:
    """Give the outcome to the command that waits for it, if one still does."""
    if outcome_fd is not None:
        with contextlib.suppress(OSError), open(outcome_fd, "w", errors="replace") as pipe:
            if warning is not None:
                print(" ".join(warning.splitlines()), file=pipe)
