"""Where one kind's folder goes, given what the image and the user have decided."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from warmcontainer.planner import kinds, legacy_keys, safety
from warmcontainer.planner.container import clean_path, is_within
from warmcontainer.planner.facts import Facts, Shipped
from warmcontainer.planner.keys import Part, part_for
from warmcontainer.planner.kind import ROOT, Kind, Safety, Scope
from warmcontainer.planner.kinds import AOTAUTOGRAD, BYTECODE
from warmcontainer.planner.records import HOOK_PYCACHE, PlanOptions, Purpose, Slot, Use

# A variable may name one of these, but a lasting mount there would change the whole container.
_SHARED_FOLDERS = re.compile(
    r"/(tmp|var|var/(tmp|cache|lib|log|run)|run|home|root|opt|srv|mnt|etc|usr|usr/\w+|s?bin|lib\w*"
    r"|(dev|proc|sys)(/.*)?)?"
)
BY_HAND = "it is in a mount of your own"


class Choice(NamedTuple):
    """What the plan does about one kind."""

    slot: Slot | None = None
    value: str | None = None
    """What to set the kind's variable to."""
    warning: str = ""
    in_use: bool = True
    reason: str = ""
    """Why there is no slot, where no warning says so."""
    matters: bool = False
    is_hint: bool = False
    throwaway: str = ""
    """A folder that must start empty, and end with the container."""


def paths_to_probe(facts: Facts, wanted: Iterable[Kind]) -> dict[str, bool]:
    """Return the image's paths that the plan depends on, and whether to look at all of each."""
    paths = {ROOT: False} | {mount.target: False for mount in facts.container.mounts}
    paths[BYTECODE.path] = False
    for kind in wanted:
        own = own_path(kind, facts)
        if own and own != kind.path:
            paths[own] = not facts.mount_over(own) and not _is_shared(own, facts)
        if kind.variable:
            for path in filter(None, (kind.path, default_place(kind, facts))):
                paths.setdefault(path, False)
    return paths


def choose(kind: Kind, facts: Facts, options: PlanOptions, purpose: Purpose) -> Choice:
    """Decide where a kind that is on goes: to our folder, to the user's own, or nowhere."""
    own = own_path(kind, facts)
    if kind.own_folder and own:
        if facts.mount_over(own):
            return Choice(reason=BY_HAND)
        return _at_own_path(kind, facts, options, own)
    if not kind.variable:
        return Choice()
    if own is None or own == kind.path or is_outdated(kind, facts):
        return _at_our_path(kind, facts, options, own)
    if not own:
        return Choice(in_use=False, reason=f"your {kind.variable} names no folder; remove it")
    if mount := facts.mount_over(own):
        if mount.source and not mount.read_only:
            return Choice(reason=BY_HAND)
        problem = "is read-only" if mount.read_only else "ends with the container"
        return Choice(
            warning=f"{kind.variable} points into your mount at {mount.target}, which {problem}, "
            f"so the {kind.name} cache is lost"
        )
    # A mount there could not be removed, made or given another mode, and its parents would be
    # root's. So it takes the user's word, or a file that they can read first.
    if purpose.use == Use.FILE or (kind.name in options.enabled and not kind.opt_in):
        return _at_own_path(kind, facts, options, own)
    way = f"remove {kind.variable}, or name the kind in `enable` to have a mount at {own}"
    if kind.is_relocatable and kind.variable in facts.container.env:
        return Choice(warning=f"the driver's cache at {own} ends with the container; {way}")
    if not kind.is_relocatable and (kind.variable in facts.container.env or own in facts.shipped):
        return Choice(reason=f"you or the image have chosen its folder; {way}", matters=True)
    return _at_our_path(kind, facts, options, own)


