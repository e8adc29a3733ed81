"""Record which of a part's files are public. Every other file is private.

A file is public if a private container of `warm` or `bake` wrote it, or if it came in an archive
or a cache image that had no private ones. It stays so for as long as its content is the same.
"""

import json
import os
import zlib
from collections.abc import Mapping, Sequence

from warmcontainer.planner.keys import Part
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import locks, tree
from warmcontainer.system.small_files import read_json, write_atomically

FORMAT_VERSION = 2
RECORD = "origins.json"

Mark = Sequence[int]
"""A file's size, its CRC-32, and its change time, by which most checks need not read it."""


def mark_of(file: tree.File) -> Mark:
    """Read a file, and return its mark."""
    checksum = 0
    with tree.open_file(file.folder_fd, file.name) as opened:
        while chunk := opened.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return [file.status.st_size, checksum, file.status.st_ctime_ns]


def fits(mark: Mark | None, file: tree.File) -> bool:
    """Return whether a file has the content that a mark was made of."""
    if mark is None or mark[0] != file.status.st_size:
        return False
    return mark[2] == file.status.st_ctime_ns or mark[1] == mark_of(file)[1]


def read(folder: str) -> dict[str, Mark]:
    """Return the mark of each public file of the part in `folder`, by its path below `data`.

    Format 1 went by what a container's line showed, so nothing is public by it.
    """
    match read_json(os.path.join(folder, RECORD)):
        case {"format": 2, "public": dict(public)}:
            return {path: mark for path, mark in public.items() if _is_a_mark(mark)}
    return {}


def _is_a_mark(value: object) -> bool:
    return isinstance(value, list) and len(value) == 3


def write(folder: str, marks: Mapping[str, Mark]) -> None:
    record = {"format": FORMAT_VERSION, "public": marks}
    write_atomically(os.path.join(folder, RECORD), json.dumps(record).encode())


def add(cache: CacheFolder, part: Part, marks: Mapping[str, Mark]) -> None:
    """Record files that are about to move into the part. A file that is there keeps its mark."""
    folder, data_path = cache.part_path(part), cache.data_path(part)
    with locks.holding(os.path.join(folder, "origins.lock")):
        known = read(folder).items()
        kept = {path: mark for path, mark in known if os.path.lexists(f"{data_path}/{path}")}
        write(folder, {**marks, **kept})
