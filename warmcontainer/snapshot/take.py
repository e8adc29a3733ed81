"""Take a snapshot, prove it, and keep it."""

import contextlib
import os
import shlex

from warmcontainer import __version__
from warmcontainer.engine.scratch import scratch
from warmcontainer.helper import protocol
from warmcontainer.helper.format import MadeBy, Record
from warmcontainer.helper.protocol import Failure, Obstacle
from warmcontainer.housekeeping import prune_snapshots
from warmcontainer.planner import secrets
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.snapshot import (
    fit,
    gate,
    health,
    helper,
    helper_image,
    inspection,
    outcomes,
    tools,
)
from warmcontainer.snapshot.line import Line, gates_folder
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.snapshot.restore import hooks_of
from warmcontainer.snapshot.starts import ROOM_CURE, Served, Starts
from warmcontainer.store import snapshots
from warmcontainer.store.snapshots import Snapshot
from warmcontainer.system import locks, tree
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload import bytecode

_LONGEST_COMMAND = 2000


def refuse_early(line: Line, say: Reporter) -> None:
    """Raise NoSnapshot for all that can be seen before anything is started."""
    found = line.obstacles()
    if lack := inspection.lack_of_room(line.planned.setup, 0, 0):
        found.append(Obstacle(lack, "free some space"))
    if found:
        raise NoSnapshot(*found)
    Starts(line, say)  # It reads the probe and the requests.
    hooks_of(line.planned.setup.settings.after_restore)


def take(line: Line, say: Reporter) -> Snapshot:
    """Take, prove and keep the snapshot of a line whose caches are prepared and held."""
    setup = line.planned.setup
    record = _record_of(line, helper_image.for_a_new_snapshot(setup, say))
    os.makedirs(snapshots.folder_of(setup.store), 0o700, exist_ok=True)
    gate.make_folder(gates_folder(line.planned))
    with scratch(setup.store, setup.engine) as space:
        snapshot = Snapshot(os.path.join(space.path, "snapshot"), record)
        os.mkdir(snapshot.path, 0o700)
        try:
            snapshot = _dump_and_prove(line, snapshot, say)
        except Failure as failure:
            raise NoSnapshot(*failure.obstacles) from failure
        return _keep(line, snapshot)


def _record_of(line: Line, image: str) -> Record:
    planned, facts, settings = line.planned, line.planned.facts, line.planned.setup.settings
    driver = facts.machine.driver if planned.has_gpu else ""
    return Record(
        cache=planned.plan.name,
        image=line.request.image,
        image_build=facts.image.build,
        command=secrets.masked(shlex.join(facts.argv))[:_LONGEST_COMMAND],
        key=line.key,
        made_by=MadeBy(release=__version__, kernel=os.uname().release, driver=driver),
        parts=sorted(part.folder_name for part in planned.plan.mounts.values()),
        binds={m.target: m.source if m.source[:1] == "/" else "" for m, _ in line.request.mounts()},
        helper_image=image,
        tools=tools.digest_for(image),
        has_shell=health.has_shell(planned.setup, facts.image),
        before_snapshot=hooks_of(settings.before_snapshot),
        after_restore=hooks_of(settings.after_restore),
    )


def _dump_and_prove(line: Line, snapshot: Snapshot, say: Reporter) -> Snapshot:
    """Do the three starts. Return the snapshot with its times and versions."""
    setup, record, starts = line.planned.setup, snapshot.record, Starts(line, say)
    installed, versions = tools.install_new(setup, record, snapshot.path)
    mounts = [Mount(protocol.SNAPSHOT, snapshot.path), tools.helpers_mount(setup, record)]
    with helper.started(setup, record.helper_image, mounts, line.helper_needs()) as dumper:
        say("start 1 of 3: filling the caches, and looking for obstacles")
        trial = starts.trial(installed, dumper)
        bytecode.fill(line.planned, say)
        say("start 2 of 3: timing a start from the caches, and dumping it")
        with starts.dumped(installed, dumper) as dumped:
            say("start 3 of 3: restoring it, as the proof")
            restored = starts.prove(installed, snapshot, trial)
    _compare_answers([trial.first, trial.again, dumped], restored, say)
    if change := fit.change_in_binds(snapshot):
        cure = "have the program write elsewhere, or mount that read-only"
        raise NoSnapshot(Obstacle(f"{change} after the proof had run and stopped it", cure))
    if restored.seconds * setup.settings.snapshot_speedup >= dumped.seconds:
        times = f"{restored.seconds:.1f} s, and a start from the caches {dumped.seconds:.1f} s"
        raise NoSnapshot(Obstacle(f"a restore takes {times}", "nothing: start it from the caches"))
    made_by = record.made_by._replace(criu=versions["criu"], packages=versions["packages"])
    record = record._replace(made_by=made_by, cached_s=dumped.seconds, restored_s=restored.seconds)
    return snapshot._replace(record=record)


def _compare_answers(ordinary: list[Served], restored: Served, say: Reporter) -> None:
    for index, answer in enumerate(restored.answers):
        samples = [served.answers[index] for served in ordinary]
        if difference := outcomes.first_difference(samples, answer):
            problem = f"restored, it answers request {index + 1} otherwise: {difference}"
            cure = "if it must be woken first, give that request as --after-restore"
            raise NoSnapshot(Obstacle(problem, cure))
        if any(samples) and not outcomes.stable_values(samples):
            say.warn(f"the answers to request {index + 1} always differ, so they were not compared")


def _keep(line: Line, snapshot: Snapshot) -> Snapshot:
    """Move the snapshot into the store, in place of the line's older one and of the least used."""
    setup, snapshot = line.planned.setup, snapshot.sealed()
    room_bytes = setup.settings.snapshot_max_size - snapshot.size_bytes
    if room_bytes < 0:
        raise NoSnapshot(
            Obstacle(inspection.lack_of_room(setup, snapshot.size_bytes, 0), ROOM_CURE)
        )
    helper_image.keep_copy(setup, snapshot.record.helper_image)
    kept = snapshot._replace(path=snapshots.new_path(setup.store))
    with locks.holding(os.path.join(snapshots.folder_of(setup.store), "lock")):
        for older in snapshots.all_in(setup.store, snapshot.record.cache):
            if not fit.key_differences(line, older):
                with contextlib.suppress(FileNotFoundError), locks.holding(older.lock_path):
                    tree.remove(older.path)
        others = snapshots.all_in(setup.store)
        for eviction in prune_snapshots.choose(others, "", None, room_bytes):
            eviction.snapshot.remove()
        os.rename(snapshot.path, kept.path)
    return kept