def for_autograd(path: str, facts: Facts, options: PlanOptions) -> Choice:
    """Return the slot of an enabled AOTAutograd cache, at `path` inside Inductor's folder."""
    part = _part(AOTAUTOGRAD, AOTAUTOGRAD.scope, path, facts, options)
    former = legacy_keys.at_our_path(AOTAUTOGRAD, facts, bool(options.name), is_enabled=True)
    return Choice(Slot(AOTAUTOGRAD, part, path, former=() if facts.sources else tuple(former)))


def for_bytecode(facts: Facts, options: PlanOptions, purpose: Purpose) -> Choice:
    """Return the slot of the bytecode cache, or why there is none.

    Python finds the cache through a module that is mounted in its standard library. That module
    also keeps Inductor's precompiled headers, so PyTorch images get it whatever they ship.
    """
    hook = facts.bytecode_hook
    if (purpose.use == Use.FILE and not purpose.seeds_bytecode) or facts.machine.remote:
        return Choice(reason="it is kept only on this host, in baked images, and in seeded pods")
    if not hook or BYTECODE.path in facts.shipped:
        return Choice(reason="it needs Python 3.8 or later, and an image that has none baked in")
    if not facts.may_lack_bytecode and "pytorch" not in facts.frameworks:
        return Choice(reason="the image ships its own")
    if mount := facts.mount_over(hook) or facts.mount_over(BYTECODE.path):
        return Choice(reason=f"your mount at {mount.target} is in its way")
    # Every build and user with this Python shares it, since an entry is named by its source.
    key = (("path", BYTECODE.path), ("tag", "" if options.name else facts.python))
    slot = Slot(BYTECODE, Part(BYTECODE.scope, key, BYTECODE.name), BYTECODE.path, hook=hook)
    return Choice(slot, throwaway="" if purpose.use == Use.FILE else HOOK_PYCACHE)


def is_outdated(kind: Kind, facts: Facts) -> bool:
    """Return whether a later layer may have changed the code behind a kind's baked entries."""
    is_as_baked = kind.variable not in facts.container.env
    return kind.safety is not Safety.CHECKED and is_as_baked and kind.name in facts.outdated_bakes


def _part(kind: Kind, scope: Scope, path: str, facts: Facts, options: PlanOptions) -> Part:
    """Return a kind's part.

    Most kinds share their scope's; one with another path or key has its own.
    """
    named = bool(options.name)
    if kind.is_relocatable:
        return part_for(scope, facts, named, kind.name)
    sources = ""
    if safety.why_off(kind, facts):
        # What a packaged kind made of the user's code must not serve the runs that have it on.
        sources = facts.sources or ("none" if kind.safety is Safety.PACKAGED else "")
    if sources or kind.fixed_path or path != kind.path:
        return part_for(scope, facts, named, kind.name, path=path, sources=sources)
    return part_for(scope, facts, named)


def _at_own_path(kind: Kind, facts: Facts, options: PlanOptions, own: str) -> Choice:
    """Mount the cache at the folder that the user's or the image's variable names."""
    shipped = facts.shipped.get(own)
    foreign = shipped == Shipped.NOT_A_CACHE or (
        kind.is_relocatable and shipped not in (None, Shipped.DRIVER_ENTRIES)
    )
    if foreign or _is_shared(own, facts) or not facts.real(own):
        return Choice(
            warning=f"{kind.variable or f'the kind {kind.name}'} points at {own}, which holds more "
            "than a cache and so is not kept; give the cache a folder of its own"
            + (", or remove the variable" if kind.variable else "")
        )
    # A copy of the image's files must not outlive that image.
    is_bound = shipped and not kind.is_relocatable and kind.scope not in kinds.PER_BUILD
    scope = Scope.IMAGE if is_bound else kind.scope
    part = _part(kind, scope, own, facts, options)
    former = legacy_keys.rekeyed(part, facts, bool(options.name))
    return Choice(Slot(kind, part, own, own if shipped else "", tuple(former)))


