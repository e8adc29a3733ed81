"""Which containers have a cache mounted."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warmcontainer.engine.client import Engine
from warmcontainer.errors import EngineError
from warmcontainer.planner.container import is_within
from warmcontainer.store import mounts
from warmcontainer.store.cache_folder import FILLS, RUNS, CacheFolder
from warmcontainer.store.root import Store
from warmcontainer.system import locks

# A failed start, or a CLI killed before it, leaves a container "created" for good. `run` holds
# the cache's lock until its own container has started.
_AT_REST = ("created", "exited", "stopped", "dead", "removing")


class Users(NamedTuple):
    """The host paths and volume names that containers have mounted."""

    running: frozenset[str]
    stopped: frozenset[str] | None
    """None if the engine does not answer, so that any part may belong to a stopped container."""

    def are_running_on(self, cache: CacheFolder) -> bool:
        """Return whether a running container has any part of the cache."""
        return any(_belongs_to(source, cache) for source in self.running)

    def are_running_in(self, part_path: str) -> bool:
        """Return whether a running container has a folder of this part."""
        return any(is_within(source, part_path) for source in self.running)


def has_mounted(container: Mapping[str, Any], cache: CacheFolder) -> bool:
    """Return whether a container, as the engine lists it, has any part of the cache."""
    return any(_belongs_to(source, cache) for source in _sources(container))


def _belongs_to(source: str, cache: CacheFolder) -> bool:
    return is_within(source, cache.path) or source.startswith(f"warmcontainer-{cache.folder_name}-")


def _sources(container: Mapping[str, Any]) -> list[str]:
    return [m.get("Name") or m.get("Source") or "" for m in container.get("Mounts") or ()]


def of_engine(engine: Engine) -> Users:
    """Ask the engine what its containers have mounted."""
    running: set[str] = set()
    stopped: set[str] = set()
    for container in engine.containers(stopped_too=True):
        at_rest = container.get("State") in _AT_REST
        (stopped if at_rest else running).update(_sources(container))
    return Users(frozenset(running), frozenset(stopped))


def find(engine: Engine, store: Store) -> Users:
    """Return what is mounted, according to the engine and to the kernel.

    The kernel also knows other engines' containers, and those that outlive their engine.
    """
    users = Users(frozenset(), None)
    with contextlib.suppress(EngineError):
        users = of_engine(engine)
    return users._replace(running=users.running | mounts.mounted_below(store.caches_path))


class OtherUse:
    """Notices whether anything else uses a cache from now on.

    Make it before your own container starts, and ask it once that is gone.
    """

    def __init__(self, engine: Engine, cache: CacheFolder) -> None:
        self._engine, self._cache = engine, cache
        self._starts_before = self._count_starts()
        self._was_mounted = self._is_mounted()

    def has_happened(self) -> bool:
        """Return whether a container has had the cache, or a command has filled it."""
        return self._was_mounted or self._count_starts() > self._starts_before or self._is_mounted()

    def _count_starts(self) -> int:
        return self._cache.count(RUNS) + self._cache.count(FILLS)

    def _is_mounted(self) -> bool:
        return find(self._engine, self._cache.store).are_running_on(self._cache)


def is_held(*lock_paths: str) -> bool:
    """Return whether a command holds one of these locks of a cache or part."""
    for path in filter(os.path.exists, lock_paths):
        with contextlib.suppress(OSError), locks.holding(path, wait=False) as free:
            if not free:
                return True
    return False


@contextlib.contextmanager
def exclusively(engine: Engine, cache: CacheFolder) -> Iterator[Users | None]:
    """Keep everyone off an idle cache. Yields None if it is in use."""
    with locks.holding(cache.lock_path, wait=False) as free:
        users = find(engine, cache.store) if free else None
        yield None if users is None or users.are_running_on(cache) else users
