"""The one plan: facts in, mounts and environment out. Every command applies this."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from warmcontainer.planner import kinds
from warmcontainer.planner.container import clean_path, covering, is_within
from warmcontainer.planner.facts import DRIVER_ENTRIES, NOT_A_CACHE, Facts
from warmcontainer.planner.keys import Part, part_for, split_reference
from warmcontainer.planner.kinds import CUDA, DRIVER_MAX_BYTES, Kind

# A variable may name one of these, but a lasting mount there would change the whole container.
_SHARED_FOLDERS = re.compile(
    r"/(tmp|var|var/(tmp|cache|lib|log|run)|run|home|root|opt|srv|mnt|etc|usr|usr/\w+|s?bin|lib\w*"
    r"|(dev|proc|sys)(/.*)?)?"
)


START, FILE, BAKE = "start", "file", "bake"
_BY_DIGEST = "it is kept only for an image named by digest"
_BY_HAND = "it is in a mount of your own"
NO_JIT = {"CUDA_DISABLE_PTX_JIT": "1"}


class Purpose(NamedTuple):
    """What a plan is for: a container here, a file for hosts that we never see, or an image."""

    use: str = START
    pinned: bool = False
    """Whether a file can only ever start this very image. If not, nothing notices a rebuild."""
    framework: str = ""
    """The one that a file is for, if the user named it. `cuda` stands for any."""
    same_hardware: bool = False


class Wishes(NamedTuple):
    kinds: Sequence[Kind]
    name: str = ""
    """The cache that the user chose. By default the image's repository names it."""
    enabled: Collection[str] = ()
    """The kinds that the user asked for by name."""
    strict: bool = False


class LeftOut(NamedTuple):
    kind: str
    reason: str
    """With the way to keep it."""
    matters: bool = True
    """False if nothing is lost by it, or a warning says so already."""


class Slot(NamedTuple):
    """Where one kind of cache lives."""

    kind: Kind
    part: Part
    path: str
    """In the container."""
    seed: str = ""
    """A folder of the image that is copied in first, so that the mount hides nothing."""

    @property
    def subfolder(self) -> str:
        """Its place below the part's data."""
        return "" if self.part.kind else self.kind.name

    @property
    def mount_target(self) -> str:
        return self.path if self.part.kind else self.path.rpartition("/")[0]


