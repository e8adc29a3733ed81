"""The one plan: facts in, mounts and environment out. Every command applies this."""

from collections.abc import Sequence

from warmcontainer.planner import kinds, places, safety
from warmcontainer.planner.container import clean_path, covering, is_within
from warmcontainer.planner.driver_settings import driver_warnings
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import cache_name, part_for
from warmcontainer.planner.kind import Kind, Scope
from warmcontainer.planner.kinds import AOTAUTOGRAD, BYTECODE, CUDA, INDUCTOR, TRITON
from warmcontainer.planner.places import Choice
from warmcontainer.planner.records import CachePlan, LeftOut, PlanOptions, Purpose, Slot, Use

_BY_DIGEST = "it is kept only for an image named by digest"
_MIXES = (
    "the image is not known to have PyTorch 2.8 or later, and an older Triton can crash in a "
    "rolling update to another Python; name the image by digest, or add --warm-enable triton"
)
NO_JIT = {"CUDA_DISABLE_PTX_JIT": "1"}


def make_plan(facts: Facts, options: PlanOptions, purpose: Purpose) -> CachePlan:
    """Decide on each kind, and gather the mounts, variables and warnings of all of them."""
    choices = [(kind, _decide(kind, facts, options, purpose)) for kind in options.kinds]
    choices = _with_autograd(choices, facts, options, purpose)
    slots: dict[str, Slot] = {}
    environment: dict[str, str] = {}
    warnings = list(driver_warnings(facts.env)) if CUDA in options.kinds else []
    left_out, throwaway = [], []
    for kind, choice in choices:
        if slot := choice.slot:
            slots.setdefault(slot.path, slot)
            named = {name: f"{slot.path}/{folder}" for name, folder in kind.subfolders.items()}
            environment |= {name: path for name, path in named.items() if not facts.decides(name)}
        elif choice.reason or choice.warning:
            reason = choice.reason or "see the warning"
            left_out.append(LeftOut(kind.name, reason, choice.matters, choice.is_hint))
        if choice.value is not None:
            environment[kind.variable] = choice.value
        if choice.warning and choice.warning not in warnings:
            warnings.append(choice.warning)
        if choice.in_use:
            environment |= {k: v for k, v in kind.settings.items() if not facts.decides(k)}
        if choice.throwaway and purpose.nonce:
            part = part_for(Scope.IMAGE, facts, False, kind.name, line=purpose.nonce)
            slots[choice.throwaway] = Slot(Kind(kind.name, "", Scope.IMAGE), part, choice.throwaway)
        elif choice.throwaway and purpose.use != Use.BAKE:
            throwaway.append(choice.throwaway)
    if _needs_user_name(facts):
        environment["USER"] = f"uid{facts.account.uid}"
    elif purpose.use == Use.BAKE and not (facts.decides("USER") or facts.decides("LOGNAME")):
        # The image may later run under a uid that it has no name for.
        environment["USER"] = facts.account.name
    plan = CachePlan(
        cache_name(facts, options.name),
        tuple(slots.values()),
        environment,
        tuple(warnings),
        tuple(left_out),
        NO_JIT if options.strict else {},
        tuple(throwaway),
    )
    return plan if purpose.use == Use.BAKE else _clear_of_other_folders(plan, facts, options)


def _decide(kind: Kind, facts: Facts, options: PlanOptions, purpose: Purpose) -> Choice:
    """Decide whether one kind is on, and if so, where it goes."""
    why_off = "" if kind.name in options.enabled else safety.why_off(kind, facts)
    if why_off:
        return _switch_off(kind, facts, why_off)
    if refusal := _refuse(kind, facts, options, purpose):
        return refusal
    if kind == BYTECODE:
        return places.for_bytecode(facts, options, purpose)
    choice = places.choose(kind, facts, options, purpose)
    is_per_build = choice.slot and choice.slot.part.scope in kinds.PER_BUILD
    if is_per_build and purpose.use == Use.FILE and not purpose.pinned:
        return Choice(reason=_BY_DIGEST, matters=True)
    is_at_risk = kind == TRITON and purpose.overlaps_builds and kind.name not in options.enabled
    if choice.slot and is_at_risk and safety.may_mix_triton_helpers(facts):
        # Without the variable, Inductor would keep Triton's files in its own folder.
        return Choice(value=choice.value, reason=_MIXES, matters=True, throwaway=choice.slot.path)
    if choice.slot and kind.name in facts.damaged:
        warning = (
            f"the {kind.name} cache has a cut-off file that another container may be writing, "
            "so this one starts without that cache"
        )
        return Choice(value=choice.value, warning=warning, throwaway=choice.slot.path)
    return choice


def _switch_off(kind: Kind, facts: Facts, why: str) -> Choice:
    """Return the choice for a kind that is off. The library then caches as under plain Docker."""
    is_used = safety.shows_use(kind, facts) and not _is_in_users_mount(kind, facts)
    reason = f"{why}; --warm-enable {kind.name} keeps it"
    choice = Choice(in_use=False, reason=reason, is_hint=True, matters=is_used)
    if places.is_outdated(kind, facts):
        # The image's variable leads to entries that were baked in before its code changed.
        return choice._replace(value=places.value_for(kind, facts), throwaway=kind.path)
    return choice


def _is_in_users_mount(kind: Kind, facts: Facts) -> bool:
    """Return whether the kind's variable points into a mount of the user's."""
    own = places.own_path(kind, facts)
    return bool(own and facts.mount_over(own))


