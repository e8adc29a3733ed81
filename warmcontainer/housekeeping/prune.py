"""Remove caches: one by name, those that are stale, or enough to fit the size limit."""

import contextlib
import glob
import os
import time
from collections.abc import Collection

from warmcontainer.engine import cache_users, temporary_images, volumes
from warmcontainer.engine.reclaim import LeftToTheNextCommand, reclaiming
from warmcontainer.engine.scratch import scratch, sweep
from warmcontainer.errors import StoreError
from warmcontainer.gpu import detect
from warmcontainer.housekeeping import prune_snapshots
from warmcontainer.housekeeping.measure import measure_store
from warmcontainer.housekeeping.prune_snapshots import SnapshotEviction, with_snapshots
from warmcontainer.housekeeping.usage import Eviction, choose_evictions
from warmcontainer.planner.keys import volume_name
from warmcontainer.prepare import privacy
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import bytecode_part, snapshots
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import locks, tree

_HALF_WRITTEN = f"*.{'[0-9a-f]' * 8}.tmp"
_LIFETIMES_S = {"memos/*": 90 * 86400} | {
    folder + _HALF_WRITTEN: 60 for folder in ("", "memos/", "caches/*/", "caches/*/*/")
}


class InUse(StoreError):
    """A container or a command is using the cache."""


def remove(setup: Setup, cache: CacheFolder, folders: Collection[str] | None = None) -> None:
    """Remove the parts in `folders`, or the whole cache."""
    store, engine = setup.store, setup.engine
    with scratch(store, engine) as space:
        # Deleting takes long and can be interrupted; a rename takes the parts away at once.
        trash = os.path.join(
            space.path if space.path.startswith(store.root) else cache.path, "trash"
        )
        with contextlib.suppress(FileNotFoundError):
            reclaiming(engine, store, cache.path, lambda: _take_away(setup, cache, folders, trash))
        with contextlib.suppress(LeftToTheNextCommand):
            reclaiming(engine, store, trash, lambda: _delete(trash))


def _delete(trash: str) -> None:
    bytecode_part.set_view_modes(trash, 0o700)
    tree.remove(trash)


def _take_away(
    setup: Setup, cache: CacheFolder, folders: Collection[str] | None, trash: str
) -> None:
    """Move parts, or the whole cache, to `trash`. Raise InUse if anything uses them."""
    with cache_users.exclusively(setup.engine, cache) as idle, contextlib.ExitStack() as held:
        parts = cache.parts()
        removed = {name: part for name, part in parts.items() if folders is None or name in folders}
        is_whole = len(removed) == len(parts)
        users = idle or (None if is_whole else _users_if_free(setup, cache, removed, held))
        if users is None:
            raise InUse(
                f"the cache {cache.name} is in use by a container or another command",
                fix="stop that container (see `docker ps`), then try again",
            )
        for part in filter(None, removed.values()):
            if part.field("engine"):
                _remove_volume(setup, volume_name(cache.name, part), str(part.field("engine")))
        kept_for_restart = {
            part: _subfolders(cache.data_path(part))
            for part in filter(None, removed.values())
            if users.stopped is None or cache.data_path(part) in users.stopped
        }
        for snapshot in snapshots.all_in(setup.store, cache.name):
            if folders is None:
                snapshots.remove(snapshot)
            elif set(snapshot.record.parts) & set(removed):
                raise InUse(f"a snapshot needs the cache {cache.name}", fix="remove that first")
        names = os.listdir(cache.path) if is_whole else list(removed)
        try:
            os.makedirs(trash, 0o700, exist_ok=True)
        except OSError:  # The disk is too full even for a folder, so delete in place.
            for name in removed:
                tree.remove(os.path.join(cache.path, name))
            os.makedirs(trash, 0o700, exist_ok=True)
        # A stopped container mounts its caches through the links, and still has its secrets.
        spared = {"lock", "trash", *(("links", "secrets") if kept_for_restart else ())}
        for name in set(names) - spared:
            with contextlib.suppress(FileNotFoundError):
                os.rename(os.path.join(cache.path, name), os.path.join(trash, name))
        # The engine would remake these for a stopped container, but writable by root alone.
        for part, subfolders in kept_for_restart.items():
            cache.prepare(part, subfolders)
        if os.listdir(cache.path) == ["lock"]:
            os.rename(cache.path, os.path.join(trash, "cache"))


