"""Tell whether the mounted files that a snapshot depends on have changed.

The host uses this too, to show a snapshot as stale.
"""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from warmcontainer.helper.checksums import identity
from warmcontainer.helper.format import Survey

_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_SMALL_BYTES = 1 << 20
_MOST_NAMES = 1000
PRESENT_VERSION, VERSION = "/..data", re.compile(r"/\.\.\d{4}(_\d\d){5}\.\d+(?=/|$)")
"""The kubelet puts a ConfigMap or Secret in a folder that is named by the time, and links to it.
We take that link for the folder."""


class Compared(NamedTuple):
    change: str
    """Names one file that is not as it was, or is empty."""
    doubtful: dict[str, list[int]]
    """The identity of each file that only its content can show to be the same."""


def compare(
    before: Survey, place_of: Callable[[str], str] = str, ignored: Collection[str] = ()
) -> Compared:
    """Compare all but the content of large files.

    `place_of` says where we find a path of the container's, and is empty if we cannot. The paths
    in `ignored` may be in a folder or not.
    """
    doubtful = {}
    for path, was in before.files.items():
        if not (place := place_of(path)):
            continue
        now = state(place)
        if now == was or (was and now[: len(was)] == was):
            continue
        if path in before.checksums and now[:4] == was[:4]:
            doubtful[path] = now[3:]
        elif now[:3] != was[:3] or digest(place) != before.digests.get(path):
            return Compared(in_words(path, was, now), {})
    unwatched = {*before.outputs, *ignored}
    for folder, listed in before.listings.items():
        if place := place_of(folder):
            found = names(place) or []
            if _is_shortened(listed):
                found = shortened(folder, found, before.outputs)
            if change := change_in_names(folder, listed, found, unwatched):
                return Compared(change, {})
    return Compared("", doubtful)


def change_in_content(before: Survey, checksums: Mapping[str, str]) -> str:
    changed = (path for path in checksums if checksums[path] != before.checksums[path])
    return next((f"the mounted file {path} has changed" for path in changed), "")


def state(path: str) -> list[int]:
    """Return a file's state, as in `Survey.files`."""
    try:
        status = os.stat(path) if path.endswith(PRESENT_VERSION) else os.lstat(path)
    except OSError as error:
        if error.errno in _NOT_THERE:
            return []
        raise
    has_content = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    return [status.st_mode, status.st_uid, status.st_gid, *identity(status) * has_content]


def names(folder: str) -> list[str] | None:
    if not os.path.isdir(folder):
        return None
    return [name for name in os.listdir(folder) if not VERSION.fullmatch(f"/{name}")]


def digest(path: str) -> str:
    """Return the digest of a link or a small file. It is empty for anything else."""
    if os.path.islink(path):
        return _hash(os.fsencode(os.readlink(path)))
    if not os.path.isfile(path) or os.path.getsize(path) > _SMALL_BYTES:
        return ""
    with open(path, "rb") as file:
        return _hash(file.read(_SMALL_BYTES))


def shortened(folder: str, found: Iterable[str], outputs: Collection[str]) -> list[str]:
    """Return a folder's names as a survey keeps them: many become a slash and their digest."""
    kept = sorted(set(found) - _names_in(folder, outputs))
    return kept if len(kept) <= _MOST_NAMES else ["/" + _hash(os.fsencode("/".join(kept)))]


def change_in_names(folder: str, was: list[str], now: list[str], ignored: Iterable[str]) -> str:
    if not (differing := set(was).symmetric_difference(now) - _names_in(folder, ignored)):
        return ""
    if _is_shortened(was):
        return f"the mounted folder {folder} has other files"
    name = min(differing)
    return f"the mounted file {folder}/{name} {'is gone' if name in was else 'is new'}"


def in_words(path: str, was: list[int], now: list[int]) -> str:
    change = "is gone" if not now else "has changed" if was else "is new"
    if was and now and was[:3] != now[:3]:
        then, today = (f"{stat.filemode(each[0])} {each[1]}:{each[2]}" for each in (was, now))
        change += f" its mode or owner ({then} then, {today} now)"
    return f"the mounted file {path} {change}"


def _is_shortened(listed: list[str]) -> bool:
    return any(name.startswith("/") for name in listed[:1])


def _names_in(folder: str, paths: Iterable[str]) -> set[str]:
    return {name for parent, name in map(os.path.split, paths) if parent == folder}


def _hash(data: bytes) -> str:
    # Python's own BLAKE2 needs no library, whose configuration would be the container's.
    return hashlib.blake2b(data, digest_size=16).hexdigest()
