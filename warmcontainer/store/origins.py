"""Record which of a part's files were written with a mount, a secret or stdin present.

Such files are private. A container can write for as long as it exists, so its start opens a
period in which every changed file is private. The next start without private input closes the
period if no container has the part by then, and lists the files.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from warmcontainer.planner.keys import Part
from warmcontainer.store.cache_folder import ORIGINS, CacheFolder
from warmcontainer.store.root import read_json, write_json
from warmcontainer.system import locks, tree

_PERIOD = "private-since"
"""Its mtime starts the open period, by the same clock as the times of the part's files."""
_ENDLESS = "private-for-good"


class Origins(NamedTuple):
    """What is known of the origin of one part's files."""

    since_ns: int | None
    """The start of the open period, if there is one."""
    private: frozenset[str]
    public: Mapping[str, int]
    """The mtime of each file that arrived from elsewhere in the open period, and is not private."""

    @property
    def has_private(self) -> bool:
        return self.since_ns is not None or bool(self.private)

    def is_private(self, path: str, status: os.stat_result) -> bool:
        """Return whether a file is listed as private, or was written in the open period."""
        if path in self.private:
            return True
        is_in_period = self.since_ns is not None and status.st_ctime_ns >= self.since_ns
        return is_in_period and self.public.get(path) != status.st_mtime_ns


def read(cache: CacheFolder, part: Part) -> Origins:
    """Return a part's record.

    Without one, as in a part of an older release, every file is private.
    """
    try:
        since_ns: int | None = os.stat(period_path(cache, part)).st_mtime_ns
    except FileNotFoundError:
        since_ns = None
    match read_json(_path(cache, part, ORIGINS)):
        case {"format": 1, "private": list(private), "public": dict(public)}:
            return Origins(since_ns, frozenset(private), public)
    return Origins(0, frozenset(), {})


def period_path(cache: CacheFolder, part: Part) -> str:
    return _path(cache, part, _PERIOD)


def open_period(cache: CacheFolder, part: Part, *, endless: bool = False) -> None:
    """Make every file that changes from now on private.

    `endless` is for a plan that its caller may give to containers at any later time.
    """
    for name in (_PERIOD, _ENDLESS) if endless else (_PERIOD,):
        os.close(os.open(_path(cache, part, name), os.O_WRONLY | os.O_CREAT, 0o600))


def can_be_closed(cache: CacheFolder, part: Part) -> bool:
    """Return whether the part has an open period that may end."""
    if not os.path.isdir(cache.data_path(part)) or os.path.exists(_path(cache, part, _ENDLESS)):
        return False
    return read(cache, part).since_ns is not None


def close_period(cache: CacheFolder, part: Part) -> None:
    """List the private files, and end the period.

    No container may have the part. Raises PermissionError if a folder is shut to us.
    """
    with _changing(cache, part) as known, tree.folder(cache.data_path(part)) as fd:
        files = tree.walk(fd, tree.stop_if_shut_out)
        _write(cache, part, {f.path for f in files if known.is_private(f.path, f.status)}, {})
        with contextlib.suppress(FileNotFoundError):
            os.unlink(period_path(cache, part))


def receive(
    cache: CacheFolder,
    part: Part,
    subfolder: str,
    source_fd: int,
    is_private: Callable[[tree.File], bool],
) -> None:
    """Note the origin of the files that are about to move from `source_fd` into the part."""
    prefix = f"{subfolder}/" if subfolder else ""
    with _changing(cache, part) as known:
        private, public = set(known.private), dict(known.public)
        for file in tree.walk(source_fd, tree.stop_if_shut_out):
            if is_private(file):
                if not os.path.lexists(os.path.join(cache.data_path(part), prefix + file.path)):
                    private.add(prefix + file.path)
            elif known.since_ns is not None:
                public[prefix + file.path] = file.status.st_mtime_ns
        if known.since_ns == 0:  # The origin of what is there stays unknown.
            open_period(cache, part)
            os.utime(period_path(cache, part), (0, 0))
        _write(cache, part, private, public)


@contextlib.contextmanager
def _changing(cache: CacheFolder, part: Part) -> Iterator[Origins]:
    """Lock a part's record, and yield it."""
    with locks.holding(_path(cache, part, "origins.lock")):
        yield read(cache, part)


def _write(cache: CacheFolder, part: Part, private: set[str], public: dict[str, int]) -> None:
    record = {"format": 1, "private": sorted(private), "public": public}
    write_json(_path(cache, part, ORIGINS), record)


def _path(cache: CacheFolder, part: Part, name: str) -> str:
    return os.path.join(cache.part_path(part), name)
