"""Tell whether the mounted files that a snapshot depends on have changed, without reading them.

The host uses this too, to show a snapshot as stale.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Callable, Collection, Iterable

from warmcontainer.helper.format import Survey, identity

_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_SMALL_BYTES = 1 << 20
_MOST_NAMES = 1000


def first_change(
    before: Survey, place_of: Callable[[str], str] = str, ignored: Collection[str] = ()
) -> str:
    """Name one file that is not as it was, or return nothing.

    `place_of` says where we find a path of the container's, and is empty if we cannot. The paths
    in `ignored` may be in a folder or not.
    """
    for path, was in before.files.items():
        if (place := place_of(path)) and (now := state(place)) != was:
            has_same_kind = now[:3] == was[:3] and path in before.digests
            if not (has_same_kind and digest(place) == before.digests[path]):
                return in_words(path, was, now)
    unwatched = {*before.outputs, *ignored}
    for folder, listed in before.listings.items():
        if place := place_of(folder):
            found = names(place) or []
            if _is_shortened(listed):
                found = shortened(folder, found, before.outputs)
            if change := change_in_names(folder, listed, found, unwatched):
                return change
    return ""


def state(path: str) -> list[int]:
    """Return a file's state, as in `Survey.files`."""
    try:
        status = os.lstat(path)
    except OSError as error:
        if error.errno in _NOT_THERE:
            return []
        raise
    has_content = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    return [status.st_mode, status.st_uid, status.st_gid, *identity(status) * has_content]


def names(folder: str) -> list[str] | None:
    return os.listdir(folder) if os.path.isdir(folder) else None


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
    return f"the mounted file {path} {'is gone' if not now else 'has changed' if was else 'is new'}"


def _is_shortened(listed: list[str]) -> bool:
    return any(name.startswith("/") for name in listed[:1])


def _names_in(folder: str, paths: Iterable[str]) -> set[str]:
    return {name for parent, name in map(os.path.split, paths) if parent == folder}


def _hash(data: bytes) -> str:
    # Python's own BLAKE2 needs no library, whose configuration would be the container's.
    return hashlib.blake2b(data, digest_size=16).hexdigest()
