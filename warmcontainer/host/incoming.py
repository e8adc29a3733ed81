"""Add files from elsewhere to a cache: all of them or none, and never in place of an entry.

Files are first unpacked into scratch space. One rename then hands them to the cache, and from
that moment the merge is finished by whichever command comes next, should this one be killed.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable

from warmcontainer.core import kinds
from warmcontainer.core.keys import Part
from warmcontainer.core.manifest import Refused, Tally
from warmcontainer.host import driver_cache, locks, tree
from warmcontainer.host.cache_folder import DESCRIPTION, FILLS, WAITING, CacheFolder
from warmcontainer.host.store import read_json, write_json
from warmcontainer.host.tar_stream import FILE, FOLDER, Member

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
_MAX_NAME_BYTES = 255
_MAX_TIME_NS = 2**63 - 1
_KINDS = {b"1": "a hard link", b"2": "a symbolic link", b"3": "a device", b"4": "a device"}


def check_member(member: Member) -> None:
    """Refuse all but a plain file or folder at a plain relative path."""
    names = member.path.removesuffix("/" if member.kind == FOLDER else "").split("/")
    if member.kind not in (FILE, FOLDER):
        what = _KINDS.get(member.kind, "a special file")
    elif member.mode & (stat.S_ISUID | stat.S_ISGID):
        what = "a setuid or setgid file"
    elif not names[0]:
        what = "an absolute path"
    elif ".." in names or "." in names or "" in names or "\0" in member.path:
        what = "a path with an empty, `.` or `..` step"
    elif max(len(os.fsencode(name)) for name in names) > _MAX_NAME_BYTES:
        what = f"a name of more than {_MAX_NAME_BYTES} bytes"
    else:
        return
    raise Refused(f"holds {what}: {member.path[:200]}")


class Incoming:
    """Unpacks into `workspace`, which is private and on the store's filesystem."""

    def __init__(self, workspace: str) -> None:
        self.tally = Tally()
        self.parts: list[Part] = []
        self._path = os.path.join(workspace, WAITING)
        self._open_folder = contextlib.ExitStack()
        self._folder: tuple[Part, str] | None = None
        self._folder_fd = -1

    def __enter__(self) -> "Incoming":
        return self

    def __exit__(self, *_: object) -> None:
        self._open_folder.close()

    def add(self, part: Part, path: str, member: Member, content: Iterable[memoryview]) -> None:
        """`path` is below the part's data, and `member` has passed `check_member`."""
        self.tally.add(path, member.size_bytes)
        if member.kind == FOLDER or (path == driver_cache.INDEX and part.scope == kinds.DRIVER):
            return
        parent, _, name = path.rpartition("/")
        if (part, parent) != self._folder:
            self._enter(part, parent)
        try:
            fd = os.open(name, _NEW_FILE, 0o666, dir_fd=self._folder_fd)
        except FileExistsError as error:
            raise Refused(f"holds {path[:200]} twice") from error
        try:
            for piece in content:
                while piece:
                    piece = piece[os.write(fd, piece) :]
            os.fchmod(fd, 0o777 if member.mode & 0o111 else 0o666)
            mtime_ns = min(max(member.mtime_ns, 0), _MAX_TIME_NS)
            os.utime(fd, ns=(mtime_ns, mtime_ns))
        finally:
            os.close(fd)

    def _enter(self, part: Part, parent: str) -> None:
        if parent.count("/") >= tree.MAX_DEPTH:
            raise Refused(f"holds folders more than {tree.MAX_DEPTH} deep")
        self._open_folder.close()
        if not self._folder or self._folder[0] != part:
            self._part_path = os.path.join(self._path, part.folder_name)
            if part not in self.parts:
                os.makedirs(self._part_path)
                write_json(os.path.join(self._part_path, DESCRIPTION), part.to_json())
                self.parts.append(part)
        opened = tree.folder(self._part_path, f"data/{parent}", create=True)
        self._folder, self._folder_fd = (part, parent), self._open_folder.enter_context(opened)

    def hand_over(self, cache: CacheFolder) -> None:
        """Call it with the cache held, and `finish` afterwards."""
        if self.parts:
            with locks.holding(_lock_path(cache)):
                _merge_waiting(cache)
                os.rename(self._path, os.path.join(cache.path, WAITING))


def finish(cache: CacheFolder) -> None:
    """Merge what was handed over, if anything. Call it with the cache held."""
    if os.path.isdir(os.path.join(cache.path, WAITING)):
        with locks.holding(_lock_path(cache)):
            _merge_waiting(cache)


def _lock_path(cache: CacheFolder) -> str:
    return os.path.join(cache.path, f"{WAITING}.lock")


def _merge_waiting(cache: CacheFolder) -> None:
    """Safe to repeat from any point."""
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
            _merge(source_fd, target_fd)
            if part.scope == kinds.DRIVER:
                driver_cache.rebuild_index(target_fd, waiting)
    tree.remove(waiting)


def _merge(source_fd: int, target_fd: int) -> None:
    """A folder that the cache lacks moves in whole, so an entry of several files is whole."""
    with os.scandir(source_fd) as found:
        entries = [(entry.name, entry.is_dir()) for entry in found]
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
                _merge(source_child, target_child)