class CachePlan(NamedTuple):
    name: str
    slots: tuple[Slot, ...]
    environment: Mapping[str, str]
    """Only what must be added: the user's own values are not repeated."""
    warnings: tuple[str, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    strict_environment: Mapping[str, str] = {}
    """For the user's own container, and not for a warm-up."""

    def notes(self, *, every: bool) -> list[str]:
        """One line for each reason why caches are left out."""
        found: dict[str, list[str]] = {}
        for kind, reason, matters in self.left_out:
            if matters or every:
                found.setdefault(reason, []).append(kind)
        return [f"left out {', '.join(names)}: {reason}" for reason, names in found.items()]

    @property
    def mounts(self) -> dict[str, Part]:
        """The part to mount, by its path in the container."""
        return {slot.mount_target: slot.part for slot in self.slots}

    @property
    def driver_slot(self) -> Slot | None:
        return next((slot for slot in self.slots if slot.kind == CUDA), None)


class _Choice(NamedTuple):
    slot: Slot | None = None
    value: str | None = None
    """What to set the kind's variable to."""
    warning: str = ""
    in_use: bool = True
    reason: str = ""
    """Why there is no slot, where no warning says so."""
    matters: bool = False


def paths_to_probe(facts: Facts, wanted: Iterable[Kind]) -> dict[str, bool]:
    """The image paths that the plan depends on, and whether each is a user's own choice."""
    paths = {}
    for kind in wanted:
        own = _own_path(kind, facts)
        if own is not None and own != kind.path:
            if own and not covering(own, facts.container.mounts) and not _is_shared(own, facts):
                paths[own] = True
        elif kind.variable:
            paths |= {path: False for path in (kind.path, _default_place(kind, facts)) if path}
    return paths


def make_plan(facts: Facts, wishes: Wishes, purpose: Purpose) -> CachePlan:
    slots: dict[str, Slot] = {}
    environment: dict[str, str] = {}
    warnings, left_out = list(driver_warnings(facts.env)) if CUDA in wishes.kinds else [], []
    may_be_rebuilt = purpose.use == FILE and not purpose.pinned
    for kind in wishes.kinds:
        choice = _refuse(kind, facts, wishes, purpose) or _choose(kind, facts, bool(wishes.name))
        if choice.slot and choice.slot.part.scope == kinds.IMAGE and may_be_rebuilt:
            choice = _Choice(reason=_BY_DIGEST, matters=True)
        if choice.slot:
            slots.setdefault(choice.slot.path, choice.slot)
        elif choice.reason or choice.warning:
            left_out.append(LeftOut(kind.name, choice.reason or "see the warning", choice.matters))
        if choice.value is not None:
            environment[kind.variable] = choice.value
        if choice.warning and choice.warning not in warnings:
            warnings.append(choice.warning)
        if choice.in_use:
            environment |= {k: v for k, v in kind.settings.items() if not _is_decided(k, facts)}
    if _needs_user_name(facts):
        environment["USER"] = f"uid{facts.account.uid}"
    name = wishes.name or split_reference(facts.container.image, facts.image)[0]
    strict = NO_JIT if wishes.strict else {}
    return CachePlan(name, (*slots.values(),), environment, (*warnings,), (*left_out,), strict)


def _refuse(kind: Kind, facts: Facts, wishes: Wishes, purpose: Purpose) -> _Choice | None:
    """Why a kind cannot serve this purpose, wherever its folder is."""

    def refusal(reason: str, matters: bool = True) -> _Choice:
        return _Choice(in_use=False, reason=reason, matters=matters)

    if kind.needs and not kinds.is_safe(kind, facts.frameworks):
        return refusal("the image is not known to have a TensorFlow that accepts it", False)
    if kind.needs and _may_replace_frameworks(facts):
        return refusal("your mounts may hold an older TensorFlow; keep packages in the image")
    if purpose.use == BAKE and kind.scope == kinds.DOWNLOADS:
        return refusal("downloads may be private or licensed; copy them in yourself")
    if purpose.use == BAKE and kind.is_bound_to_hardware and not purpose.same_hardware:
        return refusal("it can crash on another CPU or GPU model; add --same-hardware")
    if purpose.use != FILE:
        return None
    frameworks = {purpose.framework} if purpose.framework else set(facts.frameworks)
    is_asked_for = kind.name in wishes.enabled or _is_decided(kind.variable, facts)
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


def driver_cache_defeat(env: Mapping[str, str]) -> str:
    """The setting that leaves the driver with no cache at all, if there is one."""
    size = env.get("CUDA_CACHE_MAXSIZE", str(DRIVER_MAX_BYTES))
    if env.get("CUDA_CACHE_DISABLE", "0").strip() not in ("", "0"):
        return f"CUDA_CACHE_DISABLE={env['CUDA_CACHE_DISABLE']}"
    return "" if re.fullmatch(r"\s*0*[1-9][0-9]{0,19}\s*", size) else f"CUDA_CACHE_MAXSIZE={size}"


def driver_warnings(env: Mapping[str, str]) -> Iterable[str]:
    remedy = f"remove it or set CUDA_CACHE_MAXSIZE={DRIVER_MAX_BYTES}"
    size = env.get("CUDA_CACHE_MAXSIZE", str(DRIVER_MAX_BYTES))
    if defeat := driver_cache_defeat({**env, "CUDA_CACHE_MAXSIZE": "1"}):
        yield f"{defeat} turns the driver's cache off; add -e CUDA_CACHE_DISABLE=0"
    if defeat := driver_cache_defeat({"CUDA_CACHE_MAXSIZE": size}):
        yield f"{defeat} is not a plain number of bytes, so the driver stores nothing; {remedy}"
    elif int(size) < DRIVER_MAX_BYTES:
        yield f"CUDA_CACHE_MAXSIZE={size} makes the driver evict entries beyond that size; {remedy}"
    if "CUDA_CACHE_MAX_SIZE" in env:
        yield "the driver ignores CUDA_CACHE_MAX_SIZE; the name is CUDA_CACHE_MAXSIZE"


def _choose(kind: Kind, facts: Facts, named: bool) -> _Choice:
    if not kind.variable:
        return _Choice()
    own = _own_path(kind, facts)
    if own is None or own == kind.path:
        return _choose_our_path(kind, facts, named, already_set=own is not None)
    if not own:
        return _Choice(in_use=False, reason=f"your {kind.variable} names no folder; remove it")
    if mount := covering(own, facts.container.mounts):
        problem = "" if mount.source else "which ends with the container"
        problem = "which is read-only" if mount.read_only else problem
        warning = f"{kind.variable} points into your mount at {mount.target}, {problem}"
        warning = f"{warning}, so the {kind.name} cache is lost" if problem else ""
        return _Choice(warning=warning, reason="" if problem else _BY_HAND)
    shipped = facts.shipped.get(own)
    foreign = shipped == NOT_A_CACHE or (kind == CUDA and shipped not in (None, DRIVER_ENTRIES))
    if foreign or _is_shared(own, facts):
        return _Choice(
            warning=f"{kind.variable} points at {own}, which holds more than a cache and so is "
            "not kept; give the cache a folder of its own, or remove the variable"
        )
    if kind == CUDA:
        part = part_for(kind.scope, facts, named, kind.name)
    else:
        # A copy of the image's files must not outlive that image.
        part = part_for(kinds.IMAGE if shipped else kind.scope, facts, named, kind.name, own)
    return _Choice(Slot(kind, part, own, own if shipped else ""))


def _choose_our_path(kind: Kind, facts: Facts, named: bool, already_set: bool) -> _Choice:
    place = _default_place(kind, facts)
    if not already_set and place:
        mount = covering(place, facts.container.mounts)
        if mount and mount.source and not mount.read_only and mount.target == place:
            return _Choice(reason=_BY_HAND)
        if kind != CUDA and place in facts.shipped and not mount:
            return _Choice(reason="moving it would hide the one that the image ships; remove that")
    value = None if already_set else _value_for(kind, facts)
    part = part_for(kind.scope, facts, named, kind.name if kind == CUDA else "")
    # Driver entries do not depend on their path, so those at the default place can move.
    places = (kind.path, place) if kind == CUDA else (kind.path,)
    slot = Slot(kind, part, kind.path, next((p for p in places if p in facts.shipped), ""))
    mount = covering(kind.path, facts.container.mounts)
    if mount and mount.read_only:
        warning = f"your mount at {mount.target} is read-only, so no cache below it can be kept"
        return _Choice(warning=warning, in_use=False)
    if mount and is_within(mount.target, kinds.ROOT):
        return _Choice(value=value, reason=_BY_HAND)
    return _Choice(slot, value)


def _own_path(kind: Kind, facts: Facts) -> str | None:
    """The folder that the user chose: None if they chose nothing, empty if it is no folder."""
    if not _is_decided(kind.variable, facts):
        return None
    value = facts.env.get(kind.variable, "")
    if kind.flag:
        if value.strip() and not value.lstrip().startswith("-"):
            return ""  # XLA takes this for the name of a file of flags.
        match = re.search(rf"{kind.flag}=(\S*)", value)
        if not match:
            return None
        value = match[1].strip("'\"")
    is_folder = value and "://" not in value and not value.startswith("~")
    return clean_path(value, facts.workdir) if is_folder else ""


def _value_for(kind: Kind, facts: Facts) -> str:
    if not kind.flag:
        return kind.path
    return f"{facts.env.get(kind.variable, '')} {kind.flag}={kind.path}".lstrip()


def _default_place(kind: Kind, facts: Facts) -> str:
    home = facts.env.get("HOME") or facts.account.home
    place = kind.default_place.format(home=home, user=facts.account.name)
    return clean_path(place) if place else ""


def _is_decided(variable: str, facts: Facts) -> bool:
    return variable in facts.container.env or variable in facts.image.env


def _is_shared(path: str, facts: Facts) -> bool:
    homes = (facts.workdir, facts.env.get("HOME") or facts.account.home, kinds.ROOT)
    return bool(_SHARED_FOLDERS.fullmatch(path)) or any(is_within(home, path) for home in homes)


def _needs_user_name(facts: Facts) -> bool:
    """Triton and Inductor crash on a uid that has no name, unless a variable gives it one."""
    return not (
        facts.account.name
        or covering("/etc/passwd", facts.container.mounts)
        or any(_is_decided(name, facts) for name in ("LOGNAME", "USER", "LNAME", "USERNAME"))
    )


def _may_replace_frameworks(facts: Facts) -> bool:
    """Whether mounted packages may stand in for the versions that the scan found."""
    mounts = [mount for mount in facts.container.mounts if mount.source]
    searched = f"{facts.env.get('PATH', '')}:{facts.env.get('PYTHONPATH', '')}".split(":")
    return any("-packages" in mount.target for mount in mounts) or any(
        covering(folder, mounts) for folder in searched if folder and "nvidia" not in folder
    )
