"""The store's snapshots, and its agent's folder.

Each snapshot is a private folder outside `caches/`, so nothing exports it. `helper/format.py` has
its files.
"""

import contextlib
import os
from collections.abc import Iterator

from warmcontainer.helper import format, stored
from warmcontainer.helper.format import Record
from warmcontainer.helper.stored import Snapshot
from warmcontainer.planner.keys import digest
from warmcontainer.store.root import Store
from warmcontainer.system import locks, tree


def folder_of(store: Store) -> str:
    return os.path.join(store.root, "snapshots")


def agent_folder(store: Store) -> str:
    return os.path.join(store.root, "agent")


def tickets_folder(store: Store) -> str:
    return os.path.join(agent_folder(store), "tickets")


def bell_folder(store: Store) -> str:
    """Return the folder that containers get. To open the file `bell` in it wakes the agent."""
    return os.path.join(agent_folder(store), "bell")


def helpers_folder(store: Store) -> str:
    """Return the folder that holds a copy of each helper image that a snapshot needs."""
    return os.path.join(folder_of(store), "helpers")


def helper_copy(store: Store, image_name: str) -> str:
    return os.path.join(helpers_folder(store), f"{digest(image_name)}.tar")


def volume_prefix(store: Store, record: Record) -> str:
    """Return how the volumes that hold a snapshot's tools are named. Each release may add one."""
    return f"warmcontainer-init-{digest([store.root, record.tools])}-"


def new_path(store: Store) -> str:
    return os.path.join(folder_of(store), os.urandom(8).hex())


def all_in(store: Store, cache_name: str | None = None) -> list[Snapshot]:
    """Return the store's snapshots, or one cache's, with the most recently used first."""
    return [s for s in stored.all_in(folder_of(store)) if cache_name in (None, s.record.cache)]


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
