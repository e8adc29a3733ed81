"""Decide whether a container that is about to start gets a snapshot, and set its restore going."""

import json
import os
from typing import Any, NamedTuple, TypedDict

from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.errors import WarmcontainerError
from warmcontainer.planner import snapshot_key
from warmcontainer.planner.keys import digest
from warmcontainer.prepare.setup import SetupMessage
from warmcontainer.snapshot import helper
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.line import Line, gates_folder
from warmcontainer.store import snapshots
from warmcontainer.store.attempts import Attempt
from warmcontainer.store.root import read_record
from warmcontainer.store.snapshots import Record, Snapshot
from warmcontainer.system import processes, trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_size

LABEL = "io.warmcontainer.snapshot"


class TakerRequest(TypedDict):
    """A line whose snapshot is to be taken, once its live container is ready."""

    setup: SetupMessage
    flags: list[Any]
    operands: list[str]
    own: list[Any]
    environment: dict[str, str]
    """A Compose service's variables, which stand on no command line."""
    token: str
    """The value of our label on the live container."""


class RestorerRequest(TypedDict):
    """A snapshot, and the gate of the containers that wait for it."""

    setup: SetupMessage
    snapshot: str
    needs: list[Any]
    gate: tuple[str, int]
    replicas: int
    taker: TakerRequest | None
    """For the case that the snapshot proves to be stale."""


class Choice(NamedTuple):
    """How a container starts."""

    token: str = ""
    """The value of its LABEL, and the name of its gate."""
    restored: Record | None = None
    """The snapshot for whose restore it is to wait."""
    watched_fds: tuple[int, ...] = ()
    """The command that starts it must keep these open."""


def choose(
    line: Line, say: Reporter, replicas: int = 1, environment: dict[str, str] | None = None
) -> Choice:
    """Start the restorer if a snapshot fits. Otherwise say why, and have one taken if we can."""
    try:
        return _choose(line, say, replicas, environment or {})
    except (OSError, WarmcontainerError, helper.StepFailed) as error:
        trace.failure(error)
        say.warn(f"starting from the caches, since the restore could not begin: {error}")
        return Choice()


def _choose(line: Line, say: Reporter, replicas: int, environment: dict[str, str]) -> Choice:
    """Start a restorer if a snapshot fits. Otherwise say why not, and perhaps start a taker."""
    if obstacle := line.obstacle():
        say.warn(f"starting from the caches, since no snapshot can work: {obstacle}")
        return Choice()
    setup = line.planned.setup
    snapshot, miss = _find(line)
    if snapshot is None:
        token = os.urandom(12).hex()
        taker = _taker_request(line, token, environment)
        last = read_record(attempts_path(line), Attempt) or Attempt()
        if taker and last.problem:
            plan = f"taking one failed last time ({last.problem})"
        else:
            plan = (
                "one is taken once this is ready" if taker else "`warmcontainer snapshot` takes one"
            )
        say(f"starting from the caches: {miss}; {plan}")
        return Choice(token, None, (start_taker(taker),)) if taker else Choice()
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
        taker=_taker_request(line, gate.name, environment),
    )
    try:
        os.set_inheritable(gate.fd, True)
        fd = processes.start_background(
            "warmcontainer.snapshot.restorer", json.dumps(request).encode()
        )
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


def _taker_request(line: Line, token: str, environment: dict[str, str]) -> TakerRequest | None:
    """Return None if nothing says when the program is ready."""
    setup, args = line.planned.setup, line.args
    if not setup.settings.ready:
        return None
    return TakerRequest(
        setup=setup.to_message(),
        flags=list(args.flags),
        operands=list(args.operands),
        own=list(args.own),
        environment=environment,
        token=token,
    )


def attempts_path(line: Line) -> str:
    """Return the file that says how the last try at taking this line's snapshot unasked went."""
    return os.path.join(line.planned.cache.path, f"snapshot-{digest(line.key)}.json")


def start_taker(request: TakerRequest) -> int:
    module = "warmcontainer.launch.snapshot_taker"
    return processes.start_background(module, json.dumps(request).encode())
