"""Take a snapshot, prove it, and keep it."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warmcontainer import __version__
from warmcontainer.engine.scratch import scratch
from warmcontainer.helper import format, outcomes, protocol
from warmcontainer.helper.format import MadeBy, Record
from warmcontainer.helper.protocol import Failure, Obstacle
from warmcontainer.helper.stored import Snapshot
from warmcontainer.housekeeping import prune_snapshots
from warmcontainer.housekeeping.agent import containers
from warmcontainer.planner import secrets
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.snapshot import (
    access,
    agent,
    fit,
    health,
    helper,
    helper_image,
    host_ipc,
    inspection,
    progress,
    sleep,
    stops,
    tools,
)
from warmcontainer.snapshot.line import Line
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.snapshot.starts import ROOM_CURE, Halted, Starts
from warmcontainer.store import shared_snapshots, snapshots
from warmcontainer.system import locks, tree
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload import bytecode

_LONGEST_COMMAND = 2000
_ORDINARY_ROUNDS = 3


class Caches(NamedTuple):
    """A line's caches, which are prepared and held."""

    are_warm: bool
    have_grown: Callable[[], object]
    """Tells whether anything has been compiled into them since."""


def take(line: Line, caches: Caches, say: Reporter) -> Snapshot:
    """Take, prove and keep the snapshot of a line."""
    setup = line.planned.setup
    if setup.settings.snapshot_dir:
        shared_snapshots.refuse_unless_writable(setup.settings.snapshot_dir)
    record = _record_of(line, helper_image.for_a_new_snapshot(setup, say))
    os.makedirs(snapshots.folder_of(setup.store), 0o700, exist_ok=True)
    with scratch(setup.store, setup.engine) as space:
        name = os.urandom(8).hex()
        notes = os.path.join(snapshots.notes_folder(setup.store), name)
        snapshot = Snapshot(os.path.join(space.path, name), record, notes)
        os.mkdir(snapshot.path, 0o700)
        try:
            snapshot = _dump_and_prove(line, snapshot, caches, say)
        except Failure as failure:
            raise NoSnapshot(*failure.obstacles) from failure
        with progress.step(say, "taking the snapshot's checksums"):
            snapshot = _keep(line, snapshot)
    if containers(setup):  # Those of an earlier snapshot of this line will resume the new one.
        agent.ensure(line, snapshot, say)
    return snapshot


def _record_of(line: Line, image: str) -> Record:
    planned, facts, settings = line.planned, line.planned.facts, line.planned.setup.settings
    driver = facts.machine.driver if planned.has_gpu else ""
    hooks = sleep.of(planned)
    return Record(
        cache=planned.plan.name,
        image=line.request.image,
        image_build=facts.image.build,
        command=secrets.masked(shlex.join(facts.argv))[:_LONGEST_COMMAND],
        key=line.key,
        made_by=MadeBy(release=__version__, kernel=os.uname().release, driver=driver),
        parts=sorted(part.folder_name for part in planned.plan.mounts.values()),
        cache_folders=line.cache_folders,
        taken_at=time.time(),
        helper_image=image,
        tools=tools.digest_for(image),
        has_shell=health.has_shell(planned.setup, facts.image),
        before_snapshot=hooks.before_snapshot,
        after_restore=hooks.after_restore,
        known_hooks=len(hooks.after_restore) - len(settings.after_restore),
    )


