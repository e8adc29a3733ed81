"""Find the snapshot that fits a line, and tell why a snapshot no longer fits at all."""

import contextlib
import os

from warmcontainer.errors import EngineError, WarmcontainerError
from warmcontainer.gpu import detect
from warmcontainer.helper import format, survey
from warmcontainer.helper.format import Hook
from warmcontainer.helper.protocol import Failure
from warmcontainer.helper.stored import Snapshot
from warmcontainer.planner import former_snapshot_keys, snapshot_key
from warmcontainer.planner.container import is_within
from warmcontainer.planner.facts import Machine
from warmcontainer.planner.snapshot_key import CACHES, IMAGE
from warmcontainer.prepare.plan_container import plan_container
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import helper_image
from warmcontainer.snapshot.line import Line, this_host
from warmcontainer.snapshot.sleep import hooks_of
from warmcontainer.store import snapshots


def with_snapshots_caches(line: Line) -> Line:
    """Return the line with the caches of a snapshot that fits it in all else, if there is one.

    The same files under another tag, or with other labels, are the same program. Its snapshot has
    files of the first name's caches mapped.
    """
    planned, key = line.planned, line.key
    alike = [
        snapshot.record
        for snapshot in snapshots.all_in(planned.setup.store)
        if set(snapshot_key.differences(key, snapshot.record.key)) <= {CACHES}
    ]
    if any(record.key[CACHES] == key[CACHES] for record in alike):
        return line
    for record in alike:
        container = planned.facts.container._replace(image=record.image)
        image = planned.facts.image._replace(build=record.image_build)
        with contextlib.suppress(WarmcontainerError):
            other = plan_container(planned.setup, container, image, planned.purpose, scans=False)
            if line._replace(planned=other).key == record.key:
                return line._replace(planned=other)
    return line


def nearest(line: Line) -> tuple[Snapshot | None, list[str]]:
    """Return the snapshot of the line's cache that differs least from it, and in what."""
    found = snapshots.all_in(line.planned.setup.store, line.planned.plan.name)
    pairs = [(snapshot, differences(line, snapshot)) for snapshot in found]
    return min(pairs, key=lambda pair: len(pair[1])) if pairs else (None, [])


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
    stored = snapshot.record.key
    if snapshot.record.format > 1:
        key = line.key
        return [
            snapshot_key.in_words(n, key, stored) for n in snapshot_key.differences(key, stored)
        ]

    def former_key(flags: snapshot_key.Flags) -> snapshot_key.Key:
        return former_snapshot_keys.former_key(flags, line.facts, line.planned.plan, this_host())

    if line.typed_flags is not None and stored == former_key(line.typed_flags):
        return []
    flags = snapshot_key.flags_of(line.request)
    reordered = former_snapshot_keys.in_todays_order(stored, flags)
    return snapshot_key.differences(former_key(flags), reordered)


def _are_other(given: list[str], stored: list[Hook], known_count: int = 0) -> bool:
    """The first `known_count` of the stored hooks are a known server's own."""
    return bool(given) and hooks_of(given) != stored[known_count:]


def why_unusable(setup: Setup, snapshot: Snapshot) -> str:
    """Say why a snapshot is not even tried, or return nothing."""
    if problem := snapshot.why_unusable():
        return problem
    with contextlib.suppress(EngineError):
        if helper_image.is_lost(setup, snapshot.record.helper_image):
            return f"stale: its helper image {snapshot.record.helper_image} is gone"
    return ""


def problems(setup: Setup) -> list[tuple[Snapshot, str]]:
    """Return the store's snapshots, each with what keeps it from being resumed, or nothing."""
    found = snapshots.all_in(setup.store)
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
        or change_in_binds(snapshot)
        or (f"at its last start, {last.reason}" if last.is_stale else "")
    )
    return f"stale: {change}" if change else ""


def change_in_binds(snapshot: Snapshot) -> str:
    """Name a changed file in the mounted folders that we can read. The helper sees them all."""
    with contextlib.suppress(OSError, ValueError, Failure):
        before = format.read(snapshot.path, format.CONTENTS, format.Contents).mounts
        binds = snapshot.record.binds
        sources = {target: source and os.path.realpath(source) for target, source in binds.items()}

        def place_of(path: str) -> str:
            top = max((top for top in sources if is_within(path, top)), key=len, default="")
            return sources[top] + path[len(top) :] if sources.get(top) else ""

        return survey.first_change(before, place_of)
    return ""


def _change_of_host(snapshot: Snapshot, machine: Machine) -> str:
    stored = snapshot.record.key
    keys = snapshot_key if snapshot.record.format > 1 else former_snapshot_keys
    now = keys.host_key(machine, this_host())
    for name in (name for name in now if now[name] != stored.get(name)):
        phrase = snapshot_key.in_words(name, now, stored) if snapshot.record.format > 1 else name
        return f"this host differs in {phrase}"
    return ""


def _change_of_image(setup: Setup, snapshot: Snapshot) -> str:
    record = snapshot.record
    with contextlib.suppress(EngineError):
        image = setup.engine.image(record.image) if record.format > 1 else None
        if image and not record.key.get(IMAGE, "").endswith(image.content):
            return f"{record.image} has other files now"
    return ""
