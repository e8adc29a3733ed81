"""The background process that retires secrets, and keeps the store under its size limit."""

import json
import os
import time

from warmcontainer.housekeeping.measure import measure_store
from warmcontainer.housekeeping.prune import clear_leftovers, evict, retire_secrets
from warmcontainer.housekeeping.prune_snapshots import with_snapshots
from warmcontainer.housekeeping.usage import CacheUsage, choose_evictions
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import snapshots
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import locks, processes


def main() -> None:
    os.nice(19)
    request = json.loads(processes.read_request())
    setup = Setup.from_message(request["setup"])
    setup.engine.is_in_background = True
    with setup.store.noting_failure("keeping the store under its limit"):
        retire_secrets(setup, CacheFolder(setup.store, request["cache"]))
        with locks.holding(os.path.join(setup.store.root, "tidy.lock"), wait=False) as is_ours:
            if is_ours and request["measures"]:
                tidy(setup)


def tidy(setup: Setup) -> None:
    """Measure the store, and drop the least recently used parts until it fits."""
    started = time.process_time()
    caches = with_snapshots(measure_store(setup), snapshots.all_in(setup.store))
    took_s = time.process_time() - started
    size_bytes = sum(cache.size_bytes for cache in caches)
    if caches:
        caches[0] = _with_last_run_in_use(caches[0])
    for eviction in choose_evictions(caches, max_bytes=setup.settings.max_size):
        if evict(setup, eviction):
            size_bytes -= eviction.size_bytes
    setup.store.mark_tidied(size_bytes, took_s)
    clear_leftovers(setup)


def _with_last_run_in_use(cache: CacheUsage) -> CacheUsage:
    """Protect the parts of the latest run. Even if they alone are too large, they would refill."""
    parts = (
        part._replace(in_use=True) if part.last_used == cache.last_used else part
        for part in cache.parts
    )
    return cache._replace(parts=tuple(parts))
