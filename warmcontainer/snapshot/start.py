"""Decide whether a container that is about to start gets a snapshot, and set its restore going."""

import json
from typing import Any, NamedTuple, TypedDict

from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.errors import WarmcontainerError
from warmcontainer.planner import snapshot_key
from warmcontainer.prepare.setup import SetupMessage
from warmcontainer.snapshot import helper
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.line import Line, gates_folder
from warmcontainer.store import snapshots
from warmcontainer.store.snapshots import Record, Snapshot
from warmcontainer.system import processes, trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_size

LABEL = "io.warmcontainer.snapshot"


class RestorerRequest(TypedDict):
    """A snapshot, and the gate of the containers that wait for it."""

    setup: SetupMessage
    snapshot: str
    needs: list[Any]
    gate: tuple[str, int]
    replicas: int


class Choice(NamedTuple):
    """How a container starts."""

    token: str = ""
    """The value of its LABEL, and the name of its gate."""
    restored: Record | None = None
    """The snapshot for whose restore it is to wait."""
    watched_fds: tuple[int, ...] = ()
    """The command that starts it must keep these open."""


def choose(line: Line, say: Reporter, replicas: int = 1) -> Choice:
    """Start the restorer if a snapshot fits. Otherwise say why the start is from the caches."""
    try:
        return _choose(line, say, replicas)
    except (OSError, WarmcontainerError, helper.StepFailed) as error:
        trace.failure(error)
        say.warn(f"starting from the caches, since the restore could not begin: {error}")
        return Choice()


def _choose(line: Line, say: Reporter, replicas: int) -> Choice:
    if obstacle := line.obstacle():
        say.warn(f"starting from the caches, since no snapshot can work: {obstacle}")
        return Choice()
    setup = line.planned.setup
    snapshot, miss = _find(line)
    if snapshot is None:
        say(f"starting from the caches: {miss}; `warmcontainer snapshot` takes one")
        return Choice()
    record = snapshot.record
    helper.install_init(setup, record.helper_image, record.init_volume, snapshot.path)
    folder = gates_folder(line.planned)
    gate = reclaiming(setup.engine, setup.store, folder, lambda: Gate.shut(folder))
    request = RestorerRequest(
        setup=setup.to_message("timeout"),
        snapshot=snapshot.path,
        needs=list(line.helper_needs()),
        gate=gate,
        replicas=replicas,
    )
    try:
        message = json.dumps(request).encode()
        fd = processes.start_background("warmcontainer.snapshot.restorer", message, [gate.fd])
    finally:
        gate.open()  # The restorer has it now.
    say(f"restoring the snapshot of {record.image} ({format_size(snapshot.size_bytes)})")
    return Choice(gate.name, record, (fd,))


def _find(line: Line) -> tuple[Snapshot | None, str]:
    """Return the snapshot that fits the line, or else why there is none."""
    setup, name, key = line.planned.setup, line.planned.plan.name, line.key
    snapshot = snapshots.read(snapshots.path_for(setup.store, name, key))
    if snapshot is None:
        others = snapshots.all_in(setup.store, name)
        differing = [snapshot_key.differences(key, other.record.key) for other in others]
        if not differing:
            return None, "there is no snapshot yet"
        return None, f"the nearest snapshot differs in {', '.join(min(differing, key=len)[:3])}"
    if snapshot.is_set_aside:
        return None, f"its snapshot is set aside, having failed again ({snapshot.failures[-1]})"
    if name := snapshot.cut_file():
        return None, f"its snapshot is damaged (the file {name})"
    if setup.engine.image(snapshot.record.helper_image) is None:
        return None, f"its snapshot's helper image {snapshot.record.helper_image} is gone"
    return snapshot, ""
