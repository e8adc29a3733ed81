"""Which of a container's lasting files a snapshot depends on, and whether they are still so.

A container that is started again has what it wrote before, in its layer and its anonymous volumes.
A start may use 200,000 files, so each folder has a record of its own, which is read only if that
folder may have changed. Apart from `write`, this runs in the container's mount namespace.
"""

import contextlib
import json
import os
import stat
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import IO, NamedTuple

from warmcontainer.helper.format import OwnUses
from warmcontainer.helper.system_calls import Use

_BYTECODE = "__pycache__"
"""Python makes this beside any module that it imports later."""


class Folder(NamedTuple):
    """One in which the program has used something."""

    stamp: int
    """Its change time."""
    files: dict[str, list[int]]
    """What the program found under each name that it asked for."""
    names: list[str] | None
    """All that are in it, if the program has listed it."""


class Summary(NamedTuple):
    folders: dict[str, Folder]
    outputs: list[str]
    """The files that it wrote without ever looking for them."""


class Recorder:
    """Notes the uses of a start."""

    def __init__(self) -> None:
        self._sought: set[str] = set()
        self._written: set[str] = set()
        self._listed: set[str] = set()

    def note(self, path: str, use: Use, flags: int) -> None:
        only_writes = use is Use.OPEN and flags & os.O_ACCMODE == os.O_WRONLY
        is_write = only_writes or use in (Use.WRITE, Use.REPLACE)
        (self._written if is_write else self._sought).add(path)
        if use is Use.LIST:
            self._listed.add(path)

    def summary(self) -> Summary:
        listed = filter(os.path.isdir, self._listed)
        folders = {path: Folder(_stamp(path), {}, os.listdir(path)) for path in listed}
        for path in self._sought - {"/"}:
            parent, name = os.path.split(path)
            if parent not in folders:
                folders[parent] = Folder(_stamp(parent), {}, None)
            folders[parent].files[name] = _state(path)
        return Summary(folders, sorted(self._written - self._sought))


def write(file: IO[bytes], summary: Summary, mount_points: Collection[str]) -> OwnUses:
    """Write the folders' records. Each says where those of the folders in it are."""
    places: dict[str, dict[str, list[int]]] = {}
    for path in sorted(summary.folders, reverse=True):
        folder, parent = summary.folders[path], os.path.dirname(path)
        record = json.dumps([folder.files, folder.names, places.pop(path, {})]).encode() + b"\n"
        is_top = path in mount_points or parent not in summary.folders
        places.setdefault("" if is_top else parent, {})[path] = [
            folder.stamp,
            file.tell(),
            len(record),
        ]
        file.write(record)
    return OwnUses(places.get("", {}), summary.outputs)


def first_change(
    uses: OwnUses, records_fd: int, is_on_overlay: Callable[[str], bool], ignored: Collection[str]
) -> str:
    """Name one file that the program would not find as it did, or return nothing."""
    waiting = list(uses.tops.items())
    while waiting:
        path, (stamp, offset, size_bytes) = waiting.pop()
        # An overlay copies a folder up before anything below it changes, which renews its stamp.
        if stamp == _stamp(path) and is_on_overlay(path):
            continue
        files, names, below = json.loads(os.pread(records_fd, size_bytes, offset))
        for name in sorted(_changed_in(path, files, names) - {_BYTECODE}):
            if (changed := os.path.join(path, name)) not in ignored:
                return in_words(changed)
        waiting += below.items()
    return ""


def _changed_in(folder: str, files: Mapping[str, object], names: list[str] | None) -> set[str]:
    changed = {name for name in files if files[name] != _state(os.path.join(folder, name))}
    if names is not None and os.path.isdir(folder):
        changed |= set(names).symmetric_difference(os.listdir(folder))
    return changed


def in_words(path: str) -> str:
    return f"the container has changed its file {path}, which the snapshot depends on"


def _stamp(folder: str) -> int:
    with contextlib.suppress(OSError):
        return os.lstat(folder).st_ctime_ns
    return 0


def _state(path: str) -> list[int]:
    """Return what is the same of a file in each new container of an image."""
    try:
        status = os.lstat(path)
        found = [status.st_mode, status.st_uid, status.st_gid]
        if stat.S_ISLNK(status.st_mode):
            return [*found, zlib.crc32(os.fsencode(os.readlink(path)))]
    except OSError:
        return []
    has_content = stat.S_ISREG(status.st_mode) and status.st_size
    # An image's times are cut to seconds on its way to another host.
    return [*found, status.st_size, status.st_mtime_ns // 10**9] if has_content else found
