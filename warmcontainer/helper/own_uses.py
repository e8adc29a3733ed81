"""Which of a container's lasting files a snapshot depends on, and whether they are still so.

A container that is started again has what it wrote before, in its layer and its anonymous volumes.
All of this runs in the container's mount namespace.
"""

import contextlib
import os
import stat
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from warmcontainer.helper.format import Folder, OwnUses
from warmcontainer.helper.system_calls import Use

_BYTECODE = "__pycache__"
"""Python makes this beside any module that it imports later."""


class Recorder:
    """Notes the uses of a start."""

    def __init__(self) -> None:
        self._sought: set[str] = set()
        self._written: set[str] = set()
        self._listed: set[str] = set()

    def note(self, path: str, use: Use, flags: int) -> None:
        only_writes = use == Use.OPEN and flags & os.O_ACCMODE == os.O_WRONLY
        is_write = only_writes or use in (Use.WRITE, Use.REPLACE)
        (self._written if is_write else self._sought).add(path)
        if use == Use.LIST:
            self._listed.add(path)

    def summary(self) -> OwnUses:
        folders: dict[str, Folder] = {}

        def folder(path: str) -> Folder:
            if path not in folders:
                names = sorted(os.listdir(path)) if path in self._listed else []
                folders[path] = Folder(_stamp(path), {}, path in self._listed, names)
            return folders[path]

        self._listed = set(filter(os.path.isdir, self._listed))
        for path in sorted(self._sought):
            parent, name = os.path.split(path)
            if name:
                folder(parent).files[name] = _state(path)
            if path in self._listed:
                folder(path)
        return OwnUses(dict(sorted(folders.items())), sorted(self._written - self._sought))


class Layers(NamedTuple):
    """What `first_change` must know of the container's mounts."""

    points: Collection[str]
    is_overlay: Callable[[str], bool]


def first_change(uses: OwnUses, layers: Layers, settled: Collection[str]) -> str:
    """Name one file that the program would not find as it did. Those in `settled` are left out."""
    ignored, untouched = {*settled, *layers.points, *uses.outputs}, set[str]()
    for path, folder in uses.folders.items():
        # An overlay copies a folder up before anything below it changes, which renews its stamp.
        is_below_one = os.path.dirname(path) in untouched and path not in layers.points
        if is_below_one or (
            folder.stamp and folder.stamp == _stamp(path) and layers.is_overlay(path)
        ):
            untouched.add(path)
        elif change := _change_in(path, folder, ignored):
            return change
    return ""


def _change_in(path: str, folder: Folder, ignored: Collection[str]) -> str:
    was: Mapping[str, object] = folder.files
    changed = [name for name in was if was[name] != _state(os.path.join(path, name))]
    if folder.is_listed and os.path.isdir(path):
        changed += set(folder.names).symmetric_difference(os.listdir(path))
    paths = (os.path.join(path, name) for name in sorted(changed) if name != _BYTECODE)
    return next((in_words(each) for each in paths if each not in ignored), "")


def in_words(path: str) -> str:
    return f"the container has changed its file {path}, which the snapshot depends on"


def _stamp(folder: str) -> int:
    with contextlib.suppress(OSError):
        return os.lstat(folder).st_ctime_ns
    return 0


def _state(path: str) -> list[int]:
    """Return what is the same of a file in each new container of an image."""
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        found = [status.st_mode, status.st_uid, status.st_gid]
        if stat.S_ISLNK(status.st_mode):
            return [*found, zlib.crc32(os.fsencode(os.readlink(path)))]
        has_content = stat.S_ISREG(status.st_mode) and status.st_size
        return [*found, status.st_size, status.st_mtime_ns] if has_content else found
    return []
