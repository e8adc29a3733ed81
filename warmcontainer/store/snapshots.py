"""The store's snapshots, and how their restores went.

Each is a private folder outside `caches/`, so nothing exports it. `helper/format.py` has its files.
"""

import contextlib
import glob
import os
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.helper import format
from warmcontainer.helper.format import Record, Unreadable
from warmcontainer.planner.keys import digest
from warmcontainer.store import paths
from warmcontainer.store.root import Store
from warmcontainer.system import locks, tree
from warmcontainer.system.small_files import read_json, write_json

MAX_FAILURES = 3
_LOCK, _CHECKED = "lock", "checked.json"
_RESTORES, _AFRESH, _LAST_AFRESH, _FAILURES = "restores", "afresh", "afresh.json", "failures.json"


class Afresh(NamedTuple):
    """Why a container has started from the caches in place of a snapshot."""

    reason: str = ""
    is_stale: bool = False
    """Whether that was a change which any other container of the same line will meet."""


class Snapshot(NamedTuple):
    """One snapshot's folder, and its record."""

    path: str
    record: Record
    unreadable: Unreadable | None = None
    """Why the record is only a stand-in."""

    @property
    def id(self) -> str:
        return os.path.basename(self.path)

    @property
    def size_bytes(self) -> int:
        if self.unreadable:
            return sum(status.st_size for status in _statuses(self.path).values())
        return sum(file.size_bytes for file in self.record.files.values())

    @property
    def lock_path(self) -> str:
        """Shared by restores, and exclusive for removal."""
        return self._file(_LOCK)

    @property
    def last_used(self) -> float:
        with contextlib.suppress(OSError):
            return os.stat(self._file(format.RECORD)).st_mtime
        return 0

    @property
    def restores(self) -> int:
        return self._count(_RESTORES)

    @property
    def afresh_starts(self) -> int:
        return self._count(_AFRESH)

    @property
    def saved_s(self) -> float:
        """What its restores have saved, by the times that `snapshot` measured."""
        return self.restores * (self.record.cached_s - self.record.restored_s)

    @property
    def last_afresh(self) -> Afresh:
        """Empty if it has been resumed since."""
        found = read_json(self._file(_LAST_AFRESH))
        return Afresh(*found[:2]) if isinstance(found, list) else Afresh()

    @property
    def failures(self) -> dict[str, str]:
        """Why each command's restores have failed since the last good one, by that command."""
        found = read_json(self._file(_FAILURES))
        if isinstance(found, list):  # Of version 1.
            return {str(number): str(reason) for number, reason in enumerate(found)}
        return found if isinstance(found, dict) else {}

    @property
    def is_set_aside(self) -> bool:
        return len(self.failures) >= MAX_FAILURES

    def sealed(self) -> "Snapshot":
        """Write the record of a new snapshot, with the checksum of each file in its folder."""
        statuses = _statuses(self.path)
        files = format.checksums({name: self._file(name) for name in statuses})
        record = self.record._replace(files=files)
        format.write(self.path, format.RECORD, record)
        self._note_checked(statuses)
        return self._replace(record=record)

    def damaged_file(self) -> str:
        """Name a file that is not as it was written, if there is one.

        A file is read only if its change time or inode is not that of its last check.
        """
        statuses, checked = _statuses(self.path), read_json(self._file(_CHECKED))
        doubtful = {}
        for name, file in self.record.files.items():
            if name not in statuses or statuses[name].st_size != file.size_bytes:
                return name
            is_checked = isinstance(checked, dict) and checked.get(name) == format.identity(
                statuses[name]
            )
            if file.sha256 and not is_checked:
                doubtful[name] = self._file(name)
        if doubtful:
            for name, found in format.checksums(doubtful).items():
                if found != self.record.files[name]:
                    return name
            self._note_checked(statuses)
        return ""

    def note_restore(self) -> None:
        """Record a good restore. A full disk must not matter to this, or to the next two."""
        with contextlib.suppress(OSError):
            paths.count_one(self._file(_RESTORES))
            os.utime(self._file(format.RECORD))
        self._forget(_FAILURES, _LAST_AFRESH)

    def note_afresh(self, afresh: Afresh) -> None:
        with contextlib.suppress(OSError):
            paths.count_one(self._file(_AFRESH))
            if afresh.is_stale or not self.last_afresh.is_stale:
                write_json(self._file(_LAST_AFRESH), afresh)

    def note_failure(self, attempt: str, reason: str) -> None:
        """Record a failed restore. Before the next, every file's checksum is checked."""
        with contextlib.suppress(OSError):
            write_json(self._file(_FAILURES), {**self.failures, attempt: reason})
        self._forget(_CHECKED)

    def remove(self) -> bool:
        """Remove it. Return False if it is being restored."""
        with (
            contextlib.suppress(FileNotFoundError),
            locks.holding(self.lock_path, wait=False) as free,
        ):
            if not free:
                return False
            # Without its record it is no snapshot, however far the rest gets.
            os.unlink(self._file(format.RECORD))
            tree.remove(self.path)
        return True

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _count(self, name: str) -> int:
        with contextlib.suppress(OSError):
            return paths.read_count(self._file(name))
        return 0

    def _note_checked(self, statuses: dict[str, os.stat_result]) -> None:
        with contextlib.suppress(OSError):
            write_json(self._file(_CHECKED), {n: format.identity(s) for n, s in statuses.items()})

    def _forget(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(self._file(name))


def folder_of(store: Store) -> str:
    return os.path.join(store.root, "snapshots")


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


def read(path: str) -> Snapshot | None:
    """Return the snapshot in a folder, or None if that has no record."""
    try:
        return Snapshot(path, format.read_record(path))
    except Unreadable as problem:
        return Snapshot(path, Record(cache="", image="unknown"), problem)
    except OSError:
        return None


def all_in(store: Store, cache_name: str | None = None) -> list[Snapshot]:
    """Return the store's snapshots, or one cache's, with the most recently used first."""
    found = [s for s in map(read, _folders(store)) if s and cache_name in (None, s.record.cache)]
    return sorted(found, key=lambda snapshot: -snapshot.last_used)


def half_removed_in(store: Store) -> Iterator[str]:
    """Yield the folders whose record is gone."""
    return (path for path in _folders(store) if not os.path.lexists(f"{path}/{format.RECORD}"))


def _folders(store: Store) -> list[str]:
    return glob.glob(f"{glob.escape(folder_of(store))}/{'[0-9a-f]' * 16}")


def _statuses(folder: str) -> dict[str, os.stat_result]:
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # Another command's temporary file.
                found[entry.name] = entry.stat()
    return found
