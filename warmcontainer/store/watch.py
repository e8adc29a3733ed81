"""Tell quickly whether a folder may have gained files since it was last checked.

A start must not take longer as its cache grows. So of a large folder only a fixed number of
subfolders is watched: the nearest, in which new entries appear, and the ones changed last, which
a container may still be writing to.
"""

import contextlib
import itertools
import os
import time
from typing import NamedTuple

from warmcontainer.store.root import read_record
from warmcontainer.system import tree
from warmcontainer.system.small_files import write_json

_NEAREST, _LATEST = 1200, 200
_CLOCK_SLACK_S = 0.05  # File times lag the clock by a tick.


class _Checked(NamedTuple):
    """The record of one check."""

    since: float = 0
    paths: list[str] = []  # noqa: RUF012
    is_large: bool = False


class Watch:
    """The last check of one folder, as the file at `path` records it."""

    def __init__(self, path: str) -> None:
        self._path, self._started = path, time.time() - _CLOCK_SLACK_S
        self._last = read_record(path, _Checked) or _Checked()

    @property
    def since(self) -> float:
        """Files that have not changed after this time were checked."""
        return self._last.since

    @property
    def paths(self) -> list[str]:
        """The watched paths, relative to the folder."""
        return self._last.paths

    def is_unchanged(self, fd: int) -> bool:
        """Return whether a check can be skipped. A small folder is checked unless it is empty."""
        with os.scandir(fd) as entries:
            if not any(entries):
                return True
        if self._last.is_large:
            with contextlib.suppress(OSError):
                return all(os.lstat(path, dir_fd=fd).st_ctime <= self.since for path in self.paths)
        return False

    def mark_checked(self, fd: int) -> None:
        """Record a check that began when this object was made, and choose what to watch."""
        changed_at = {path or ".": status.st_ctime for path, status in tree.folders(fd)}
        with os.scandir(fd) as entries:
            top = [entry.name for entry in itertools.islice(entries, _NEAREST + 1)]
        is_large = max(len(top), len(changed_at)) > _NEAREST
        paths = _nearest_and_latest(changed_at) if is_large else sorted({*changed_at, *top})
        write_json(self._path, _Checked(self._started, paths, is_large))


def _nearest_and_latest(changed_at: dict[str, float]) -> list[str]:
    """Return each whole level of folders that fits the limit, and the folders changed last."""

    def depth(path: str) -> int:
        return 0 if path == "." else path.count("/") + 1

    by_depth = sorted(changed_at, key=depth)
    too_deep = depth(by_depth[_NEAREST]) if by_depth[_NEAREST:] else tree.MAX_DEPTH
    nearest = [path for path in by_depth[:_NEAREST] if depth(path) < too_deep]
    return sorted({*nearest, *sorted(changed_at, key=changed_at.__getitem__)[-_LATEST:]})
