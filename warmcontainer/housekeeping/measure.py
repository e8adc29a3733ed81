"""Measure what the store holds."""

import contextlib
import os
import re

from warmcontainer.engine import cache_users, volumes
from warmcontainer.engine.reclaim import reclaim
from warmcontainer.errors import WarmcontainerError
from warmcontainer.housekeeping.usage import GROWING_RUNS, CacheUsage, PartUsage, run_windows
from warmcontainer.planner.keys import Part, volume_name
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.kinds import BY_NAME
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import driver_cache
from warmcontainer.store.cache_folder import DESCRIPTION, FILLS, RUNS, CacheFolder
from warmcontainer.system import tree

_LOCKS = ("lock", ".lockfile")
# Frameworks touch these on a hit too.
_BOOKKEEPING = (
    *_LOCKS,
    ".log",
    ".log.1",
    "-shm",
    "-wal",
    "-atime",
    ".ninja_log",
    ".ninja_deps",
    "build.ninja",
    ".pyc",
)


def is_entry(part: Part | None, file: tree.File) -> bool:
    """Return whether a file is the result of compiling something."""
    if part and part.scope == Scope.DRIVER:
        return file.path != driver_cache.INDEX
    return not is_bookkeeping(file.path)


def is_bookkeeping(path: str) -> bool:
    """Return whether a file is a lock, a log or the like, by its name."""
    return path.endswith(_BOOKKEEPING)


def is_lock(path: str) -> bool:
    return path.endswith(_LOCKS)


def is_unpacked(kind_name: str, path: str) -> bool:
    """Return whether a hit writes the file again, from another file of the cache."""
    kind = BY_NAME.get(kind_name)
    return bool(kind and kind.unpacked_pattern and re.match(kind.unpacked_pattern, path))


def measure_store(setup: Setup) -> list[CacheUsage]:
    """Measure every cache, and return them with the most recently used first."""
    caches = list(CacheFolder.all_in(setup.store))
    if not caches:
        return []
    return sorted(map(Meter(setup).measure, caches), key=lambda usage: -usage.last_used)


class Meter:
    """Measures caches, asking the engine only once who uses them."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._users = cache_users.find(setup.engine, setup.store)
        self._volume_sizes: dict[str, int] | None = None

    def measure(self, cache: CacheFolder) -> CacheUsage:
        """Return a cache's usage, first taking back any folders that another uid has shut."""
        usage = self._measure(cache)
        if not usage.complete:
            with contextlib.suppress(WarmcontainerError):
                reclaim(self._setup.engine, self._setup.store, cache.path)
                return self._measure(cache)
        return usage

    def _measure(self, cache: CacheFolder) -> CacheUsage:
        """Walk each part, adding up its sizes and finding which recent runs added entries."""
        windows = run_windows(cache.latest(RUNS, GROWING_RUNS), cache.latest(FILLS, 100))
        compiled = [False] * len(windows)
        shut_out: list[OSError] = []
        parts = []
        for folder, part in cache.parts().items():
            path = os.path.join(cache.path, folder)
            sizes: dict[str, int] = {}
            try:
                with tree.folder(path, "data") as fd:
                    for file in tree.walk(fd, lambda _, error: shut_out.append(error)):
                        if not is_entry(part, file) and file.path == driver_cache.INDEX:
                            continue
                        kind = (part.kind or file.path.partition("/")[0]) if part else "unknown"
                        sizes[kind] = sizes.get(kind, 0) + file.disk_bytes
                        for position, (start, end) in enumerate(windows):
                            if start <= file.status.st_mtime < end and is_entry(part, file):
                                compiled[position] |= not is_unpacked(kind, file.path)
            except OSError as error:
                shut_out.append(error)
            if part and part.field("engine"):
                sizes = {part.kind or part.scope: self._volume_size(cache, part)}
            in_use = self._users.are_running_in(path) or cache_users.is_held(
                os.path.join(path, "lock"), cache.all_parts_lock_path
            )
            parts.append(PartUsage(folder, part, _last_used(path), sizes, in_use))
        return CacheUsage(
            cache.name,
            cache.folder_name,
            tuple(parts),
            cache.count(RUNS),
            () if any(p.part and p.part.field("engine") for p in parts) else tuple(compiled),
            in_use=self._users.are_running_on(cache) or cache_users.is_held(cache.lock_path),
            complete=not any(isinstance(error, PermissionError) for error in shut_out),
        )

    def _volume_size(self, cache: CacheFolder, part: Part) -> int:
        """Return the size of a part's volume, or 0 if it is on another engine."""
        if part.field("engine") != self._setup.engine.endpoint.url:
            return 0
        if self._volume_sizes is None:
            self._volume_sizes = {}
            with contextlib.suppress(WarmcontainerError):
                self._volume_sizes = volumes.sizes(self._setup.engine)
        return self._volume_sizes.get(volume_name(cache.name, part), 0)


def _last_used(part_path: str) -> float:
    for path in (os.path.join(part_path, DESCRIPTION), part_path):
        with contextlib.suppress(OSError):
            return os.stat(path).st_mtime
    return 0
