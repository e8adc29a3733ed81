"""Check files from elsewhere, and unpack them into scratch space for `store.merge`."""

import contextlib
import os
import stat
import zlib
from collections.abc import Iterable

from warmcontainer.binary.tar import FILE, FOLDER, Member
from warmcontainer.errors import Refused
from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.secrets import holds_program
from warmcontainer.store import driver_cache, origins
from warmcontainer.store.cache_folder import DESCRIPTION, WAITING
from warmcontainer.system import tree
from warmcontainer.system.small_files import write_json
from warmcontainer.transfer.manifest import Tally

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
        self.path = os.path.join(workspace, WAITING)
        self._open_folder = contextlib.ExitStack()
        self._folder: tuple[Part, str] | None = None
        self._folder_fd = -1
        self._marks: dict[Part, dict[str, origins.Mark]] = {}

    def __enter__(self) -> "Incoming":
        return self

    def __exit__(self, *_: object) -> None:
        self._open_folder.close()

    def add(self, part: Part, path: str, member: Member, content: Iterable[memoryview]) -> None:
        """Write one file of a part.

        `path` is below the part's data, and `member` has passed `check_member`.
        """
        self.tally.add(path, member.size_bytes)
        if member.kind == FOLDER or (path == driver_cache.INDEX and part.scope == Scope.DRIVER):
            return
        parent, _, name = path.rpartition("/")
        if (part, parent) != self._folder:
            self._enter(part, parent)
        try:
            fd = os.open(name, _NEW_FILE, 0o666, dir_fd=self._folder_fd)
        except FileExistsError as error:
            raise Refused(f"holds {path[:200]} twice") from error
        try:
            checksum = 0
            for piece in content:
                checksum = zlib.crc32(piece, checksum)
                while piece:
                    piece = piece[os.write(fd, piece) :]
            os.fchmod(fd, 0o777 if member.mode & 0o111 else 0o666)
            mtime_ns = min(max(member.mtime_ns, 0), _MAX_TIME_NS)
            os.utime(fd, ns=(mtime_ns, mtime_ns))
            if holds_program(part, part.kind or path.partition("/")[0]):
                mark = [member.size_bytes, checksum, os.fstat(fd).st_ctime_ns]
                self._marks.setdefault(part, {})[path] = mark
        finally:
            os.close(fd)

    def mark_public(self, part: Part) -> None:
        """Let what has arrived for this part travel on unasked."""
        if marks := self._marks.pop(part, None):
            origins.write(os.path.join(self.path, part.folder_name), marks)

    def _enter(self, part: Part, parent: str) -> None:
        """Open the folder that the next files go into, creating the part if it is new."""
        if parent.count("/") >= tree.MAX_DEPTH:
            raise Refused(f"holds folders more than {tree.MAX_DEPTH} deep")
        self._open_folder.close()
        if not self._folder or self._folder[0] != part:
            self._part_path = os.path.join(self.path, part.folder_name)
            if part not in self.parts:
                os.makedirs(self._part_path)
                write_json(os.path.join(self._part_path, DESCRIPTION), part.to_json())
                self.parts.append(part)
        opened = tree.folder(self._part_path, f"data/{parent}", create=True)
        self._folder, self._folder_fd = (part, parent), self._open_folder.enter_context(opened)