def _at_our_path(kind: Kind, facts: Facts, options: PlanOptions, own: str | None) -> Choice:
    """Mount the cache below our own folder, unless that would hide or replace the user's."""
    place, named = own or default_place(kind, facts), bool(options.name)
    if own is None and place:
        mount = facts.mount_over(place)
        # TMPDIR says where scratch files go, and the other variables where caches do.
        is_chosen = _fallback_in_use(kind, facts) not in ("", "TMPDIR")
        is_filled = is_chosen or place in facts.filled_by_user
        is_theirs = mount and (mount.target == facts.real(place) or is_filled)
        if mount and mount.source and is_theirs and not mount.read_only:
            return Choice(reason=BY_HAND)
        if not kind.is_relocatable and place in facts.shipped and not mount:
            return Choice(reason="moving it would hide the one that the image ships; remove that")
    value = None if own == kind.path else value_for(kind, facts)
    mount = facts.mount_over(kind.path)
    if mount and is_within(mount.target, ROOT) and not mount.read_only:
        return Choice(value=value, reason=BY_HAND)
    if mount and (mount.source or mount.read_only):
        what = "is read-only" if mount.read_only else "would gain folders of ours"
        warning = f"your mount at {mount.target} {what}, so no cache below it can be kept"
        return Choice(warning=warning, in_use=False)
    if not facts.real(ROOT) or facts.shipped.get(kind.path) == Shipped.NOT_A_CACHE:
        return Choice(warning=f"the image has a file in the way of {ROOT}", in_use=False)
    # Driver entries do not depend on their path, so those at another place can move.
    sources = [kind.path]
    if kind.is_relocatable and facts.shipped.get(place) == Shipped.DRIVER_ENTRIES:
        sources.append(place)
    seed = next((path for path in sources if path in facts.shipped), "")
    if is_outdated(kind, facts):
        seed = ""
    part, former = _part(kind, kind.scope, kind.path, facts, options), []
    if not part.field("sources"):
        is_enabled = kind.name in options.enabled and not facts.sources
        former = legacy_keys.at_our_path(kind, facts, named, is_enabled=is_enabled)
        if own and value and not kind.is_relocatable and not is_outdated(kind, facts):
            former += legacy_keys.at_own_path(kind, facts, named, own)
    return Choice(Slot(kind, part, kind.path, seed, tuple(set(former) - {part})), value)


def own_path(kind: Kind, facts: Facts) -> str | None:
    """Return the folder that the kind's variable names: None if it is unset, empty if it is no
    folder.
    """
    if kind.own_folder:
        return clean_path(re.sub("^~", lambda _: _home(facts), kind.own_folder))
    if not facts.decides(kind.variable):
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


def value_for(kind: Kind, facts: Facts) -> str:
    """Return the value that points the kind's variable at our folder. Other flags in it stay."""
    if not kind.flag:
        return kind.path
    others = re.sub(rf"\s*{kind.flag}=\S*", "", facts.env.get(kind.variable, ""))
    return f"{others} {kind.flag}={kind.path}".lstrip()


def default_place(kind: Kind, facts: Facts) -> str:
    """Return the folder in which the library caches if nobody tells it otherwise."""
    if variable := _fallback_in_use(kind, facts):
        below = kind.fallbacks[variable].format(user=facts.account.name)
        return clean_path(f"{facts.env[variable]}/{below}", facts.workdir)
    place = kind.default_place.format(home=_home(facts), user=facts.account.name)
    return clean_path(place) if place else ""


def _fallback_in_use(kind: Kind, facts: Facts) -> str:
    """Return the variable, such as XDG_CACHE_HOME, that moves the library's default folder."""
    env = facts.env if kind.fallbacks else {}
    return next((variable for variable in kind.fallbacks if env.get(variable)), "")


def _home(facts: Facts) -> str:
    return facts.env.get("HOME") or facts.account.home


def _is_shared(path: str, facts: Facts) -> bool:
    """Return whether the folder holds more than a cache, as `/tmp` or a home does."""
    homes = (facts.workdir, _home(facts), ROOT)
    return bool(_SHARED_FOLDERS.fullmatch(path)) or any(is_within(home, path) for home in homes)
