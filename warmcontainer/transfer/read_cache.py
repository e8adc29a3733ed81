"""Read a cache's files for an archive or a layer, while containers may be writing to it."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from warmcontainer.binary.tar import CHUNK_BYTES, Member
from warmcontainer.errors import Refused
from warmcontainer.planner import kinds
from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import Scope
from warmcontainer.store import driver_cache, leftovers
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import tree
from warmcontainer.transfer.manifest import Tally
from warmcontainer.transfer.withheld import Withheld

# A filesystem that compresses makes ordinary files look somewhat sparse.
_SPARSE_ABOVE_BYTES = 64 << 20
_SPARSE_RATIO = 20

Content = Iterable[bytes]


def check_readable(cache: CacheFolder, parts: Iterable[Part]) -> None:
    """Raise PermissionError if another uid has shut us out. A stream cannot be started again."""
    if os.geteuid() == 0:
        return
    for part in parts:
        with contextlib.suppress(FileNotFoundError), tree.folder(cache.data_path(part)) as fd:
            for file in tree.walk(fd, tree.stop_if_shut_out):
                needed = 0o400 if file.status.st_uid == os.geteuid() else 0o004
                if not file.status.st_mode & needed:
                    raise PermissionError(file.path)


class Outgoing:
    """Reads the files that may leave a cache. Links and special files are never opened."""

    def __init__(self, cache: CacheFolder, withheld: Withheld, *, repairable: bool) -> None:
        """`repairable` is whether the copy goes to a store, where `run` finds cut-short entries."""
        self.cache, self.withheld = cache, withheld
        self.tally = Tally()
        self._repairable = repairable
        self._left_out: list[str] = []

    def warnings(self) -> Iterator[str]:
        """Yield a line about the files that could not be read, if there were any."""
        if self._left_out:
            others = f", and {len(self._left_out) - 1} more" if self._left_out[1:] else ""
            yield f"left out {self._left_out[0]}{others}"

    def kinds_in(self, part: Part) -> tuple[str, ...]:
        """Return the kinds of which the part holds any file that may leave."""
        if part.kind:
            return (part.kind,) if self._holds_files(part, "") else ()
        try:
            names = sorted(os.listdir(self.cache.data_path(part)))
        except FileNotFoundError:
            return ()
        # A container may have added any folder beside those of the kinds.
        return tuple(n for n in names if n.isprintable() and self._holds_files(part, n))[:100]

    def _holds_files(self, part: Part, subfolder: str) -> bool:
        """Return whether a subfolder of the part has any file that may leave."""
        with contextlib.suppress(OSError), self._opened(part, subfolder) as fd:
            return any(not self._stays(part, subfolder, file) for file in tree.walk(fd))
        return False

    def files(self, part: Part, subfolder: str = "") -> Iterator[tuple[Member, Content]]:
        """Yield each file that may leave, in name order. Read each content before the next."""
        with contextlib.ExitStack() as stack:
            try:
                fd = stack.enter_context(self._opened(part, subfolder))
            except FileNotFoundError:
                return
            unwanted = self._leftovers(fd, part.kind or subfolder)
            for file in tree.walk(fd, self._leave_out):
                if file.path in unwanted or self._stays(part, subfolder, file):
                    continue
                if part.scope == Scope.DRIVER and driver_cache.is_cut_short(file):
                    continue
                size_bytes = file.status.st_size
                if size_bytes > max(_SPARSE_ABOVE_BYTES, _SPARSE_RATIO * file.disk_bytes):
                    self._leave_out(file.path, OSError(0, "mostly holes"))
                    continue
                try:
                    opened = tree.open_file(file.folder_fd, file.name)
                except FileNotFoundError:
                    continue
                except OSError as error:
                    self._leave_out(file.path, error)
                    continue
                with opened:
                    yield self._read(file, opened)

    def _stays(self, part: Part, subfolder: str, file: tree.File) -> bool:
        """Return whether a file is private, holds a secret, or never travels."""
        path = f"{subfolder}/{file.path}" if subfolder else file.path
        return self.withheld.stays(part, file._replace(path=path))

    def _read(self, file: tree.File, opened: BinaryIO) -> tuple[Member, Content]:
        """Return an open file's tar member and its content."""
        status = os.fstat(opened.fileno())
        size_bytes = status.st_size
        content: Content
        if size_bytes <= CHUNK_BYTES:
            data = opened.read(size_bytes)
            size_bytes, content = len(data), (data,)
        else:
            content = _exactly(opened, size_bytes, file.path)
        self.tally.add(file.path, size_bytes)
        mode = 0o777 if status.st_mode & 0o111 else 0o666
        return Member(file.path, size_bytes, mode, status.st_mtime_ns), content

    def _leftovers(self, fd: int, kind: str) -> set[str]:
        """Return the paths of what killed containers left, which would break a receiver."""
        found: set[str] = set()
        for name, finder in ((row.name, row.leftovers) for row in kinds.KINDS):
            if kind in (name, "") and (find := leftovers.FINDERS.get(finder)):
                prefix = "" if kind else f"{name}/"
                with contextlib.suppress(OSError), tree.folder(fd, prefix) as kind_fd:
                    since = math.inf if self._repairable else 0
                    found |= {prefix + path for path in find(kind_fd, since)}
        return found

    def _leave_out(self, path: str, error: OSError) -> None:
        """Note a file that could not be read."""
        self._left_out.append(f"{path[:200]} ({error.strerror})")

    def _opened(self, part: Part, subfolder: str) -> contextlib.AbstractContextManager[int]:
        return tree.folder(self.cache.data_path(part), subfolder)


def _exactly(file: BinaryIO, size_bytes: int, path: str) -> Iterator[bytes]:
    """Yield `size_bytes` of a file. Raise Refused if it has become shorter."""
    while size_bytes:
        chunk = file.read(min(size_bytes, CHUNK_BYTES))
        if not chunk:
            raise Refused(f"changed while it was read: a container is rewriting {path}")
        size_bytes -= len(chunk)
        yield chunk
