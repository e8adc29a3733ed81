"""Save, put back and compare a container's files. All of this runs in `Container.inside`."""

import contextlib
import hashlib
import os
import stat
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO

from container import Failure

MAX_MOUNTED_FILES = 200_000
# Looking up a user's name would load the container's own libraries.
tarfile.pwd = tarfile.grp = None  # type: ignore[attr-defined]


class Files:
    """The files that are a container's own: its root filesystem, and the `own_folders`."""

    def __init__(self, mounts: Mapping[str, bool], own_folders: Iterable[str]) -> None:
        self._mounts = mounts
        self._folders = [path for path in map(os.path.realpath, own_folders) if mounts.get(path)]

    def pack(self, changed: Iterable[str], archive: IO[bytes], whole: Collection[str]) -> list[str]:
        """Archive the changed paths, with all that lies below those in `whole`, and the own
        folders. Return the changed paths that do not exist.
        """
        paths = {path for path in changed if self._is_own(path) and _is_direct(path)}
        absent = sorted(path for path in paths if not os.path.lexists(path))
        paths -= set(absent)
        for top in [*self._folders, *paths.intersection(whole)]:
            paths.update(self._walk(top))
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path in sorted(paths):
                tar.add(path, recursive=False)
        archive.flush()
        return absent

    def unpack(self, archive: IO[bytes], absent: Iterable[str]) -> None:
        """Make the files as they were when `pack` saw them."""
        for path in [*self._folders, *absent]:
            self._remove(path)
        with tarfile.open(fileobj=archive) as tar:
            members = [member for member in tar if self._is_own(f"/{member.name}")]
            for member in members:
                path = f"/{member.name}"
                if not (member.isdir() and _is_folder(path)):
                    self._remove(path)
            tar.extractall("/", members, numeric_owner=True, filter="fully_trusted")

    def _is_own(self, path: str) -> bool:
        while path != "/":
            if path in self._mounts:
                return path in self._folders
            path = os.path.dirname(path)
        return True

    def _walk(self, path: str) -> Iterator[str]:
        """Yield a path and all below it, parents first, and never what lies in another mount."""
        if self._is_own(path) and os.path.lexists(path):
            yield path
            for name in os.listdir(path) if _is_folder(path) else ():
                yield from self._walk(os.path.join(path, name))

    def _remove(self, top: str) -> None:
        """Remove a path and all below it. Mount points stay, and so do their parents."""
        if not _is_direct(top):
            return
        for path in reversed(list(self._walk(top))):
            if not _is_folder(path):
                os.unlink(path)
            elif not any(f"{point}/".startswith(f"{path}/") for point in self._mounts):
                os.rmdir(path)


def other_than_folders(paths: Iterable[str]) -> list[str]:
    """Return the paths at which a restore leaves nothing of a folder that the image has there."""
    return [path for path in paths if not _is_folder(path)]


def _is_direct(path: str) -> bool:
    """Return whether no link is on the way to a path. One could lead into a mount."""
    return os.path.realpath(os.path.dirname(path)) == os.path.dirname(path)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def survey(targets: Iterable[str], mounts: Collection[str]) -> dict[str, list[int]]:
    """Return the state of each file in the user's mounts, without reading any.

    No program can set a file's change time, so that shows an edit which kept the size and mtime.
    """
    found: dict[str, list[int]] = {}
    waiting = [os.path.realpath(target) for target in targets]
    while waiting:
        path = waiting.pop()
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            found[path] = [status.st_mode, status.st_uid, status.st_gid]
            if stat.S_ISDIR(status.st_mode):
                below = (os.path.join(path, name) for name in os.listdir(path))
                waiting += (each for each in below if each not in mounts)
            elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                found[path] += _identity(status)
        if len(found) + len(waiting) > MAX_MOUNTED_FILES:
            raise Failure(f"its mounts hold more than {MAX_MOUNTED_FILES:,} files")
    return found


def first_difference(before: Mapping[str, list[int]], now: Mapping[str, list[int]]) -> str:
    """Name one file in which two surveys differ, or return nothing."""
    for path in sorted({*before, *now}) if before != now else ():
        if before.get(path) != now.get(path):
            change = "is new" if path not in before else "has changed" if path in now else "is gone"
            return f"the mounted file {path} {change}"
    return ""


def describe(paths: Iterable[str]) -> dict[str, tuple[list[int], str]]:
    """Return the state and the hash of each of these cache files."""
    return {path: (_identity(os.stat(path)), _hash(path)) for path in paths if os.path.isfile(path)}


def first_replaced(described: Mapping[str, tuple[list[int], str]]) -> str:
    """Name one of the cache files whose content is no longer the same, or return nothing."""
    for path, (identity, digest) in described.items():
        if not os.path.isfile(path):
            return f"the cache file {path} is gone"
        if _identity(os.stat(path)) != identity and _hash(path) != digest:
            return f"the cache file {path} has changed"
    return ""


def _identity(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _hash(path: str) -> str:
    with open(path, "rb") as file:
        # Python's own BLAKE2 needs no library, whose configuration would be the container's.
        return hashlib.file_digest(file, hashlib.blake2b).hexdigest()
