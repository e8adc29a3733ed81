"""Remove all that warmcontainer has put on this host for this user."""

import contextlib
import functools
import json
import os
from pathlib import Path

from warmcontainer.config import config_files
from warmcontainer.engine import cache_users, scratch, temporary_images, volumes
from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.errors import EngineError
from warmcontainer.housekeeping import agent, prune
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import tree

_REPOSITORIES = ("warmcontainer-helper", "warmcontainer-snapshot")
# WARMCONTAINER_HOME may name a folder that holds other things too.
_FOLDERS = ("caches", "snapshots", "agent", "memos", "scratch")
_FILES = ("tidied.json", "tidy.lock", "format")


def uninstall(setup: Setup) -> list[str]:
    """Return what had to stay, each with the reason. Raises InUse, before anything is removed."""
    store, engine, left = setup.store, setup.engine, []
    engine.version()  # Without the engine, its share would stay unseen.
    if os.path.exists(store.format_path):
        users, caches = cache_users.find(engine, store), CacheFolder.all_in(store)
        for cache in caches:
            if users.are_running_on(cache) or cache_users.is_held(cache.lock_path):
                problem = f"the cache {cache.name} is in use by a container or another command"
                raise prune.InUse(problem, fix="stop that (see `docker ps`), then try again")
        agent.stop(setup)
        scratch.sweep(store, engine)
        temporary_images.sweep(engine, store)
        for cache in caches:
            prune.remove(setup, cache)
        left += _remove_volumes(setup)
        left += _remove_store(setup)
    if os.path.isabs(trusted := config_files.trust_folder()):  # A user may have no home.
        tree.remove(trusted)
    return left + _remove_images(setup)


def _remove_volumes(setup: Setup) -> list[str]:
    names = volumes.of_snapshots(setup.engine, setup.store)
    kept = [name for name in names if not volumes.remove(setup.engine, name)]
    return [f"the volume {name}, which a stopped container needs" for name in kept]


def _remove_store(setup: Setup) -> list[str]:
    store = setup.store
    for name in _FOLDERS:
        path = os.path.join(store.root, name)
        reclaiming(setup.engine, store, path, functools.partial(tree.remove, path))
    for name in _FILES:
        Path(store.root, name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        os.rmdir(store.root)
        return []
    return [f"the folder {store.root}, which holds other files"]


def _remove_images(setup: Setup) -> list[str]:
    query = {"filters": json.dumps({"reference": _REPOSITORIES})}
    rows, left = setup.engine.call("GET", "/images/json", query) or (), []
    for tag in (tag for row in rows for tag in row["RepoTags"] or ()):
        if tag.rpartition("/")[2].partition(":")[0] in _REPOSITORIES:
            try:
                setup.engine.call("DELETE", f"/images/{tag}")
            except EngineError:
                left.append(f"the image {tag}, which another container needs")
    return left
