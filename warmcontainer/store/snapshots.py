"""The store's snapshots. Each is a private folder outside `caches/`, so nothing exports it."""

import contextlib
import glob
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from warmcontainer.planner.keys import digest
from warmcontainer.planner.snapshot_key import Key
from warmcontainer.store import paths
from warmcontainer.store.root import Store
from warmcontainer.system import locks, tree
from warmcontainer.system.small_files import read_json, write_json

FORMAT_VERSION = 1
MAX_FAILURES = 3
_RECORD, _FAILURES, _RESTORES, _LOCK = "snapshot.json", "failures.json", "restores", "lock"


class Record(NamedTuple):
    """What snapshot.json says."""

    cache: str
    image: str
    key: Key
    driver: str
    """Empty for a container without a GPU."""
    parts: list[str]
    """The folders of the cache whose files it may have mapped."""
    helper_image: str
    init_volume: str
    has_shell: bool
    """Whether the image has /bin/sh."""
    after_restore: list[list[str]]
    """Each request's text, and its body in Base64."""
    sizes: dict[str, int] = {}  # noqa: RUF012
    """The bytes of each of its files."""
    cached_s: float = 0
    restored_s: float = 0


class Snapshot(NamedTuple):
    """One snapshot's folder, and its record."""

    path: str
    record: Record

    @property
    def size_bytes(self) -> int:
        return sum(self.record.sizes.values())

    @property
    def lock_path(self) -> str:
        """Shared by restores, and exclusive for removal."""
        return os.path.join(self.path, _LOCK)

    @property
    def last_used(self) -> float:
        with contextlib.suppress(OSError):
            return os.stat(os.path.join(self.path, _RECORD)).st_mtime
        return 0

    @property
    def restores(self) -> int:
        with contextlib.suppress(OSError):
            return paths.read_count(os.path.join(self.path, _RESTORES))
        return 0

    @property
    def failures(self) -> list[str]:
        """Why each restore since the last good one has failed."""
        found = read_json(os.path.join(self.path, _FAILURES))
        return list(map(str, found)) if isinstance(found, list) else []

    @property
    def is_set_aside(self) -> bool:
        return len(self.failures) >= MAX_FAILURES

    def cut_file(self) -> str:
        """Name a file that is missing or has another size than it was written with, if one is."""
        sizes = file_sizes(self.path)
        return next((n for n, size in self.record.sizes.items() if sizes.get(n) != size), "")

    def write(self) -> None:
        record = {"format": FORMAT_VERSION, **self.record._asdict()}
        write_json(os.path.join(self.path, _RECORD), record)

    def note_restore(self, failure: str = "") -> None:
        """Record how a restore went. A full disk must not matter to it."""
        with contextlib.suppress(OSError):
            failures = [*self.failures, failure] if failure else []
            write_json(os.path.join(self.path, _FAILURES), failures)
            if not failure:
                paths.count_one(os.path.join(self.path, _RESTORES))
                os.utime(os.path.join(self.path, _RECORD))

    def remove(self) -> bool:
        """Remove it. Return False if it is being restored."""
        with (
            contextlib.suppress(FileNotFoundError),
            locks.holding(self.lock_path, wait=False) as free,
        ):
            if not free:
                return False
            # Without its record it is no snapshot, however far the rest gets.
            os.unlink(os.path.join(self.path, _RECORD))
            tree.remove(self.path)
        return True


def folder_of(store: Store) -> str:
    return os.path.join(store.root, "snapshots")


def path_for(store: Store, cache_name: str, key: Key) -> str:
    return os.path.join(folder_of(store), digest([cache_name, sorted(key.items())]))


def file_sizes(folder: str) -> dict[str, int]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        return {entry.name: entry.stat().st_size for entry in entries}
    return {}


def read(path: str) -> Snapshot | None:
    """Return the snapshot in a folder, or None if it has no whole record of our format."""
    data: Any = read_json(os.path.join(path, _RECORD))
    if isinstance(data, dict) and data.pop("format", None) == FORMAT_VERSION:
        with contextlib.suppress(TypeError):
            return Snapshot(path, Record(**data))
    return None


def all_in(store: Store, cache_name: str | None = None) -> list[Snapshot]:
    """Return the store's snapshots, or one cache's, with the most recently used first."""
    found = [s for s in map(read, _folders(store)) if s and cache_name in (None, s.record.cache)]
    return sorted(found, key=lambda snapshot: -snapshot.last_used)


def damaged_in(store: Store) -> Iterator[str]:
    """Yield the folders that hold no snapshot. One of a newer format is not among them."""
    for path in _folders(store):
        data = read_json(os.path.join(path, _RECORD))
        is_newer = isinstance(data, dict) and data.get("format", FORMAT_VERSION) != FORMAT_VERSION
        if not is_newer and read(path) is None:
            yield path


def _folders(store: Store) -> list[str]:
    return glob.glob(f"{glob.escape(folder_of(store))}/{'[0-9a-f]' * 16}")
