"""Remove snapshots: a cache's, the useless ones, or enough to fit their size limit."""

import contextlib
import json
import os
from typing import NamedTuple

from warmcontainer.engine import volumes
from warmcontainer.errors import EngineError
from warmcontainer.housekeeping.usage import CacheUsage
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import snapshots
from warmcontainer.store.snapshots import Snapshot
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
        made_for = snapshot.record.driver
        if driver and made_for and made_for != driver:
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
    """Remove half-removed snapshots, and the `init` volumes that nothing needs."""
    for path in snapshots.damaged_in(setup.store):
        tree.remove(path)
    if not os.path.isdir(snapshots.folder_of(setup.store)) or os.listdir(setup.store.scratch_path):
        return  # A snapshot that is being taken has no record yet.
    needed = {snapshot.record.init_volume for snapshot in snapshots.all_in(setup.store)}
    query = {"filters": json.dumps({"label": [f"{volumes.INIT_LABEL}={setup.store.root}"]})}
    with contextlib.suppress(EngineError):
        for volume in (setup.engine.call("GET", "/volumes", query) or {}).get("Volumes") or ():
            if volume["Name"] not in needed:
                volumes.remove(setup.engine, volume["Name"])
