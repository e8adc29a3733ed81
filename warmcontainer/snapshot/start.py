"""Decide whether a container that is about to start gets a snapshot, and set its restore going."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.engine.reservation import reserving
from warmcontainer.errors import WarmcontainerError
from warmcontainer.planner import former_snapshot_keys, snapshot_key
from warmcontainer.prepare.setup import SetupMessage
from warmcontainer.snapshot import helper
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.line import Line, gates_folder
from warmcontainer.snapshot.restore import Restore
from warmcontainer.store import snapshots
from warmcontainer.store.snapshots import Record, Snapshot
from warmcontainer.system import processes, trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_size

LABEL = "io.warmcontainer.snapshot"


class RestorerRequest(TypedDict):
    """A snapshot, and the gate of the container that waits for it."""

    setup: SetupMessage
    snapshot: str
    needs: list[Any]
    gate: tuple[str, int]
    reservation: list[Any]
    """Its container is the helper."""


class Choice(NamedTuple):
    """A restore that has begun, and that a container is to wait for."""

    token: str
    """The value of the container's LABEL, and the name of its gate."""
    record: Record
    watched_fd: int
    """The command that starts the container must keep this open."""


@contextlib.contextmanager
def or_from_the_caches(say: Reporter) -> Iterator[None]:
    """End the block with a warning if a restore cannot begin."""
    try:
        yield
    except (OSError, WarmcontainerError, helper.StepFailed) as error:
        trace.failure(error)
        say.warn(f"starting from the caches, since the restore could not begin: {error}")


def choose(line: Line, say: Reporter, how_to_take: str) -> Choice | None:
    """Start the restorer if a snapshot fits. Otherwise say why the start is from the caches."""
    if obstacle := line.obstacle():
        say.warn(f"starting from the caches, since no snapshot can work: {obstacle}")
        return None
    planned, setup = line.planned, line.planned.setup
    snapshot, miss = _find(line)
    if snapshot is None:
        say(f"starting from the caches: {miss}; `warmcontainer {how_to_take}` takes one")
        return None
    record = snapshot.record
    helper.install_init(setup, record.helper_image, record.init_volume, snapshot.path)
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
        )
        module, message = "warmcontainer.snapshot.restorer", json.dumps(request).encode()
        fd = processes.start_background(module, message, [gate.fd, lock_fd])
    say(f"restoring the snapshot of {record.image} ({format_size(snapshot.size_bytes)})")
    return Choice(gate.name, record, fd)


def _find(line: Line) -> tuple[Snapshot | None, str]:
    """Return the snapshot that fits the line, or else why there is none."""
    setup, name, key = line.planned.setup, line.planned.plan.name, line.key
    snapshot = snapshots.read(snapshots.path_for(setup.store, name, key))
    if snapshot is None:
        others = [(_differences(line, each), each) for each in snapshots.all_in(setup.store, name)]
        if not others:
            return None, "there is no snapshot yet"
        differing, snapshot = min(others, key=lambda pair: len(pair[0]))
        if differing:
            return None, f"the nearest snapshot differs in {', '.join(differing[:3])}"
    if snapshot.is_set_aside:
        return None, f"its snapshot is set aside, having failed again ({snapshot.failures[-1]})"
    if name := snapshot.cut_file():
        return None, f"its snapshot is damaged (the file {name})"
    if setup.engine.image(snapshot.record.helper_image) is None:
        return None, f"its snapshot's helper image {snapshot.record.helper_image} is gone"
    return snapshot, ""


def _differences(line: Line, snapshot: Snapshot) -> list[str]:
    """Name what keeps a snapshot from fitting. It may have an earlier release's key."""
    stored = snapshot.record.key
    if line.typed_flags is not None and stored == line.key_with(line.typed_flags):
        return []
    flags = snapshot_key.flags_of(line.request)
    return snapshot_key.differences(line.key, former_snapshot_keys.in_todays_order(stored, flags))
