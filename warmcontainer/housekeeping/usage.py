"""What the store holds, and what to drop from it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import Scope

GROWING_RUNS = 3


class PartUsage(NamedTuple):
    """The size and last use of one part."""

    folder_name: str
    part: Part | None
    """None if its description is damaged."""
    last_used: float
    bytes_by_kind: Mapping[str, int] = {}
    in_use: bool = False

    @property
    def size_bytes(self) -> int:
        return sum(self.bytes_by_kind.values())


class CacheUsage(NamedTuple):
    """The size and history of one cache."""

    name: str
    folder_name: str
    parts: tuple[PartUsage, ...]
    runs: int = 0
    compiled: tuple[bool, ...] = ()
    """For each of the latest runs, oldest first, whether it added an entry."""
    in_use: bool = False
    complete: bool = True
    """False if a folder could not be read, so that the size is a lower bound."""

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    @property
    def last_used(self) -> float:
        return max((part.last_used for part in self.parts), default=0)

    @property
    def bytes_by_kind(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for part in self.parts:
            for kind, size_bytes in part.bytes_by_kind.items():
                totals[kind] = totals.get(kind, 0) + size_bytes
        return totals

    @property
    def grows_every_run(self) -> bool:
        return len(self.compiled) >= GROWING_RUNS and all(self.compiled[-GROWING_RUNS:])


class Eviction(NamedTuple):
    """Parts of one cache that are to go, and why."""

    cache: CacheUsage
    parts: tuple[PartUsage, ...]
    reason: str

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)


def run_windows(runs: Sequence[float], fills: Iterable[float]) -> list[tuple[float, float]]:
    """Return when each run owned the cache: from its start to the next run, warm-up or import."""
    starts = sorted([*runs, *fills])
    return [(run, next((t for t in starts if t > run), float("inf"))) for run in runs]


def choose_evictions(
    caches: Sequence[CacheUsage],
    *,
    driver: str = "",
    used_before: float | None = None,
    max_bytes: int | None = None,
) -> list[Eviction]:
    """Choose the parts of replaced drivers, then unused ones, then the oldest until the rest fits.

    With no `driver`, none counts as replaced: the driver may only be unloaded just now.
    """
    reasons: dict[tuple[str, str], str] = {}
    total_bytes = sum(cache.size_bytes for cache in caches)
    # A cache can be in use in ways that no part shows, as when its volumes are.
    idle = [
        (cache, part)
        for cache in caches
        if not cache.in_use or any(part.in_use for part in cache.parts)
        for part in cache.parts
        if not part.in_use
    ]
    for cache, usage in idle:
        part = usage.part
        made_for = part.field("driver") if part and part.scope == Scope.DRIVER else ""
        if driver and made_for and made_for != driver:
            reasons[cache.folder_name, usage.folder_name] = f"for the replaced driver {made_for}"
        elif used_before is not None and usage.last_used < used_before:
            reasons[cache.folder_name, usage.folder_name] = "not used lately"
        else:
            continue
        total_bytes -= usage.size_bytes
    # A run stamps its parts with one time, so they go together.
    cut = None
    for cache, usage in sorted(idle, key=lambda pair: (pair[1].last_used, pair[0].folder_name)):
        if max_bytes is None or (cache.folder_name, usage.folder_name) in reasons:
            continue
        if total_bytes <= max_bytes and cut != (cache.folder_name, usage.last_used):
            break
        cut = (cache.folder_name, usage.last_used)
        reasons[cache.folder_name, usage.folder_name] = "over the size limit"
        total_bytes -= usage.size_bytes
    evictions = []
    for cache in caches:
        why = {p.folder_name: reasons.get((cache.folder_name, p.folder_name)) for p in cache.parts}
        for reason in dict.fromkeys(filter(None, why.values())):
            parts = tuple(part for part in cache.parts if why[part.folder_name] == reason)
            evictions.append(Eviction(cache, parts, reason))
    return evictions
