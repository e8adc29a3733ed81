"""A snapshot's folder in a store, and how its restores went. The host and the agent both use it."""

import contextlib
import glob
import os
from typing import Any, NamedTuple

from warmcontainer.helper import format
from warmcontainer.helper.format import Record, Unreadable

MAX_FAILURES = 3
_LOCK, _CHECKED = "lock", "checked.json"
_RESTORES, _AFRESH, _LAST_AFRESH, _FAILURES = "restores", "afresh", "afresh.json", "failures.json"
_COUNT_BYTES = 7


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
        found = self._read(_LAST_AFRESH)
        return Afresh(*found[:2]) if isinstance(found, list) else Afresh()

    @property
    def failures(self) -> dict[str, str]:
        """Why each command's restores have failed since the last good one, by that command."""
        found = self._read(_FAILURES)
        if isinstance(found, list):  # Of version 1.
            return {str(number): str(reason) for number, reason in enumerate(found)}
        return found if isinstance(found, dict) else {}

    @property
    def is_set_aside(self) -> bool:
        return len(self.failures) >= MAX_FAILURES

    def why_unusable(self) -> str:
        """Say why it is not even tried, or return nothing."""
        if self.unreadable:
            return str(self.unreadable)
        if name := self.damaged_file():
            return f"damaged (the file {name})"
        if self.is_set_aside:
            return f"set aside, having failed again ({[*self.failures.values()][-1]})"
        return ""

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
        statuses, checked = _statuses(self.path), self._read(_CHECKED)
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
            self._count_one(_RESTORES)
            os.utime(self._file(format.RECORD))
        self._forget(_FAILURES, _LAST_AFRESH)

    def note_afresh(self, afresh: Afresh) -> None:
        with contextlib.suppress(OSError):
            self._count_one(_AFRESH)
            if afresh.is_stale or not self.last_afresh.is_stale:
                format.write(self.path, _LAST_AFRESH, list(afresh))

    def note_failure(self, attempt: str, reason: str) -> None:
        """Record a failed restore. Before the next, every file's checksum is checked."""
        with contextlib.suppress(OSError):
            format.write(self.path, _FAILURES, {**self.failures, attempt: reason})
        self._forget(_CHECKED)

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _read(self, name: str) -> Any:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            return format.read_json(self.path, name)
        return None

    def _count(self, name: str) -> int:
        with contextlib.suppress(OSError), open(self._file(name), "rb") as file:
            return int.from_bytes(file.read(_COUNT_BYTES), "little")
        return 0

    def _count_one(self, name: str) -> None:
        with open(format.open_private(self._file(name), os.O_RDWR | os.O_CREAT), "r+b", 0) as file:
            os.lockf(file.fileno(), os.F_LOCK, 0)
            count = int.from_bytes(file.read(_COUNT_BYTES), "little") + 1
            os.pwrite(file.fileno(), count.to_bytes(_COUNT_BYTES + 1, "little"), 0)

    def _note_checked(self, statuses: dict[str, os.stat_result]) -> None:
        with contextlib.suppress(OSError):
            format.write(self.path, _CHECKED, {n: format.identity(s) for n, s in statuses.items()})

    def _forget(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(self._file(name))


def read(path: str) -> Snapshot | None:
    """Return the snapshot in a folder, or None if that has no record."""
    try:
        return Snapshot(path, format.read_record(path))
    except Unreadable as problem:
        return Snapshot(path, Record(cache="", image="unknown"), problem)
    except OSError:
        return None


def all_in(top: str) -> list[Snapshot]:
    """Return the snapshots in a folder of them, with the most recently used first."""
    return sorted(filter(None, map(read, folders_in(top))), key=lambda each: -each.last_used)


def folders_in(top: str) -> list[str]:
    return glob.glob(f"{glob.escape(top)}/{'[0-9a-f]' * 16}")


def _statuses(folder: str) -> dict[str, os.stat_result]:
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # Another command's temporary file.
                found[entry.name] = entry.stat()
    return found