def _users_if_free(
    setup: Setup, cache: CacheFolder, folders: Collection[str], held: contextlib.ExitStack
) -> cache_users.Users | None:
    """Keep everyone off these parts of a cache that is in use. None if one of them is in use."""
    paths = [os.path.join(cache.path, folder) for folder in folders]
    for lock in (cache.all_parts_lock_path, *(f"{path}/lock" for path in paths)):
        if not held.enter_context(locks.holding(lock, wait=False)):
            return None
    users = cache_users.find(setup.engine, setup.store)
    return None if any(map(users.are_running_in, paths)) else users


def _subfolders(path: str) -> list[str]:
    """Return the names of a part's folders, to make them again for a stopped container."""
    with contextlib.suppress(FileNotFoundError), os.scandir(path) as entries:
        return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)][:100]
    return []


def _remove_volume(setup: Setup, name: str, engine_url: str) -> None:
    """Remove a part's volume. Raise InUse if it is on another engine, or a container has it."""
    if engine_url != setup.engine.endpoint.url:
        raise InUse(
            f"the volume {name} is on another engine",
            fix=f"run this command with DOCKER_HOST={engine_url}",
        )
    if not volumes.remove(setup.engine, name):
        raise InUse(
            f"a container on the remote engine still has the volume {name}",
            fix=f"remove it (see `docker ps -a --filter volume={name}`), then try again",
        )


def prune(
    setup: Setup, older_than_s: float | None, max_bytes: int | None, *, dry_run: bool = False
) -> tuple[list[SnapshotEviction], list[Eviction]]:
    """Remove stale and surplus snapshots and parts. Return what went, or with `dry_run` what would.

    `max_bytes` bounds each of the two, in place of its setting.
    """
    driver, settings = detect.machine(setup.store).driver, setup.settings
    used_before = None if older_than_s is None else time.time() - older_than_s
    found = snapshots.all_in(setup.store)
    limit = settings.snapshot_max_size if max_bytes is None else max_bytes
    gone = prune_snapshots.choose(found, driver, used_before, limit)
    gone = [eviction for eviction in gone if dry_run or snapshots.remove(eviction.snapshot)]
    kept = [snapshot for snapshot in found if all(e.snapshot != snapshot for e in gone)]
    if not dry_run and setup.store.check():
        clear_leftovers(setup)
        for cache in CacheFolder.all_in(setup.store):
            retire_secrets(setup, cache)
    evictions = choose_evictions(
        with_snapshots(measure_store(setup), kept),
        driver=driver,
        used_before=used_before,
        max_bytes=settings.max_size if max_bytes is None else max_bytes,
    )
    return gone, evictions if dry_run else [e for e in evictions if evict(setup, e)]


def retire_secrets(setup: Setup, cache: CacheFolder) -> None:
    """Forget the secrets of the containers that are gone. The next export reports a failure."""
    with contextlib.suppress(OSError, StoreError):
        reclaiming(
            setup.engine, setup.store, cache.path, lambda: privacy.retire_secrets(setup, cache)
        )


def evict(setup: Setup, eviction: Eviction) -> bool:
    """Remove an eviction's parts. Return False if they have come into use."""
    cache = CacheFolder(setup.store, eviction.cache.name, eviction.cache.folder_name)
    try:
        remove(setup, cache, [part.folder_name for part in eviction.parts])
    except InUse:
        return False
    return True


def clear_leftovers(setup: Setup) -> None:
    """Remove what killed commands left, and memos that nobody has read for long."""
    store, engine = setup.store, setup.engine
    sweep(store, engine)
    temporary_images.sweep(engine, store)
    prune_snapshots.clear_leftovers(setup)
    for pattern, lifetime_s in _LIFETIMES_S.items():
        for path in glob.iglob(os.path.join(glob.escape(store.root), pattern)):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if time.time() - max(status.st_atime, status.st_mtime) > lifetime_s:
                    os.unlink(path)
