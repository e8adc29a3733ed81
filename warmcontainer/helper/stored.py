"""A snapshot's folder, which never changes, and this host's notes on it.

The host and the agent both use this.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from warmcontainer.helper import checksums, format, versions
from warmcontainer.helper.format import Checksum, Record
from warmcontainer.helper.versions import Unreadable

MAX_FAILURES = 3
PARTIAL = ".partial-"
_ABANDONED_S = 86400
_LOCK = "lock"
_RESTORES, _AFRESH, _LAST_AFRESH, _FAILURES = "restores", "afresh", "afresh.json", "failures.json"
_SOURCES = "sources.json"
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
    notes: str = ""
    """The folder in which this host notes how its restores went."""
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
        return os.path.join(self.path, _LOCK)

    @contextlib.contextmanager
    def being_read(self) -> Iterator[None]:
        """Keep it from being removed, on any host, during the block."""
        if self.record.format == 1:  # That version makes the lock at the first restore.
            os.close(format.open_private(self.lock_path, os.O_RDWR | os.O_CREAT))
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # Some network filesystems have no locks.
                fcntl.flock(stack.enter_context(open(self.lock_path)), fcntl.LOCK_SH)
            yield

    @property
    def last_used(self) -> float:
        for path in (f"{self.notes}/{_RESTORES}", f"{self.path}/{format.RECORD}"):
            with contextlib.suppress(OSError):
                return os.stat(path).st_mtime
        return 0

    @property
    def sources(self) -> dict[str, str] | None:
        """What was mounted at each path, if this host has taken it."""
        found = self._read(_SOURCES)
        return found if isinstance(found, dict) else None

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
        if problem := self.why_unsafe():
            return problem
        if name := self.damaged_file():
            return f"damaged or incomplete (the file {name})"
        if self.is_set_aside:
            return f"set aside, having failed again ({[*self.failures.values()][-1]})"
        return ""

    def why_unsafe(self) -> str:
        """Whoever can write a snapshot is root on the hosts that resume it."""
        statuses = {f"{self.path}/{name}": each for name, each in _statuses(self.path).items()}
        with contextlib.suppress(FileNotFoundError):
            statuses |= {path: os.stat(path) for path in (self.path, os.path.dirname(self.path))}
        owners = {0, _owner_of(self.notes)}
        unsafe = [path for path, each in statuses.items() if others_can_write(each, owners)]
        return f"refused, since others can write {min(unsafe)}" if unsafe else ""

    def sealed(self) -> "Snapshot":
        """Write the record of a new snapshot, with the checksum of each file in its folder."""
        os.close(format.open_private(self.lock_path, os.O_RDWR | os.O_CREAT))
        statuses = _statuses(self.path)
        found = self._checksums(statuses)
        files = {name: Checksum(statuses[name].st_size, found[name]) for name in statuses}
        record = self.record._replace(files=files)
        format.write(self.path, format.RECORD, record)
        return self._replace(record=record)

    def damaged_file(self) -> str:
        """Name a file that is not as it was written, if there is one."""
        statuses, files = _statuses(self.path), self.record.files
        for name, file in files.items():
            if name not in statuses or statuses[name].st_size != file.size_bytes:
                return name
        found = self._checksums(name for name in files if files[name].sha256)
        return next((name for name in found if found[name] != files[name].sha256), "")

    def _checksums(self, names: Iterable[str]) -> dict[str, str]:
        known = checksums.Known(self.notes)
        found = known.read({name: os.path.join(self.path, name) for name in names})
        known.keep()
        return found

    def note_sources(self, sources: Mapping[str, str]) -> None:
        self._write(_SOURCES, dict(sources))

    def note_restore(self) -> None:
        """Record a good restore. A full disk must not matter to this, or to the next two."""
        self._count_one(_RESTORES)
        for name in (_FAILURES, _LAST_AFRESH):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.notes, name))

    def note_afresh(self, afresh: Afresh) -> None:
        self._count_one(_AFRESH)
        if afresh.is_stale or not self.last_afresh.is_stale:
            self._write(_LAST_AFRESH, list(afresh))

    def note_failure(self, attempt: str, reason: str) -> None:
        """Record a failed restore. Before the next, every file's checksum is checked."""
        self._write(_FAILURES, {**self.failures, attempt: reason})
        checksums.forget(self.notes)

    def _read(self, name: str) -> Any:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            return format.read_json(self.notes, name)
        return None

    def _write(self, name: str, value: object) -> None:
        with contextlib.suppress(OSError):
            format.make_private_folder(self.notes)
            format.write(self.notes, name, value)

    def _count(self, name: str) -> int:
        with contextlib.suppress(OSError), open(os.path.join(self.notes, name), "rb") as file:
            return int.from_bytes(file.read(_COUNT_BYTES), "little")
        return 0

    def _count_one(self, name: str) -> None:
        with contextlib.suppress(OSError):
            format.make_private_folder(self.notes)
            fd = format.open_private(os.path.join(self.notes, name), os.O_RDWR | os.O_CREAT)
            with open(fd, "r+b", 0) as file:
                os.lockf(fd, os.F_LOCK, 0)
                count = int.from_bytes(file.read(_COUNT_BYTES), "little") + 1
                os.pwrite(fd, count.to_bytes(_COUNT_BYTES + 1, "little"), 0)


def read(path: str, all_notes: str) -> Snapshot | None:
    """Return the snapshot in a folder, or None if that has no record."""
    notes = os.path.join(all_notes, os.path.basename(path))
    try:
        record = versions.read_record(path)
    except Unreadable as problem:
        return Snapshot(path, Record(cache="", image="unknown"), notes, problem)
    except OSError:
        return None
    return Snapshot(path, record, path if record.format == 1 else notes)


def all_in(tops: Iterable[str], all_notes: str) -> list[Snapshot]:
    """Return the snapshots in these folders of them, with the most recently used first."""
    found: dict[str, Snapshot] = {}
    for path in (path for top in tops for path in folders_in(top)):
        if os.path.basename(path) not in found and (snapshot := read(path, all_notes)):
            found[snapshot.id] = snapshot
    return sorted(found.values(), key=lambda each: -each.last_used)


def likeliest_first(found: Iterable[Snapshot], sources: Mapping[str, str]) -> list[Snapshot]:
    """Order a line's snapshots: those taken here of the same mounts, and then the newest."""
    return sorted(found, key=lambda each: (each.sources != sources, -each.record.taken_at))


def folders_in(top: str) -> list[str]:
    return glob.glob(f"{glob.escape(top)}/{'[0-9a-f]' * 16}")


def clear_abandoned(top: str) -> None:
    """Remove what a host that was killed has left half added."""
    for path in glob.glob(f"{glob.escape(top)}/{PARTIAL}*"):
        with contextlib.suppress(OSError):
            if time.time() - os.stat(path).st_mtime > _ABANDONED_S:
                shutil.rmtree(path)


def others_can_write(status: os.stat_result, owners: Iterable[int]) -> bool:
    """An access list that lets another user write shows as the group's bit."""
    return status.st_uid not in owners or bool(status.st_mode & 0o022)


def _owner_of(path: str) -> int:
    """Return whose a folder is, or would be."""
    while not os.path.exists(path):
        path = os.path.dirname(path) or "/"
    return os.stat(path).st_uid


def _statuses(folder: str) -> dict[str, os.stat_result]:
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # A temporary file.
                found[entry.name] = entry.stat()
    return found
