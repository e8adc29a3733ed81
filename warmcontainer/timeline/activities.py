"""The phases of a timeline, and what would remove each."""

from typing import NamedTuple

from warmcontainer.planner import places, strays
from warmcontainer.planner.kinds import AOTAUTOGRAD, CUDA, INDUCTOR, VLLM
from warmcontainer.planner.records import CachePlan

_CACHED = "the cache has it now, so the next start skips it"


class Activity(NamedTuple):
    """What a start can spend time on. Scripts match on the name."""

    name: str
    cure: str
    kind: str = ""
    """The kind whose cache removes it, if one does. The cure then depends on the plan."""


PREPARING = Activity("warmcontainer", "a repeated `run` skips most of it")
ENGINE = Activity("engine", "nothing: this is Docker starting the container")
IMPORTS = Activity("imports", "no cache: import less, or import later")
DRIVER_JIT = Activity("driver JIT", _CACHED, CUDA.name)
REQUEST = Activity("request", "nothing known: the server's own work, and any tracing in it")
UNATTRIBUTED = Activity("unattributed", "unknown: nothing shows what the container did")
_TRACING = Activity("tracing", "no cache: torch.compile traces before it looks in one")
_TORCH_COMPILE = Activity("torch.compile", _CACHED)
_AUTOTUNING = Activity("autotuning", "turn the search off, which may cost throughput")

BY_FINDING = {
    "torch-compile": _TORCH_COMPILE,
    "graph-tracing": _TRACING,
    "xla-compile": Activity("compiling xla", _CACHED),
    "kernel-jit": Activity("compiling kernels", "a cache: `verify` names the kind"),
    "request-jit": Activity("compiling kernels", "a cache: `verify` names the kind"),
    "shader-compile": Activity("compiling shaders", "a cache: `verify` names the folder"),
    "engine-build": Activity("building an engine", "a cache: `verify` names the folder"),
    "convolution-search": _AUTOTUNING._replace(cure="--warm-enable mxnet-no-autotune skips it"),
    "autotuning": _AUTOTUNING,
    "loading-weights": Activity("loading weights", "no cache: keep them on a fast local disk"),
    "downloading": Activity("downloading", "--warm-enable huggingface, or a mount of your own"),
    "graph-capture": Activity("capturing graphs", "no cache: capture fewer batch sizes"),
}
"""By the code of the finding that `doctor --log` gives for the same messages."""
SKIPPED_BY_A_SNAPSHOT = (
    *(IMPORTS, _TRACING, _AUTOTUNING),
    *(BY_FINDING["loading-weights"], BY_FINDING["graph-capture"]),
)


def compiling(kind: str) -> Activity:
    """Return the activity that fills a kind's cache. With no kind, no cache gained an entry."""
    if not kind:
        return Activity("compiling", "no cache gained an entry from it; see what was written where")
    if kind == CUDA.name:
        return DRIVER_JIT
    names = {INDUCTOR.name: _TORCH_COMPILE.name, VLLM.name: _TORCH_COMPILE.name}
    names[AOTAUTOGRAD.name] = "tracing autograd"
    return Activity(names.get(kind, f"compiling {kind}"), _CACHED, kind)


def cure_for(
    activity: Activity, plan: CachePlan, compiled_modules: int, has_entries: bool | None
) -> str:
    """Return what would remove the activity from the next start of this plan."""
    if activity == IMPORTS and compiled_modules:
        return f"in part: the bytecode cache has {compiled_modules:,} more modules now"
    is_unnamed = activity.cure == _CACHED and not activity.kind
    if has_entries is None and (is_unnamed or activity == compiling("")):
        return "unknown while something else uses the cache; `verify` tells whether it is kept"
    if is_unnamed and not has_entries:
        return "no cache gained an entry: it loaded compiled code, or compiled outside them"
    by_hand = [row.kind for row in plan.left_out if row.reason == places.BY_HAND]
    kept = [*(slot.kind.name for slot in plan.slots), *by_hand]
    if activity.kind and activity.kind not in kept:
        return strays.why_not_kept(activity.kind, plan)
    return activity.cure
