"""The one plan: facts in, mounts and environment out. Every command applies this."""

from collections.abc import Iterator

from warmcontainer.planner import kinds, places, staleness
from warmcontainer.planner.container import covering, is_within
from warmcontainer.planner.driver_settings import driver_warnings
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import part_for, split_reference
from warmcontainer.planner.kinds import CUDA, Kind
from warmcontainer.planner.places import Choice
from warmcontainer.planner.records import (
    BAKE,
    FILE,
    START,
    CachePlan,
    LeftOut,
    Purpose,
    Slot,
    Wishes,
)

_BY_DIGEST = "it is kept only for an image named by digest"
NO_JIT = {"CUDA_DISABLE_PTX_JIT": "1"}


def make_plan(facts: Facts, wishes: Wishes, purpose: Purpose) -> CachePlan:
    slots: dict[str, Slot] = {}
    environment: dict[str, str] = {}
    warnings = list(driver_warnings(facts.env)) if CUDA in wishes.kinds else []
    left_out, throwaway = [], []
    for kind in wishes.kinds:
        choice = _decide(kind, facts, wishes, purpose)
        if slot := choice.slot:
            slots.setdefault(slot.path, slot)
            named = {name: f"{slot.path}/{folder}" for name, folder in kind.subfolders.items()}
            environment |= {name: path for name, path in named.items() if not facts.decides(name)}
        elif choice.reason or choice.warning:
            left_out.append(LeftOut(kind.name, choice.reason or "see the warning", choice.matters))
        if choice.value is not None:
            environment[kind.variable] = choice.value
        if choice.warning and choice.warning not in warnings:
            warnings.append(choice.warning)
        if choice.in_use:
            environment |= {k: v for k, v in kind.settings.items() if not facts.decides(k)}
        for path, line in _folders_apart(kind, choice, facts, wishes, purpose):
            if line:
                part = part_for(kinds.IMAGE, facts, False, kind.name, line=line)
                slots[f"{path}/"] = Slot(Kind(kind.name, "", kinds.IMAGE), part, path)
            else:
                throwaway.append(path)
    if _needs_user_name(facts):
        environment["USER"] = f"uid{facts.account.uid}"
    return CachePlan(
        wishes.name or split_reference(facts.container.image, facts.image)[0],
        tuple(slots.values()),
        environment,
        tuple(warnings),
        tuple(left_out),
        NO_JIT if wishes.strict else {},
        tuple(throwaway),
    )


def _decide(kind: Kind, facts: Facts, wishes: Wishes, purpose: Purpose) -> Choice:
    choice = _refuse(kind, facts, wishes, purpose) or places.choose(kind, facts, wishes, purpose)
    if not choice.slot:
        return choice
    if choice.slot.part.scope == kinds.IMAGE and purpose.use == FILE and not purpose.pinned:
        return Choice(reason=_BY_DIGEST, matters=True)
    if kind.checks == kinds.CONTENT or kind.name in wishes.enabled:
        return choice
    doubt = "an image built on this one" if purpose.use == BAKE else staleness.doubt(kind, facts)
    if not doubt:
        return choice
    reason = f"they would not notice code changed by {doubt}; name them in `enable` to risk that"
    refusal = Choice(in_use=False, reason=reason, matters=True)
    # The variable of a baked image leads to old entries, or into another kind's mount.
    if is_within(places.own_path(kind, facts) or "", kinds.ROOT) or places.is_outdated(kind, facts):
        return refusal._replace(value=choice.value, throwaway=kind.path)
    return refusal


def _folders_apart(
    kind: Kind, choice: Choice, facts: Facts, wishes: Wishes, purpose: Purpose
) -> Iterator[tuple[str, str]]:
    """Paths that only the same line on the same build may find again, and that line's key.

    Without a key, nobody may.
    """
    if choice.throwaway and purpose.use != BAKE:
        yield choice.throwaway, purpose.nonce
    if choice.slot and kind.unchecked_folder and purpose.use != BAKE:
        is_known = kind.name in wishes.enabled or not staleness.doubt(kind, facts)
        line = staleness.line_key(facts, with_command=True) if purpose.use == START else ""
        yield f"{choice.slot.path}/{kind.unchecked_folder}", line * is_known or purpose.nonce


def _refuse(kind: Kind, facts: Facts, wishes: Wishes, purpose: Purpose) -> Choice | None:
    """Why a kind cannot serve this purpose, wherever its folder is."""

    def refusal(reason: str, matters: bool = True) -> Choice:
        return Choice(in_use=False, reason=reason, matters=matters)

    if kind.needs and not kinds.is_safe(kind, facts.frameworks):
        return refusal("the image is not known to have a TensorFlow that accepts it", False)
    if kind.needs and staleness.mount_over_packages(facts):
        return refusal("your mounts may hold an older TensorFlow; keep packages in the image")
    if kind == kinds.BYTECODE:
        own = places.own_path(kind, facts)
        is_filled = staleness.bytecode_marker(facts) in facts.bytecode or own == kind.path
        if own not in (None, kind.path) or facts.env.get("PYTHONOPTIMIZE"):
            return refusal("your own settings choose Python's bytecode", False)
        if not is_filled or (purpose.use == BAKE and ".checked" not in facts.bytecode):
            return refusal(
                "the image lacks none, or `warmcontainer warm` is still to make it", False
            )
    if purpose.use == BAKE and kind.scope == kinds.DOWNLOADS:
        return refusal("downloads may be private or licensed; copy them in yourself")
    if purpose.use == BAKE and kind.is_bound_to_hardware and not purpose.same_hardware:
        return refusal("it can crash on another CPU or GPU model; add --same-hardware")
    if purpose.use != FILE:
        return None
    frameworks = {purpose.framework} if purpose.framework else set(facts.frameworks)
    is_asked_for = kind.is_users_own or kind.name in wishes.enabled or facts.decides(kind.variable)
    is_used = kind.frameworks is None or frameworks <= {"cuda"} or frameworks & {*kind.frameworks}
    if not is_used and not is_asked_for:
        return refusal("the framework does not use it; name it in `enable` if yours does", False)
    if kind.variable and kind.scope == kinds.IMAGE and not purpose.pinned:
        return refusal(_BY_DIGEST)
    if facts.container.env.get(kind.variable, "") is None:
        return refusal(f"{kind.variable} gets its value from elsewhere; mount that folder yourself")
    if kind.flag and kind.variable in facts.container.env:
        return refusal(f"your {kind.variable} would be frozen; add {kind.flag} to it yourself")
    return None


def _needs_user_name(facts: Facts) -> bool:
    """Triton and Inductor crash on a uid that has no name, unless a variable gives it one."""
    return not (
        facts.account.name
        or covering("/etc/passwd", facts.container.mounts)
        or any(facts.decides(name) for name in ("LOGNAME", "USER", "LNAME", "USERNAME"))
    )
