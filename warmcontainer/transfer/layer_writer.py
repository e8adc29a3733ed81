"""Write caches into an image layer. The same files always give the same bytes."""

import hashlib
import posixpath
from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

from warmcontainer.binary import tar
from warmcontainer.binary.tar import FILE, FOLDER, NS, Member
from warmcontainer.engine.image_files import ImageFiles
from warmcontainer.errors import InputError
from warmcontainer.planner.container import is_within
from warmcontainer.planner.kind import ROOT
from warmcontainer.store import driver_cache
from warmcontainer.transfer.read_cache import Content

# In a layer, such a name deletes a file of the layers below.
_WHITEOUT = ".wh."


class Layer(NamedTuple):
    """A finished layer, in a file."""

    path: str
    digest: str
    size_bytes: int
    newest_s: int
    """The time of its newest file."""


class Place(NamedTuple):
    """Where a cache goes, and what the image below has there."""

    path: str
    parents: Mapping[str, Member] = {}
    """A layer sets the owner and mode of every folder on its way, so it must repeat these."""
    files: Mapping[str, Member] = {}
    """By their path below `path`."""


class LayerWriter:
    """Writes one layer's tar, and hashes it on the way."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        self._folders = {"/"}
        self._newest_s = 0
        self._folder_mode = 0o777

    def add_cache(
        self, place: Place, files: Iterable[tuple[Member, Content]], *, is_driver: bool = False
    ) -> int:
        """Add one cache, open to any uid. Return how many of its files the image below lacks."""
        self.begin_cache(place, is_driver=is_driver)
        entries, added = dict(place.files), 0
        for member, content in files:
            is_new = not _is_there(member, place.files.get(member.path), is_driver)
            if is_new and self.add_entry(place, member, content):
                entries[member.path] = member
                added += 1
        if is_driver:
            self.add_index(place, entries)
        return added

    def begin_cache(self, place: Place, *, is_driver: bool) -> None:
        """Add the folders of an empty cache."""
        self._add_parents(posixpath.dirname(place.path), place)
        self._add_folder(place.path)
        for folder in driver_cache.FOLDERS if is_driver else ():
            self._add_folder(f"{place.path}/{folder}")

    def add_entry(self, place: Place, member: Member, content: Content) -> bool:
        """Add one file of a cache. Return False for one that a layer cannot hold."""
        if f"/{_WHITEOUT}" in f"/{member.path}":
            return False
        path = f"{place.path}/{member.path}"
        self._add_folder(posixpath.dirname(path))
        # Engines hand files back in whole seconds, so a pulled cache gives this layer again.
        self._add(member._replace(path=path, mtime_ns=member.mtime_ns // NS * NS), content)
        self._newest_s = max(self._newest_s, member.mtime_ns // NS)
        return True

    def add_index(self, place: Place, entries: Mapping[str, Member]) -> None:
        """Add the driver's index, for its entries in this layer and in those below."""
        order = sorted(entries, key=lambda path: (entries[path].mtime_ns // NS, path))
        index = driver_cache.index_bytes((path, entries[path].size_bytes) for path in order)
        self._add(Member(f"{place.path}/{driver_cache.INDEX}", len(index), 0o666), [index])

    def add_note(self, path: str, data: bytes) -> None:
        """Add a small file that is no entry."""
        self._add_parents(posixpath.dirname(path), Place(path))
        self._add(Member(path, len(data), 0o644), [data])

    def add_hook(self, place: Place, files: Mapping[str, bytes]) -> None:
        """Add a package to Python's folder, with that folder's owner and mode."""
        library_path = posixpath.dirname(place.path)
        self._add_parents(library_path, place)
        library = place.parents[library_path]._replace(mtime_ns=0)
        self._add(library._replace(path=f"{place.path}/"))
        for name, data in files.items():
            file = Member(f"{place.path}/{name}", len(data), library.mode & 0o666)
            self._add(file._replace(uid=library.uid, gid=library.gid), [data])

    def add_unlisted(self, place: Place, files: Iterable[tuple[Member, Content]]) -> None:
        """Add a cache that only root can list or change."""
        self._folder_mode = 0o711
        self.add_cache(place, ((m._replace(mode=0o644), content) for m, content in files))
        self._folder_mode = 0o777

    def finish(self) -> Layer:
        """End the tar, and return the layer."""
        self._write(tar.END)
        self._file.flush()
        digest = f"sha256:{self._hash.hexdigest()}"
        return Layer(self._file.name, digest, self._file.tell(), self._newest_s)

    def _add_parents(self, path: str, place: Place) -> None:
        """Add the folders above a cache, with the owners and modes that the image gives them."""
        if path not in self._folders:
            self._add_parents(posixpath.dirname(path), place)
            self._folders.add(path)
            new = Member(path, mode=0o777 if is_within(path, ROOT) else 0o755, kind=FOLDER)
            self._add(place.parents.get(path, new)._replace(path=f"{path}/"))

    def _add_folder(self, path: str) -> None:
        """Add a folder of a cache and those above it, each once."""
        if path not in self._folders:
            self._add_folder(posixpath.dirname(path))
            self._folders.add(path)
            self._add(Member(f"{path}/", mode=self._folder_mode, kind=FOLDER))

    def _add(self, member: Member, content: Content = ()) -> None:
        self._write(tar.header(member._replace(path=member.path.lstrip("/"))))
        for chunk in content:
            self._write(chunk)
        self._write(tar.padding(member.size_bytes))

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)


def _is_there(member: Member, below: Member | None, is_driver: bool) -> bool:
    """Return whether the image below has this file already.

    A driver entry's name is the hash of what it was compiled from, so its age says nothing.
    """
    return (
        below is not None
        and bool(below.mode & 0o004)
        and below.size_bytes == member.size_bytes
        and (is_driver or below.mtime_ns // NS == member.mtime_ns // NS)
    )


def place_in(files: ImageFiles, path: str) -> Place:
    """Return where a cache goes in an image, and what the image has there.

    Links are resolved, because a layer would put a folder in their place.
    """
    if not (real := files.real_path(f"{path}/.")):
        raise InputError(
            f"the cache belongs at {path}, but the image has a file in its way",
            fix="remove it from the image, or point the cache's variable elsewhere",
        )
    folders: dict[str, Member] = {}
    step = ""
    for name in real.split("/")[1:]:
        if not files.exists(step := f"{step}/{name}"):
            return Place(real, folders)
        with files.archive(step) as reader:
            member = next(iter(reader))
        folders[step] = member._replace(mode=member.mode & 0o7777)
    with files.archive(real) as reader:
        return Place(real, folders, {m.path.partition("/")[2]: m for m in reader if m.kind == FILE})
