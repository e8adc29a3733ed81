"""Say whether a start will be warm, and if not, why."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from warmcontainer.planner import kinds
from warmcontainer.planner.driver_settings import driver_cache_defeat
from warmcontainer.planner.keys import Part, differences
from warmcontainer.planner.records import CachePlan

_REASONS = {
    "driver": "new driver ({new}; the cache is for {old})",
    "arch": "other GPU architecture ({new}; the cache is for {old})",
    "gpu": "other GPU model ({new}; the cache is for {old})",
    "user": "other user (uid {new}; the cache is uid {old}'s)",
    "cpu": "other CPU model ({new}; the cache is for {old})",
    "tag": "other tag or Python ({new}; the cache is for {old}); --warm-name shares one",
    "image": "the image was rebuilt, and this kind of cache is only valid for one build",
    "sources": "the mounted source files have changed",
}
_CODES = {"first-run": "first run", "disabled": "cache disabled"} | {
    f"other-{field}": re.split("[({,]", reason)[0] for field, reason in _REASONS.items()
}


class Warmth(NamedTuple):
    warm: bool
    detail: str
    certain_miss: bool = False
    """Whether something that was compiled before cannot be used."""
    label: str = ""
    """For a state that is neither warm nor cold."""

    @property
    def code(self) -> str:
        """One of a few words, for counting."""
        known = (code for code, start in _CODES.items() if self.detail.startswith(start))
        return "warm" if self.warm else self.label.replace(" ", "-") or next(known, "empty")

    def __str__(self) -> str:
        return f"{self.label or ('warm' if self.warm else 'cold')}: {self.detail}"


def judge(
    plan: CachePlan,
    env: Mapping[str, str],
    filled: Collection[str],
    filled_elsewhere: Iterable[Part],
    ran_before: bool,
    gpu: bool,
    shortfall: tuple[int, int] | None = None,
) -> Warmth:
    """`filled` names the kinds that hold entries; `filled_elsewhere` the cache's unused parts.

    `shortfall` is how many of the driver's modules are known to be missing, and of how many.
    """
    if defeat := driver_cache_defeat(env):
        if gpu or not set(filled) - {kinds.CUDA.name}:
            return Warmth(False, f"cache disabled by {defeat}", certain_miss=True)
        filled = [name for name in filled if name != kinds.CUDA.name]
    if shortfall and gpu and kinds.CUDA.name in filled:
        detail = "{} has {} of {} modules still to compile".format(plan.name, *shortfall)
        return Warmth(False, detail, label="incomplete")
    if filled and (kinds.CUDA.name in filled or not gpu):
        return Warmth(True, f"{plan.name} ({', '.join(filled)})")
    others = [part for part in filled_elsewhere if not filled or part.scope == kinds.DRIVER]
    if reason := why_unused(plan.mounts.values(), others):
        return Warmth(False, reason, certain_miss=True)
    if filled:
        return Warmth(True, f"{plan.name} ({', '.join(filled)})")
    if shortfall and gpu:
        return Warmth(False, f"{plan.name} has {shortfall[0]} modules to compile")
    if ran_before:
        detail = f"earlier runs of {plan.name} compiled nothing"
        return Warmth(False, detail, label="nothing to cache")
    return Warmth(False, f"first run of {plan.name}")


def why_unused(wanted: Iterable[Part], held: Iterable[Part]) -> str:
    """Explain the nearest miss between the parts that a run wants and those that hold entries."""
    held = list(held)
    misses = [
        differences(other, dict(part.key))
        for part in wanted
        for other in held
        if other.scope == part.scope
    ]
    for field, reason in _REASONS.items():
        for miss in sorted(misses, key=len):
            if field in miss:
                old, new = miss[field]
                return reason.format(old=old or "none", new=new or "none")
    return ""
