"""Undo what earlier containers did to a cache that would fail or hang the next one."""

import contextlib
import os
import stat
import time

from warmcontainer.engine import cache_users
from warmcontainer.prepare.plan_container import Planned
from warmcontainer.store import leftovers
from warmcontainer.store.root import read_json, write_json
from warmcontainer.system import tree


def clear_leftovers(planned: Planned) -> bool:
    """Remove what killed containers left. False if that must wait until the cache is idle."""
    cache, is_clean = planned.cache, True
    for slot in planned.plan.slots:
        find = leftovers.FINDERS.get(slot.kind.leftovers)
        if find is None:
            continue
        stamp_path = os.path.join(cache.part_path(slot.part), f"checked-{slot.kind.name}.json")
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            tree.folder(cache.data_path(slot.part), slot.subfolder) as fd,
        ):
            if not os.listdir(fd):
                continue
            stamp, started = read_json(stamp_path), time.time()
            since = stamp if isinstance(stamp, float) else 0
            if find(fd, since):
                with cache_users.exclusively(planned.setup.engine, cache) as idle:
                    if not idle:
                        is_clean = False
                        continue
                    for path in find(fd, since):
                        parent, _, name = path.rpartition("/")
                        with tree.folder(fd, parent) as parent_fd:
                            os.unlink(name, dir_fd=parent_fd)
            write_json(stamp_path, started - 0.05)  # File times lag the clock by a tick.
    return is_clean


def open_roots_files(planned: Planned) -> None:
    """A root `docker exec` may have left entries that the container's own user cannot read.

    Raises PermissionError if they are shut to us too.
    """
    if planned.facts.account.uid == "0":
        return
    roots = {0, os.geteuid() if planned.info.rootless else 0}
    for part in planned.plan.mounts.values():
        stamp_path = os.path.join(planned.cache.part_path(part), "checked-owners.json")
        stamp, started = read_json(stamp_path), time.time()
        with tree.folder(planned.cache.data_path(part)) as fd:
            _open_below(fd, roots, stamp if isinstance(stamp, float) else 0, tree.MAX_DEPTH)
        write_json(stamp_path, started - 0.05)


def _open_below(fd: int, roots: set[int], since: float, depth: int) -> None:
    """Files are looked at only in folders that have changed."""
    has_changed = os.fstat(fd).st_ctime > since
    with os.scandir(fd) as found:
        entries = [entry for entry in found if has_changed or entry.is_dir(follow_symlinks=False)]
    for entry in entries if depth else ():
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(entry.name, dir_fd=fd)
            if stat.S_ISDIR(status.st_mode) and (status.st_uid in roots or status.st_mode & 0o005):
                with tree.folder(fd, entry.name) as child:
                    if status.st_uid in roots and status.st_mode & 0o007 != 0o007:
                        tree.open_to_all(child)
                    _open_below(child, roots, since, depth - 1)
            elif (
                stat.S_ISREG(status.st_mode) and status.st_uid in roots and ~status.st_mode & 0o006
            ):
                with tree.open_file(fd, entry.name) as file:
                    os.fchmod(file.fileno(), 0o777 if status.st_mode & 0o100 else 0o666)
