"""Find out what a plan needs to know of the store."""

import contextlib
import os

from warmcontainer.planner import kinds, places
from warmcontainer.planner.container import clean_path
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import part_for
from warmcontainer.planner.kinds import AOTAUTOGRAD, INDUCTOR, Safety
from warmcontainer.store import paths
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import tree
from warmcontainer.text.units import format_size

HOOK_RECORD = "hook-path"
"""The last file that templates/bytecode.py writes. It says where the hook belongs."""


def with_store(facts: Facts, cache: CacheFolder, named: bool) -> Facts:
    """Return the facts with what the store knows: its limits, its bytecode, and which kinds were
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
        bytecode_hook=_bytecode_hook(facts, cache),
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


def bytecode_folder(facts: Facts, cache: CacheFolder) -> str:
    return cache.data_path(places.bytecode_part(facts))


def _bytecode_hook(facts: Facts, cache: CacheFolder) -> str:
    """Return where the bytecode cache's hook belongs, or nothing until that cache is filled."""
    with (
        contextlib.suppress(OSError),
        tree.folder(bytecode_folder(facts, cache)) as fd,
        tree.open_file(fd, HOOK_RECORD) as file,
    ):
        path = os.fsdecode(file.read(1024))
        if path == clean_path(path) and path.endswith("/sitecustomize") and path.isprintable():
            return path
    return ""


def _holds_anything(folder: str) -> bool:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False
