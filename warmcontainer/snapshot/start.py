"""Decide whether a container that is about to start gets a snapshot, and set its restore going."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.engine.reservation import reserving
from warmcontainer.errors import WarmcontainerError
from warmcontainer.helper.format import Record
from warmcontainer.helper.protocol import Failure
from warmcontainer.snapshot import fit, helper_image, host_ipc, tools
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.line import Line, gates_folder
from warmcontainer.snapshot.restore import Restore, RestorerRequest
from warmcontainer.snapshot.tools import Tools
from warmcontainer.store.snapshots import Afresh, Snapshot
from warmcontainer.system import processes, trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_size

_ATTEMPT = os.urandom(8).hex()
"""All the restores of one command count as one attempt."""


class Choice(NamedTuple):
    """A restore that has begun, and that a container is to wait for."""

    token: str
    """The value of the container's `restore.LABEL`, and the name of its gate."""
    record: Record
    tools: Tools
    watched_fd: int
    """The command that starts the container must keep this open."""


@contextlib.contextmanager
def or_from_the_caches(say: Reporter) -> Iterator[None]:
    """End the block with a warning if a restore cannot begin."""
    try:
        yield
    except (OSError, WarmcontainerError, Failure) as error:
        trace.failure(error)
        say.warn(f"starting from the caches, since the restore could not begin: {error}")


def choose(
    line: Line, say: Reporter, how_to_take: str, outcome_fd: int | None = None
) -> Choice | None:
    """Start the restorer if a snapshot fits. Otherwise say why the start is from the caches."""
    if obstacles := line.obstacles():
        say.warn(f"starting from the caches, since no snapshot can work: {Failure(obstacles)}")
        return None
    planned, setup = line.planned, line.planned.setup
    snapshot, differing = fit.nearest(line)
    miss = _why_not(line, snapshot, differing) if snapshot else "there is no snapshot yet"
    if miss or not snapshot:
        say(f"starting from the caches: {miss}; `warmcontainer {how_to_take}` takes one")
        if snapshot:
            snapshot.note_afresh(Afresh(miss))
        return None

    record = snapshot.record
    helper_image.load_if_missing(setup, record.helper_image, say)
    installed = tools.install(setup, record, snapshot.path)
    folder = gates_folder(planned)
    gate = reclaiming(setup.engine, setup.store, folder, lambda: Gate.shut(folder))
    restore = Restore(setup, snapshot, line.helper_needs(), gate)
    with contextlib.ExitStack() as stack:
        stack.callback(gate.open)  # The restorer has it by then.
        reserved = reserving(setup.engine, planned.cache, restore.create_helper, planned.lifetime)
        reservation, lock_fd = stack.enter_context(reserved)
        request = RestorerRequest(
            setup=setup.to_message("timeout"),
            snapshot=snapshot.path,
            needs=list(restore.needs),
            gate=gate,
            reservation=list(reservation),
            attempt=_ATTEMPT,
            outcome_fd=outcome_fd,
        )
        module, message = "warmcontainer.snapshot.restorer", json.dumps(request).encode()
        given = [gate.fd, lock_fd, *filter(None, [outcome_fd])]
        fd = processes.start_background(module, message, given)
    size = format_size(snapshot.size_bytes)
    say(f"restoring the snapshot {snapshot.id} of {record.image} ({size})")
    return Choice(gate.name, record, installed, fd)


def _why_not(line: Line, snapshot: Snapshot, differing: list[str]) -> str:
    """Say why the nearest snapshot is not tried, or return nothing."""
    if differing:
        return f"the nearest snapshot differs in {', '.join(differing[:3])}"
    if problem := fit.why_unusable(line.planned.setup, snapshot):
        return f"its snapshot is {problem}"
    if shared := host_ipc.first_shared(snapshot.record.shared_objects):
        return shared
    # The helper looks in any case, so we look too only when it has found a change before.
    if snapshot.last_afresh.is_stale and (change := fit.change_in_binds(snapshot)):
        return f"its snapshot is stale: {change}"
    return ""
