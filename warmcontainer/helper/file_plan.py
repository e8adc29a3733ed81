"""Decide which of a snapshot's files to put into a container, so that none of its own is lost.

A file is put back only over what a new container has there. This runs in `Container.inside`.
"""

import os
import stat
from collections.abc import Collection
from typing import NamedTuple

from warmcontainer.helper import own_uses
from warmcontainer.helper.files import Files
from warmcontainer.helper.format import File, FileSet
from warmcontainer.helper.protocol import Cause, Failure

_PIECE_BYTES = 1 << 20
_SECOND_NS = 10**9


class Plan(NamedTuple):
    to_put: FileSet
    kept: list[str]
    """The paths at which the container has something of its own. No undo may touch those."""
    changed_outputs: list[str]


class Planner:
    def __init__(
        self, files: Files, saved: FileSet, originals: FileSet, data_fd: int, version: int
    ) -> None:
        self._files, self._saved, self._data_fd = files, saved, data_fd
        self._originals = {file.path: file for file in originals.files}
        self._absent, self._tick_ns = set(saved.absent), _SECOND_NS if version == 1 else 1

    def plan(self, outputs: Collection[str]) -> Plan:
        """Raises Failure if the container has changed a file that is none of the `outputs`."""
        wanted: dict[str, File | None] = dict.fromkeys(self._saved.absent)
        wanted |= {file.path: file for file in self._saved.files}
        lasting = list(filter(self._files.is_lasting, wanted))
        found = {file.path: file for file in self._files.describe(lasting).files}
        kept, left_alone, changed = [], set(), []
        for path in lasting:
            now, file = found.get(path), wanted[path]
            if self._is_as_new(path, now, file):
                continue
            kept.append(path)
            if now and file and _kind(now) == _kind(file) == stat.S_IFSOCK:
                continue  # It is dead, and CRIU binds it again.
            left_alone.add(path)
            if not self._is_as_saved(now, file):
                if path not in outputs:
                    raise Failure(own_uses.in_words(path), Cause.CONTAINER)
                changed.append(path)
        to_put = self._saved._replace(
            files=[file for file in self._saved.files if file.path not in left_alone],
            absent=[path for path in self._saved.absent if path not in left_alone],
        )
        return Plan(to_put, kept, changed)

    def _is_as_new(self, path: str, now: File | None, file: File | None) -> bool:
        if not self._is_original(now, path):
            return False
        stays_a_folder = file and _kind(file) == stat.S_IFDIR and path not in self._absent
        if not now or _kind(now) != stat.S_IFDIR or stays_a_folder:
            return True
        # The folder is to go, with all that is in it.
        below = self._files.describe(self._files.with_all_below([path])).files
        return all(self._is_original(each, each.path) for each in below)

    def _is_original(self, now: File | None, path: str) -> bool:
        """An image's times are cut to seconds on its way to another host."""
        return _is_same(now, self._originals.get(path), _SECOND_NS)

    def _is_as_saved(self, now: File | None, file: File | None) -> bool:
        """A start afresh will have made the same files again, at another time."""
        if _is_same(now, file, self._tick_ns):
            return True
        if not (now and file):
            return False
        return _is_same(now._replace(mtime_ns=file.mtime_ns), file, 1) and self._has_content(file)

    def _has_content(self, file: File) -> bool:
        if sum(length for _, length, _ in file.pieces) != file.size_bytes:
            return False
        with open(file.path, "rb", 0) as now:
            for offset, length, at in file.pieces:
                for step in range(0, length, _PIECE_BYTES):
                    size = min(_PIECE_BYTES, length - step)
                    saved = os.pread(self._data_fd, size, at + step)
                    if os.pread(now.fileno(), size, offset + step) != saved:
                        return False
        return True


def _is_same(now: File | None, other: File | None, tick_ns: int) -> bool:
    def essence(file: File) -> tuple[object, ...]:
        content = (file.size_bytes, file.mtime_ns // tick_ns) if file.size_bytes else ()
        return file.mode, file.uid, file.gid, file.link, content

    return essence(now) == essence(other) if now and other else now is other


def _kind(file: File) -> int:
    return stat.S_IFMT(file.mode)
