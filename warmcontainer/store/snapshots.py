"""The store's snapshots, and its agent's folder.

Each snapshot is a private folder outside `caches/`, so nothing exports it. `helper/format.py` has
its files.
"""

import contextlib
import os
from collections.abc import Iterator

from warmcontainer.helper import format, stored
from warmcontainer.helper.stored import Snapshot
from warmcontainer.planner.keys import digest
from warmcontainer.store.root import Store
from warmcontainer.system import locks, tree

_SHARED = "snapshot-dir"


def folder_of(store: Store) -> str:
    return os.path.join(store.root, "snapshots")


def agent_folder(store: Store) -> str:
    return os.path.join(store.root, "agent")


def tickets_folder(store: Store) -> str:
    return os.path.join(agent_folder(store), "tickets")


def bell_folder(store: Store) -> str:
    """Return the folder that containers get. To open the file `bell` in it wakes the agent."""
    return os.path.join(agent_folder(store), "bell")


def notes_folder(store: Store) -> str:
    """Return the folder that has this host's notes on each snapshot, under its ID."""
    return os.path.join(agent_folder(store), "notes")


def shared_folder(store: Store, setting: str) -> str:
    """Return the `snapshot_dir` that the agent needs: this one, or else the last that was used."""
    folder = setting or store.recall(_SHARED)
    if not (isinstance(folder, str) and os.path.isdir(folder)):
        return ""
    if folder != store.recall(_SHARED):
        store.remember(_SHARED, folder)
    return folder


def volume_prefix(store: Store, tools: str) -> str:
    """Return how the volumes that hold a snapshot's tools are named. Each release may add one."""
    return f"warmcontainer-init-{digest([store.root, tools])}-"


def all_in(store: Store, cache_name: str | None = None) -> list[Snapshot]:
    """Return the store's snapshots, or one cache's, with the most recently used first."""
    return [each for each in with_shared(store, "") if cache_name in (None, each.record.cache)]


def with_shared(store: Store, snapshot_dir: str) -> list[Snapshot]:
    """Return the store's snapshots and that folder's, in the same order."""
    return stored.all_in(filter(None, [folder_of(store), snapshot_dir]), notes_folder(store))


def half_removed_in(store: Store) -> Iterator[str]:
    """Yield the folders whose record is gone."""
    folders = stored.folders_in(folder_of(store))
    return (path for path in folders if not os.path.lexists(f"{path}/{format.RECORD}"))


def remove(snapshot: Snapshot) -> bool:
    """Remove one. Return False if it is being restored."""
    with (
        contextlib.suppress(FileNotFoundError),
        locks.holding(snapshot.lock_path, wait=False) as free,
    ):
        if not free:
            return False
        # Without its record it is no snapshot, however far the rest gets.
        os.unlink(os.path.join(snapshot.path, format.RECORD))
        tree.remove(snapshot.path)
    return True
