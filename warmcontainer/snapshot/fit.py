"""Find the snapshot that fits a line, and tell why a snapshot no longer fits at all."""

import contextlib
import os
from collections.abc import Mapping

from warmcontainer.errors import EngineError
from warmcontainer.gpu import detect
from warmcontainer.helper import checksums, format, hosts, stored, survey
from warmcontainer.helper.format import Hook
from warmcontainer.helper.protocol import Failure
from warmcontainer.helper.stored import Snapshot
from warmcontainer.planner import former_snapshot_keys, snapshot_key
from warmcontainer.planner.container import is_within
from warmcontainer.planner.facts import Machine
from warmcontainer.planner.snapshot_key import IMAGE
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import helper_image, host_ipc
from warmcontainer.snapshot.line import Line, this_host
from warmcontainer.snapshot.sleep import hooks_of
from warmcontainer.store import snapshots


def best(line: Line) -> tuple[Snapshot | None, str]:
    """Return the snapshot to resume, or else the nearest and why that will not do."""
    setup, key, name = line.planned.setup, line.key, line.planned.plan.name
    found = [
        each
        for each in snapshots.with_shared(setup.store, setup.settings.snapshot_dir)
        if each.record.cache == name or each.record.key.get(IMAGE) == key[IMAGE]
    ]
    pairs = [
        (each, differences(line, each)) for each in stored.likeliest_first(found, line.sources)
    ]
    misses = []
    for snapshot, differing in sorted(pairs, key=lambda pair: len(pair[1])):
        if not (miss := _why_not(line, snapshot, differing)):
            return snapshot, ""
        misses.append((snapshot, miss))
    return misses[0] if misses else (None, "there is no snapshot yet")


def _why_not(line: Line, snapshot: Snapshot, differing: list[str]) -> str:
    if differing:
        return f"the nearest snapshot differs in {', '.join(differing[:3])}"
    if problem := why_unusable(line.planned.setup, snapshot):
        return f"its snapshot is {problem}"
    if shared := host_ipc.first_shared(snapshot.record.shared_objects):
        return shared
    # The agent looks in any case, so we look too only when it has found a change before.
    if snapshot.last_afresh.is_stale and (change := change_in_binds(snapshot, line.sources)):
        return f"its snapshot is stale: {change}"
    return ""


def differences(line: Line, snapshot: Snapshot) -> list[str]:
    """Name what keeps a snapshot from fitting. A line without hooks takes the snapshot's."""
    record, settings = snapshot.record, line.planned.setup.settings
    found = key_differences(line, snapshot)
    if _are_other(settings.after_restore, record.after_restore, record.known_hooks):
        found.append("its --after-restore hooks")
    if record.format > 1 and _are_other(settings.before_snapshot, record.before_snapshot):
        found.append("its --before-snapshot hooks")
    return found


def key_differences(line: Line, snapshot: Snapshot) -> list[str]:
    then = snapshot.record.key
    if snapshot.record.format > 1:
        return snapshot_key.differences(line.key, then)

    def former_key(flags: snapshot_key.Flags) -> snapshot_key.Key:
        return former_snapshot_keys.former_key(flags, line.facts, line.planned.plan, this_host())

    if line.typed_flags is not None and then == former_key(line.typed_flags):
        return []
    flags = snapshot_key.flags_of(line.request)
    reordered = former_snapshot_keys.in_todays_order(then, flags)
    return hosts.other_fields_that_differ(former_key(flags), reordered)


def _are_other(given: list[str], kept: list[Hook], known_count: int = 0) -> bool:
    """The first `known_count` of the stored hooks are a known server's own."""
    return bool(given) and hooks_of(given) != kept[known_count:]


def why_unusable(setup: Setup, snapshot: Snapshot) -> str:
    """Say why a snapshot is not even tried, or return nothing."""
    if problem := snapshot.why_unusable():
        return problem
    with contextlib.suppress(EngineError):
        if helper_image.is_lost(setup, snapshot):
            return f"stale: its helper image {snapshot.record.helper_image} is gone"
    return ""


def problems(setup: Setup) -> list[tuple[Snapshot, str]]:
    """Return all snapshots, each with what keeps it from being resumed here, or nothing."""
    found = snapshots.with_shared(setup.store, setup.settings.snapshot_dir)
    machine = detect.machine(setup.store) if found else Machine()
    return [(snapshot, _problem_of(setup, snapshot, machine)) for snapshot in found]


def _problem_of(setup: Setup, snapshot: Snapshot, machine: Machine) -> str:
    """Say why the line of a snapshot would not resume it now, as far as we can tell from here."""
    if problem := why_unusable(setup, snapshot):
        return problem
    last = snapshot.last_afresh
    change = (
        _change_of_host(snapshot, machine)
        or _change_of_image(setup, snapshot)
        or change_in_binds(snapshot, snapshot.sources or {})
        or (f"at its last start, {last.reason}" if last.is_stale else "")
    )
    return f"stale: {change}" if change else ""


def change_in_binds(snapshot: Snapshot, mounted: Mapping[str, str]) -> str:
    """Name a changed file in the mounted folders that we can read. The helper sees them all."""
    with contextlib.suppress(OSError, ValueError, Failure):
        before = format.read(snapshot.path, format.CONTENTS, format.Contents).mounts
        sources = {k: os.path.realpath(v) if v[:1] == "/" else "" for k, v in mounted.items()}

        def place_of(path: str) -> str:
            top = max((top for top in sources if is_within(path, top)), key=len, default="")
            return sources[top] + path[len(top) :] if sources.get(top) else ""

        change, doubtful = survey.compare(before, place_of)
        known = checksums.Known(snapshot.notes)
        found = known.read({path: place_of(path) for path in doubtful})
        known.keep()
        return change or survey.change_in_content(before, found)
    return ""


def _change_of_host(snapshot: Snapshot, machine: Machine) -> str:
    then = snapshot.record.key
    if snapshot.record.format == 1:
        now = former_snapshot_keys.host_key(machine, this_host())
        differing = [phrase for phrase in now if now[phrase] != then.get(phrase)]
    else:
        differing = hosts.differences(then, snapshot_key.host_key(machine, this_host()))
    return f"this host differs in {differing[0]}" if differing else ""


def _change_of_image(setup: Setup, snapshot: Snapshot) -> str:
    record = snapshot.record
    with contextlib.suppress(EngineError):
        image = setup.engine.image(record.image) if record.format > 1 else None
        if image and not record.key.get(IMAGE, "").endswith(image.content):
            return f"{record.image} has other files now"
    return ""
