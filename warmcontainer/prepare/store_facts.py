"""Find out what a plan needs to know of the store."""

import contextlib
import os

from warmcontainer.planner import kinds
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import part_for
from warmcontainer.planner.kind import Safety
from warmcontainer.planner.kinds import AOTAUTOGRAD, INDUCTOR
from warmcontainer.store import paths
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.text.units import format_size


def with_store(facts: Facts, cache: CacheFolder, named: bool) -> Facts:
    """Return the facts with what the store knows: its limits, and which kinds were
    used.
    """
    signs = signs_of_use(facts, cache, named)
    is_full, is_noexec = paths.limits_of(cache.store.root)
    problem = ""
    if is_full or is_noexec:
        room = format_size(paths.ROOM_BYTES)
        cause = f"has less than {room} free" if is_full else "is mounted noexec"
        problem = (
            f"the store at {cache.store.root} {cause}, so of the compile caches only the "
            "driver's is kept; correct that, or set WARMCONTAINER_HOME to another folder"
        )
    return facts._replace(
        used_before=[name for name, folder in signs.items() if _holds_anything(folder)],
        store_is_full=is_full,
        store_problem=problem,
    )


def signs_of_use(facts: Facts, cache: CacheFolder, named: bool) -> dict[str, str]:
    """Return, for each kind that may be off, the folder whose entries show that it is used."""
    signs = {}
    for kind in kinds.KINDS:
        if kind.safety is not Safety.CHECKED and kind.variable and not kind.opt_in:
            own = {"kind": kind.name, "path": kind.path} if kind.fixed_path else {}
            data = cache.data_path(part_for(kind.scope, facts, named, **own))
            signs[kind.name] = data if own else os.path.join(data, kind.name)
    inductor = cache.data_path(part_for(INDUCTOR.scope, facts, named))
    return signs | {AOTAUTOGRAD.name: os.path.join(inductor, INDUCTOR.name, "fxgraph")}


def _holds_anything(folder: str) -> bool:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False
