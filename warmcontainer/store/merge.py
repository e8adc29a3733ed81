"""Merge files into a cache, never in place of an entry.

One rename hands them over. From then on whichever command comes next finishes the merge, should
this one be killed.
"""

import contextlib
import errno
import os
import stat

from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.records import Slot
from warmcontainer.store import bytecode_part, driver_cache, origins
from warmcontainer.store.cache_folder import DESCRIPTION, FILLS, WAITING, CacheFolder
from warmcontainer.system import locks, tree
from warmcontainer.system.small_files import read_json


def hand_over(cache: CacheFolder, unpacked: str) -> None:
    """Give the cache a folder of unpacked parts to merge.

    Call it with the cache held, and `finish` afterwards.
    """
    with locks.holding(_lock_path(cache)):
        _merge_waiting(cache)
        os.rename(unpacked, os.path.join(cache.path, WAITING))


def finish(cache: CacheFolder) -> None:
    """Merge what was handed over, if anything. Call it with the cache held."""
    if os.path.isdir(os.path.join(cache.path, WAITING)):
        with locks.holding(_lock_path(cache)):
            _merge_waiting(cache)


def _lock_path(cache: CacheFolder) -> str:
    return os.path.join(cache.path, f"{WAITING}.lock")


def _merge_waiting(cache: CacheFolder) -> None:
    """Move each part that was handed over into the cache. This is safe to repeat from any point."""
    waiting = os.path.join(cache.path, WAITING)
    if not os.path.isdir(waiting):
        return
    cache.log(FILLS)
    for name in os.listdir(waiting):
        source = os.path.join(waiting, name)
        try:
            part = Part.from_json(read_json(os.path.join(source, DESCRIPTION)))
        except ValueError:
            continue  # It was merged, and the clearing up was cut short.
        cache.prepare(part)
        cache.mark_used([part])
        with (
            tree.folder(source, "data", create=True) as source_fd,
            tree.folder(cache.data_path(part)) as target_fd,
        ):
            if public := origins.read(source):
                origins.add(cache, part, public)
            move_entries(source_fd, target_fd)
            if part.scope == Scope.DRIVER:
                driver_cache.rebuild_index(target_fd, waiting)
        bytecode_part.forget_matches(cache.part_path(part))
    tree.remove(waiting)


def take_in(cache: CacheFolder, former: Part, slot: Slot) -> None:
    """Move one kind's entries from the part where an earlier release kept them."""
    subfolder = "" if former.kind else slot.kind.name
    with (
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        tree.folder(cache.data_path(former), subfolder) as old,
        tree.folder(cache.data_path(slot.part), slot.subfolder) as new,
    ):
        move_entries(old, new)


def move_entries(source_fd: int, target_fd: int) -> None:
    """Move in each file and folder that the target lacks.

    A folder that the cache lacks moves in whole, so an entry of several files is whole.
    """
    with os.scandir(source_fd) as found:
        entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in found]
    for name, is_folder in entries:
        try:
            mode = os.lstat(name, dir_fd=target_fd).st_mode
        except FileNotFoundError:
            mode = 0
        if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
            if mode:  # A link or a FIFO that a container left.
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=target_fd)
            try:
                os.rename(name, name, src_dir_fd=source_fd, dst_dir_fd=target_fd)
                continue
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EISDIR, errno.ENOTDIR):
                    raise
                # A running container got there first.
                mode = stat.S_IFREG if error.errno == errno.ENOTDIR else stat.S_IFDIR
        if is_folder and stat.S_ISDIR(mode):
            with (
                tree.folder(source_fd, name) as source_child,
                tree.folder(target_fd, name, create=True) as target_child,
            ):
                move_entries(source_child, target_child)