def _with_autograd(
    choices: Sequence[tuple[Kind, Choice]], facts: Facts, options: PlanOptions, purpose: Purpose
) -> list[tuple[Kind, Choice]]:
    """Give AOTAutograd's folder a mount of its own, wherever we make Inductor's folder last."""
    by_kind = {kind.name: choice for kind, choice in choices}
    others = [(kind, choice) for kind, choice in choices if kind != AOTAUTOGRAD]
    inductor = by_kind.get(INDUCTOR.name, Choice())
    folder = inductor.slot.path if inductor.slot else inductor.value
    if not folder or INDUCTOR not in options.kinds or purpose.use == Use.BAKE:
        return others
    path = f"{folder}/{AOTAUTOGRAD.name}"
    choice = by_kind.get(AOTAUTOGRAD.name, Choice(in_use=False))
    if any(mount.target == path for mount in facts.container.mounts):
        return others
    if choice.in_use:
        choice = places.for_autograd(path, facts, options)
    else:
        choice = choice._replace(value=None, throwaway=path)
    return [*others, (AOTAUTOGRAD, choice)]


def _refuse(kind: Kind, facts: Facts, options: PlanOptions, purpose: Purpose) -> Choice | None:
    """Return why a kind cannot serve this purpose wherever its folder is, or None if it can."""

    def refusal(reason: str, matters: bool = True) -> Choice:
        return Choice(in_use=False, reason=reason, matters=matters)

    # The driver takes a failed write in its stride, and executes nothing from its folder.
    is_spared = kind == CUDA or (kind.scope == Scope.DOWNLOADS and not facts.store_is_full)
    if facts.store_problem and not is_spared and purpose.use == Use.START:
        return Choice(in_use=False, warning=facts.store_problem)
    has_folder = kind.variable or kind.own_folder or kind == AOTAUTOGRAD
    if purpose.outlives_build and has_folder and kind.scope in kinds.PER_BUILD:
        reason = "it is kept per build, and `develop` lets Compose change that"
        return refusal(reason, kind.name in options.enabled or safety.shows_use(kind, facts))
    if kind.needs and not kinds.is_safe(kind, facts.frameworks):
        return refusal("the image is not known to have a TensorFlow that accepts it", False)
    if kind.needs and safety.mount_over_packages(facts):
        return refusal("your mounts may hold an older TensorFlow; keep packages in the image")
    if purpose.use == Use.BAKE and kind.scope == Scope.DOWNLOADS:
        return refusal("downloads may be private or licensed; copy them in yourself")
    if purpose.use == Use.BAKE and kind.is_bound_to_hardware and not purpose.same_hardware:
        return refusal("it can crash on another CPU or GPU model; add --same-hardware")
    if purpose.use != Use.FILE:
        return None
    frameworks = {purpose.framework} if purpose.framework else set(facts.frameworks)
    is_asked_for = kind.is_users_own or kind.name in options.enabled or facts.decides(kind.variable)
    is_used = kind.frameworks is None or frameworks <= {"cuda"} or frameworks & {*kind.frameworks}
    is_asked_for |= facts.container.asks_for_amd and kind.name.startswith("miopen")
    if not is_used and not is_asked_for:
        return refusal("the framework does not use it; name it in `enable` if yours does", False)
    if kind == INDUCTOR and not purpose.can_mount and AOTAUTOGRAD.name not in options.enabled:
        return refusal(
            "a volume would also keep its AOTAutograd folder, which does not notice changed "
            f"code; --warm-enable {AOTAUTOGRAD.name} keeps both"
        )
    if has_folder and kind.scope in kinds.PER_BUILD and not purpose.pinned:
        return refusal(_BY_DIGEST, kind.name in options.enabled or safety.shows_use(kind, facts))
    if facts.container.env.get(kind.variable, "") is None:
        return refusal(f"{kind.variable} gets its value from elsewhere; mount that folder yourself")
    if kind.flag and kind.variable in facts.container.env:
        return refusal(f"your {kind.variable} would be frozen; add {kind.flag} to it yourself")
    return None


def _clear_of_other_folders(plan: CachePlan, facts: Facts, options: PlanOptions) -> CachePlan:
    """Mount kinds one by one where a scope's mount would cover the folder of a kind that is off.

    A baked image names such folders. The mount would hide their files, and keep what is written.
    """
    planned = {*(slot.path for slot in plan.slots), *plan.throwaway}
    variables = {"PYTHONPYCACHEPREFIX", *(kind.variable for kind in kinds.KINDS if not kind.flag)}
    values = (facts.env.get(name) for name in variables if name not in plan.environment)
    others = {clean_path(value, facts.workdir) for value in values if value} - planned

    def apart(slot: Slot) -> Slot:
        if slot.part.kind or not any(is_within(path, slot.mount_target) for path in others):
            return slot
        part = part_for(slot.part.scope, facts, bool(options.name), slot.kind.name, path=slot.path)
        return slot._replace(part=part, former=())

    return plan._replace(slots=tuple(map(apart, plan.slots)))


def _needs_user_name(facts: Facts) -> bool:
    """Return whether the uid has no name.

    Triton and Inductor then crash, unless a variable gives one.
    """
    return not (
        facts.account.name
        or covering("/etc/passwd", facts.container.mounts)
        or any(facts.decides(name) for name in ("LOGNAME", "USER", "LNAME", "USERNAME"))
    )
