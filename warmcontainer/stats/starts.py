"""How each cache's starts went, and what they are known to have saved."""

import os
import time
from typing import NamedTuple

from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.paths import read_count
from warmcontainer.store.root import Store

WARM, NOTHING = "warm", "nothing-to-cache"
_PREFIX = "starts-"


class Starts(NamedTuple):
    counts: dict[str, int]
    """By outcome: `WARM`, `NOTHING`, or the reason for a miss."""
    saved_s: float | None
    method: str

    @property
    def misses(self) -> dict[str, int]:
        return {code: count for code, count in self.counts.items() if code not in (WARM, NOTHING)}


def counter_path(cache: CacheFolder, outcome: str) -> str:
    return os.path.join(cache.path, _PREFIX + outcome)


def note_bench(store: Store, name: str, plain_s: float, warm_s: float) -> None:
    store.remember(f"bench-{name}", [time.time(), plain_s, warm_s])


def starts_of(cache: CacheFolder) -> Starts:
    names = sorted(name for name in os.listdir(cache.path) if name.startswith(_PREFIX))
    counts = {name[len(_PREFIX) :]: read_count(os.path.join(cache.path, name)) for name in names}
    match cache.store.recall(f"bench-{cache.name}"):
        case [float(at), float(plain_s), float(warm_s)]:
            day = time.strftime("%Y-%m-%d", time.localtime(at))
            method = (
                f"each warm start, {plain_s:.2f} s less {warm_s:.2f} s as `bench` measured on {day}"
            )
            return Starts(counts, counts.get(WARM, 0) * (plain_s - warm_s), method)
    return Starts(counts, None, "unknown until `warmcontainer bench` has timed this image")
