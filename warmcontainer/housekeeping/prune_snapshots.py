"""Remove snapshots: a cache's, the useless ones, or enough to fit their size limit."""

import contextlib
import os
from typing import NamedTuple

from warmcontainer.engine import volumes
from warmcontainer.errors import EngineError
from warmcontainer.helper import stored
from warmcontainer.helper.stored import Snapshot
from warmcontainer.housekeeping import agent
from warmcontainer.housekeeping.usage import CacheUsage
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import snapshots
from warmcontainer.system import tree


class SnapshotEviction(NamedTuple):
    """A snapshot that is to go, and why."""

    snapshot: Snapshot
    reason: str


def choose(
    found: list[Snapshot], driver: str, used_before: float | None, max_bytes: int
) -> list[SnapshotEviction]:
    """Choose which snapshots go. `found` has the most recently used first."""
    chosen = []
    for snapshot in found:
        made_for = snapshot.record.made_by.driver
        if snapshot.unreadable and snapshot.unreadable.is_newer:
            max_bytes -= snapshot.size_bytes
            continue
        if snapshot.unreadable:
            reason = str(snapshot.unreadable)
        elif driver and made_for and made_for != driver:
            reason = f"for the replaced driver {made_for}"
        elif snapshot.is_set_aside:
            reason = "set aside"
        elif used_before is not None and snapshot.last_used < used_before:
            reason = "not used lately"
        elif snapshot.size_bytes > max_bytes:
            reason = "over the size limit"
        else:
            max_bytes -= snapshot.size_bytes
            continue
        chosen.append(SnapshotEviction(snapshot, reason))
    return chosen


def with_snapshots(caches: list[CacheUsage], kept: list[Snapshot]) -> list[CacheUsage]:
    """Return the caches with the parts that these snapshots have mapped marked as in use."""
    needed = {(snapshot.record.cache, part) for snapshot in kept for part in snapshot.record.parts}

    def marked(cache: CacheUsage) -> CacheUsage:
        parts = (
            part._replace(in_use=True) if (cache.name, part.folder_name) in needed else part
            for part in cache.parts
        )
        return cache._replace(parts=tuple(parts))

    return list(map(marked, caches))


def clear_leftovers(setup: Setup) -> None:
    """Remove half-removed snapshots, and what no snapshot needs: notes, volumes and the agent."""
    store = setup.store
    for path in snapshots.half_removed_in(store):
        tree.remove(path)
    if not os.path.isdir(snapshots.folder_of(store)) or os.listdir(store.scratch_path):
        return  # A snapshot that is being taken has no record yet.
    kept = snapshots.with_shared(store, snapshots.shared_folder(store, setup.settings.snapshot_dir))
    for path in set(stored.folders_in(snapshots.notes_folder(store))) - {s.notes for s in kept}:
        tree.remove(path)
    with contextlib.suppress(EngineError):
        agent.clear_tickets(setup)
        if not kept:
            agent.stop(setup)
    if any(snapshot.unreadable for snapshot in kept):
        return
    # A generated compose file cannot start without its volume, even if the snapshot is gone.
    in_files = [ticket.tools for ticket in agent.tickets_of_files(store).values()]
    digests = [*in_files, *(snapshot.record.tools for snapshot in kept)]
    needed = {snapshots.volume_prefix(store, tools) for tools in digests}
    with contextlib.suppress(EngineError):
        for name in volumes.of_snapshots(setup.engine, store):
            if not name.startswith(tuple(needed)):
                volumes.remove(setup.engine, name)
