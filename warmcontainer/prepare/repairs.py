"""Undo what earlier containers did to a cache that would fail or hang the next one."""

import contextlib
import functools
import os
import stat
import time
from collections.abc import Callable
from typing import NamedTuple

from warmcontainer.engine import cache_users
from warmcontainer.planner.kinds import BYTECODE
from warmcontainer.planner.records import Slot
from warmcontainer.prepare.planned import Planned
from warmcontainer.store import leftovers
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.watch import Watch
from warmcontainer.system import tree

_LINKING_S = 2
_ABANDONED_S = 300


class Repairs(NamedTuple):
    """What `clear_leftovers` could not put right."""

    are_pending: bool
    """Whether some must wait until the cache is idle."""
    damaged: list[str]
    """The kinds that a container would fail on until then."""


def clear_leftovers(planned: Planned) -> Repairs:
    """Remove what killed containers left."""
    cache, are_pending, damaged = planned.cache, False, []
    for slot in planned.plan.slots:
        find = leftovers.FINDERS.get(slot.kind.leftovers)
        if find is None:
            continue
        watch = leftovers_watch(cache, slot)
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            tree.folder(cache.data_path(slot.part), slot.subfolder) as fd,
        ):
            if watch.is_unchanged(fd):
                continue
            search = functools.partial(find, fd, watch.since)
            if search() and not _remove_if_idle(planned, fd, search):
                are_pending = True
                if slot.kind.leftovers in leftovers.FATAL and _stays_cut(fd, search):
                    damaged.append(slot.kind.name)
                continue
            watch.mark_checked(fd)
    return Repairs(are_pending, damaged)


def leftovers_watch(cache: CacheFolder, slot: Slot) -> Watch:
    """Return the record of when a kind's folder was last searched for leftovers."""
    return Watch(os.path.join(cache.part_path(slot.part), f"watch-{slot.kind.name}.json"))


def _remove_if_idle(planned: Planned, fd: int, search: Callable[[], list[str]]) -> bool:
    """Remove what `search` finds if nothing uses the cache. Return whether that was so."""
    with cache_users.exclusively(planned.setup.engine, planned.cache) as idle:
        if idle:
            _remove(fd, search())
        return bool(idle)


def _stays_cut(fd: int, search: Callable[[], list[str]]) -> bool:
    """Return whether the files are still cut off after a short wait.

    Another container may be writing the files, so only long untouched ones are removed.
    """
    cut, deadline = set(search()), time.monotonic() + _LINKING_S
    with contextlib.suppress(FileNotFoundError):
        if all(os.lstat(path, dir_fd=fd).st_mtime < time.time() - _ABANDONED_S for path in cut):
            _remove(fd, sorted(cut))
            return False
    while cut and time.monotonic() < deadline:
        time.sleep(0.1)
        cut &= set(search())
    return bool(cut)


def _remove(fd: int, paths: list[str]) -> None:
    for path in paths:
        parent, _, name = path.rpartition("/")
        with contextlib.suppress(FileNotFoundError), tree.folder(fd, parent) as parent_fd:
            os.unlink(name, dir_fd=parent_fd)


def open_roots_files(planned: Planned) -> None:
    """Open up the entries that a root `docker exec` left, for the container's own user.

    Raises PermissionError if they are shut to us too.
    """
    if planned.facts.account.uid == "0":
        return
    roots = {0, os.geteuid() if planned.info.rootless else 0}
    for part in planned.plan.mounts.values():
        watch = Watch(os.path.join(planned.cache.part_path(part), "watch-owners.json"))
        with tree.folder(planned.cache.data_path(part)) as fd:
            if part.kind != BYTECODE.name and not watch.is_unchanged(fd):
                _open_below(fd, roots, watch.since, tree.MAX_DEPTH)
                watch.mark_checked(fd)


def _open_below(fd: int, roots: set[int], since: float, depth: int) -> None:
    """Open root's files and folders below `fd` to all.

    Files are looked at only in folders that have changed.
    """
    has_changed = os.fstat(fd).st_ctime > since
    with os.scandir(fd) as found:
        entries = [entry for entry in found if has_changed or entry.is_dir(follow_symlinks=False)]
    for entry in entries if depth else ():
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(entry.name, dir_fd=fd)
            is_open = status.st_mode & 0o006 == 0o006
            if status.st_ctime <= since and tree.has_no_subfolders(status):
                continue
            if stat.S_ISDIR(status.st_mode) and (status.st_uid in roots or status.st_mode & 0o005):
                with tree.folder(fd, entry.name) as child:
                    if status.st_uid in roots and status.st_mode & 0o007 != 0o007:
                        tree.open_to_all(child)
                    _open_below(child, roots, since, depth - 1)
            elif stat.S_ISREG(status.st_mode) and status.st_uid in roots and not is_open:
                with tree.open_file(fd, entry.name) as file:
                    os.fchmod(file.fileno(), 0o777 if status.st_mode & 0o100 else 0o666)
