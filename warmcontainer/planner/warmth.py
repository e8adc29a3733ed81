"""Say whether a start will be warm, and if not, why."""

from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from typing import NamedTuple

from warmcontainer.planner import kinds
from warmcontainer.planner.driver_settings import disabling_setting
from warmcontainer.planner.keys import Part, differences
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.records import CachePlan


class CacheState(Enum):
    """The values are stored as the names of counters, and are Prometheus labels."""

    WARM = "warm"
    INCOMPLETE = "incomplete"
    UNKNOWN = "nothing-to-cache"
    """Earlier runs left no entry. They may have compiled nothing, or have compiled elsewhere."""
    UNSEEN = "unseen"
    """The cache is in a remote engine's volumes."""
    UNPUSHED = "unpushed"
    """It holds entries of other builds, and `--warm-from` got none for this one."""
    FIRST_RUN = "first-run"
    EMPTY = "empty"
    DISABLED = "disabled"
    OTHER_DRIVER = "other-driver"
    OTHER_ARCH = "other-arch"
    OTHER_GPU = "other-gpu"
    OTHER_USER = "other-user"
    OTHER_CPU = "other-cpu"
    OTHER_TAG = "other-tag"
    OTHER_IMAGE = "other-image"
    OTHER_SOURCES = "other-sources"
    PARTLY_REBUILT = "partly-rebuilt"


_MESSAGES = {
    CacheState.WARM: "{cache} ({kinds})",
    CacheState.INCOMPLETE: "{cache} has {missing} of {needed} modules still to compile",
    CacheState.UNKNOWN: (
        "earlier runs of {cache} left nothing that this one uses; `warmcontainer verify` shows if "
        "they compile elsewhere"
    ),
    CacheState.UNSEEN: "{cache} is in volumes of the remote engine, which cannot be looked into",
    CacheState.UNPUSHED: "{cache} holds entries of other builds, and none came for this one",
    CacheState.FIRST_RUN: "first run of {cache}",
    CacheState.EMPTY: "{cache} has {missing} modules to compile",
    CacheState.DISABLED: "cache disabled by {setting}",
    CacheState.OTHER_DRIVER: "new driver ({new}; the cache is for {old})",
    CacheState.OTHER_ARCH: "other GPU architecture ({new}; the cache is for {old})",
    CacheState.OTHER_GPU: "other GPU model ({new}; the cache is for {old})",
    CacheState.OTHER_USER: "other user (uid {new}; the cache is uid {old}'s)",
    CacheState.OTHER_CPU: "other CPU model ({new}; the cache is for {old})",
    CacheState.OTHER_TAG: (
        "other tag or Python ({new}; the cache is for {old}); --warm-name shares one"
    ),
    CacheState.OTHER_IMAGE: (
        "the image was rebuilt, and this kind of cache is only valid for one build"
    ),
    CacheState.PARTLY_REBUILT: (
        "the image was rebuilt, which empties the kinds that are kept per build, but not {kinds}"
    ),
    CacheState.OTHER_SOURCES: "the mounted source files have changed",
}
_HEADINGS = {
    CacheState.WARM: "warm",
    CacheState.INCOMPLETE: "incomplete",
    CacheState.PARTLY_REBUILT: "incomplete",
    CacheState.UNKNOWN: "unknown",
    CacheState.UNSEEN: "unknown",
    CacheState.UNPUSHED: "unknown",
}
# For each field of a part's key, the miss that a difference in it causes. The first one is told.
_MISSES = {
    "driver": CacheState.OTHER_DRIVER,
    "arch": CacheState.OTHER_ARCH,
    "gpu": CacheState.OTHER_GPU,
    "user": CacheState.OTHER_USER,
    "cpu": CacheState.OTHER_CPU,
    "tag": CacheState.OTHER_TAG,
    "image": CacheState.OTHER_IMAGE,
    "sources": CacheState.OTHER_SOURCES,
}


class Warmth(NamedTuple):
    """The state that a start finds its cache in, with the words for the status line."""

    state: CacheState
    detail: str

    @classmethod
    def of(cls, state: CacheState, **values: object) -> "Warmth":
        """Make one, filling the state's message with `values`."""
        return cls(state, _MESSAGES[state].format(**values))

    @property
    def warm(self) -> bool:
        return self.state is CacheState.WARM

    @property
    def certain_miss(self) -> bool:
        """Whether something that was compiled before cannot be used."""
        return self.state is CacheState.DISABLED or self.state in _MISSES.values()

    def __str__(self) -> str:
        return f"{_HEADINGS.get(self.state, 'cold')}: {self.detail}"


def judge(
    plan: CachePlan,
    env: Mapping[str, str],
    filled: Collection[str],
    filled_elsewhere: Iterable[Part],
    ran_before: bool,
    gpu: bool,
    shortfall: tuple[int, int] | None = None,
) -> Warmth:
    """Return the state that a container of this plan will find its cache in.

    `filled` names the kinds that hold entries, and `filled_elsewhere` the cache's unused parts.
    `shortfall` is how many of the driver's modules are known to be missing, and of how many.
    """
    if setting := disabling_setting(env):
        if gpu or not set(filled) - {kinds.CUDA.name}:
            return Warmth.of(CacheState.DISABLED, setting=setting)
        filled = [name for name in filled if name != kinds.CUDA.name]
    if shortfall and gpu and kinds.CUDA.name in filled:
        missing, needed = shortfall
        return Warmth.of(CacheState.INCOMPLETE, cache=plan.name, missing=missing, needed=needed)
    warm = Warmth.of(CacheState.WARM, cache=plan.name, kinds=", ".join(filled))
    # Bytecode serves every user and build, so it says nothing of the other kinds.
    compiled = set(filled) - {kinds.BYTECODE.name}
    if compiled and (kinds.CUDA.name in filled or not gpu):
        return (
            None if ran_before else _lost_with_the_build(plan, filled, filled_elsewhere)
        ) or warm
    others = [part for part in filled_elsewhere if not compiled or part.scope == Scope.DRIVER]
    if miss := nearest_miss(plan.mounts.values(), others):
        return miss
    if shortfall and gpu and not compiled:
        return Warmth.of(CacheState.EMPTY, cache=plan.name, missing=shortfall[0])
    if filled:
        return warm
    state = CacheState.UNKNOWN if ran_before else CacheState.FIRST_RUN
    return Warmth.of(state, cache=plan.name)


def _lost_with_the_build(
    plan: CachePlan, filled: Collection[str], filled_elsewhere: Iterable[Part]
) -> Warmth | None:
    """Return the miss of a per-build part that is empty, though an earlier build filled its own."""
    in_use = {slot.part for slot in plan.slots if slot.kind.name in filled}
    empty = [p for p in plan.mounts.values() if p.scope in kinds.PER_BUILD and p not in in_use]
    for other in filled_elsewhere:
        for part in empty:
            is_twin = (other.scope, other.kind) == (part.scope, part.kind)
            if is_twin and set(differences(other, dict(part.key))) == {"image"}:
                return Warmth.of(CacheState.PARTLY_REBUILT, kinds=", ".join(filled))
    return None


def nearest_miss(wanted: Iterable[Part], held: Iterable[Part]) -> Warmth | None:
    """Explain how the parts that hold entries differ from those that a run wants."""
    held = list(held)
    misses = [
        differences(other, dict(part.key))
        for part in wanted
        for other in held
        if other.scope == part.scope
    ]
    for field, state in _MISSES.items():
        for miss in sorted(misses, key=len):
            if field in miss:
                old, new = miss[field]
                return Warmth.of(state, old=old or "none", new=new or "none")
    return None
