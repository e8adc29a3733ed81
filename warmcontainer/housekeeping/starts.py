"""How each cache's starts went, and what they are known to have saved."""

import os
import time
from typing import NamedTuple

from warmcontainer.planner.warmth import CacheState
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.paths import read_count
from warmcontainer.store.root import Store

_PREFIX = "starts-"
_UNKNOWN = (CacheState.UNKNOWN.value, CacheState.UNSEEN.value, CacheState.UNPUSHED.value)


class Starts(NamedTuple):
    """The counts of one cache's starts, and the time that they saved by `method`."""

    counts: dict[str, int]
    """By the value of the `CacheState` that each start found."""
    saved_s: float | None
    method: str

    @property
    def misses(self) -> dict[str, int]:
        no_misses = (CacheState.WARM.value, *_UNKNOWN)
        return {state: count for state, count in self.counts.items() if state not in no_misses}

    @property
    def unknown(self) -> int:
        """How many starts are known neither as warm nor as a miss."""
        return sum(self.counts.get(state, 0) for state in _UNKNOWN)


class _Benchmark(NamedTuple):
    """What `bench` last measured for a cache."""

    measured_at: float
    plain_s: float
    warm_s: float


def counter_path(cache: CacheFolder, state: CacheState) -> str:
    """Return the file that counts the starts which found the cache in this state."""
    return os.path.join(cache.path, _PREFIX + state.value)


def note_bench(store: Store, name: str, plain_s: float, warm_s: float) -> None:
    """Remember what `bench` measured, for `stats`."""
    store.remember(f"bench-{name}", _Benchmark(time.time(), plain_s, warm_s))


def starts_of(cache: CacheFolder) -> Starts:
    """Return a cache's counts, and its saving if `bench` has timed it."""
    names = sorted(name for name in os.listdir(cache.path) if name.startswith(_PREFIX))
    counts = {name[len(_PREFIX) :]: read_count(os.path.join(cache.path, name)) for name in names}
    timed = cache.store.recall_record(f"bench-{cache.name}", _Benchmark)
    if timed is None:
        return Starts(counts, None, "unknown until `warmcontainer bench` has timed this image")
    day = time.strftime("%Y-%m-%d", time.localtime(timed.measured_at))
    method = (
        f"each warm start, {timed.plain_s:.2f} s less {timed.warm_s:.2f} s "
        f"as `bench` measured on {day}"
    )
    saved_s = counts.get(CacheState.WARM.value, 0) * (timed.plain_s - timed.warm_s)
    return Starts(counts, saved_s, method)