def _dump_and_prove(line: Line, snapshot: Snapshot, caches: Caches, say: Reporter) -> Snapshot:
    """Do the starts. Return the snapshot with its times and versions."""
    setup, record = line.planned.setup, snapshot.record
    installed, versions = tools.install_new(setup, record, snapshot.path)
    mounts = [Mount(protocol.SNAPSHOT, snapshot.path), tools.helpers_mount(setup, record)]
    with contextlib.ExitStack() as stack:
        needs = helper.Access(access.for_helper(line), line.planned.has_gpu)
        dumper = stack.enter_context(helper.started(setup, record.helper_image, mounts, needs))
        starts = Starts(line, installed, dumper, say)
        trial = None if caches.are_warm else starts.trial()
        with _halted_from_the_caches(line, starts, caches, trial is not None, say) as halted:
            _tell_differences(line, halted, say)
            starts.dump(halted, snapshot.path)
            restored = starts.prove(halted, trial)
        ordinary = [*(trial.rounds if trial else ()), *halted.served.rounds]
        for warning in outcomes.compare(ordinary, restored.rounds[0]):
            say.warn(warning)
        cached_s = halted.served.seconds
        wanted_s = restored.seconds * setup.settings.snapshot_speedup
        # An ordinary start is needed only where the watched one leaves a doubt.
        has_odd_end = restored.stopped and not restored.stopped.is_usual
        if wanted_s > cached_s or (has_odd_end and not trial):
            trial = starts.trial()
            cached_s = trial.seconds
    if restored.stopped and trial and trial.stopped:
        stops.compare(restored.stopped, trial.stopped, say)
    if change := fit.change_in_binds(snapshot, line.sources):
        cure = "have the program keep what it both reads and changes outside its mounts"
        raise NoSnapshot(Obstacle(f"{change} after a later start and stop of the program", cure))
    if wanted_s > cached_s:
        times = f"{restored.seconds:.1f} s, and a start from the caches {cached_s:.1f} s"
        raise NoSnapshot(Obstacle(f"a restore takes {times}", "nothing: start it from the caches"))
    made_by = record.made_by._replace(criu=versions["criu"], packages=versions["packages"])
    record = record._replace(made_by=made_by, shared_objects=halted.watched.shared_objects)
    inputs = format.read(snapshot.path, format.CONTENTS, format.Contents).mounts
    record = record._replace(input_bytes=inputs.input_bytes)
    return snapshot._replace(record=record._replace(cached_s=cached_s, restored_s=restored.seconds))


@contextlib.contextmanager
def _halted_from_the_caches(
    line: Line, starts: Starts, caches: Caches, has_had_trial: bool, say: Reporter
) -> Iterator[Halted]:
    """Yield a halted start like those that the snapshot will stand for: not the very first."""
    rounds = 1 if has_had_trial else _ORDINARY_ROUNDS
    if not has_had_trial:
        with starts.halted(rounds) as halted:
            if not (halted.watched.has_changed_mounts or caches.have_grown()):
                yield halted
                return
        say("it has compiled, or made files in its mounts, which later starts will not do")
    bytecode.fill(line.planned, say)
    with starts.halted(rounds) as halted:
        yield halted


def _tell_differences(line: Line, halted: Halted, say: Reporter) -> None:
    """Say how the snapshot's containers differ from the line."""
    if host_ipc.is_asked_for(line.request):
        say(host_ipc.note())
    if note := sleep.of(line.planned).note:
        say(note)
    if halted.watched.has_asked_for_io_uring:
        say("it was denied io_uring as it started, as Docker 25 and later do by default")


def _keep(line: Line, snapshot: Snapshot) -> Snapshot:
    """Seal the snapshot, and move it to where snapshots lie."""
    setup = line.planned.setup
    helper_image.keep_copy(setup, snapshot)
    snapshot = snapshot.sealed()
    snapshot.note_sources(line.sources)
    if lack := inspection.over_the_limit(setup, snapshot.size_bytes):
        raise NoSnapshot(Obstacle(lack, ROOM_CURE))
    top = setup.settings.snapshot_dir or snapshots.folder_of(setup.store)
    kept = snapshot._replace(path=os.path.join(top, snapshot.id))
    if setup.settings.snapshot_dir:
        shared_snapshots.add(snapshot.path, kept.path)
        snapshots.shared_folder(setup.store, top)
        kept.damaged_file()  # A copy has other inodes, and the first restore should not wait.
        return kept
    with locks.holding(os.path.join(top, "lock")):
        _make_room(line, setup.settings.snapshot_max_size - snapshot.size_bytes)
        os.rename(snapshot.path, kept.path)
    return kept


def _make_room(line: Line, room_bytes: int) -> None:
    """Remove the line's older snapshot from the store, and the least used until the rest fit."""
    store = line.planned.setup.store
    for older in snapshots.all_in(store, line.planned.plan.name):
        is_of_these_mounts = older.record.format == 1 or older.sources == line.sources
        if is_of_these_mounts and not fit.key_differences(line, older):
            with contextlib.suppress(FileNotFoundError), locks.holding(older.lock_path):
                tree.remove(older.path)
    for eviction in prune_snapshots.choose(snapshots.all_in(store), "", None, room_bytes):
        snapshots.remove(eviction.snapshot)
