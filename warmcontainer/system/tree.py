"""Folders that a container has written to, which the host must treat as hostile.

Every step goes through a folder descriptor and refuses links, so nothing that a container
plants, even while we look, can lead outside the folder or block on a special file.
"""

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

MAX_DEPTH = 64
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
# A default ACL of rwx for owner, group and others. It overrides the umask of whoever writes
# below it, so what root creates stays usable after an entrypoint drops privileges.
_OPEN_ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", t, 7, -1) for t in (1, 4, 32))


class File(NamedTuple):
    """A regular file that `walk` has found."""

    path: str
    """Relative to the top of the walk."""
    status: os.stat_result
    folder_fd: int
    """Valid until the walk moves on."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def disk_bytes(self) -> int:
        """The space that it takes. Holes in a sparse file do not count."""
        return min(self.status.st_size, self.status.st_blocks * 512)


@contextlib.contextmanager
def folder(top: str | int, path: str = "", *, create: bool = False) -> Iterator[int]:
    """Open `path` below the trusted folder `top`. Folders that it creates are open to any uid."""
    fd = os.dup(top) if isinstance(top, int) else os.open(top, _FOLDER & ~os.O_NOFOLLOW)
    try:
        for name in filter(None, path.split("/")):
            if name in (".", ".."):
                raise OSError(errno.EINVAL, "the path leaves its folder", path)
            child = _open_or_create(fd, name) if create else os.open(name, _FOLDER, dir_fd=fd)
            os.close(fd)
            fd = child
        yield fd
    finally:
        os.close(fd)


def _open_or_create(parent_fd: int, name: str) -> int:
    """Open a subfolder. Make it first if it is missing, or if a file or link is in its place."""
    try:
        return os.open(name, _FOLDER, dir_fd=parent_fd)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        if error.errno != errno.ENOENT:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(name, dir_fd=parent_fd)
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent_fd)
    fd = os.open(name, _FOLDER, dir_fd=parent_fd)
    with contextlib.suppress(OSError):
        open_to_all(fd)
    return fd


def open_to_all(fd: int) -> None:
    """Let every uid write to a folder, and to whatever is made in it later."""
    os.fchmod(fd, 0o777)
    # Not every filesystem has ACLs, and the mode alone covers the usual case.
    with contextlib.suppress(OSError, AttributeError):
        os.setxattr(fd, "system.posix_acl_default", _OPEN_ACL)


def walk(top_fd: int, on_unread: Callable[[str, OSError], None] | None = None) -> Iterator[File]:
    """Yield every regular file, in name order.

    `on_unread` hears of folders shut to us or too deep.
    """
    return _walk(top_fd, "", on_unread or (lambda path, error: None))


def stop_if_shut_out(_path: str, error: OSError) -> None:
    """Raise a PermissionError that `walk` has met. Pass this as its `on_unread`."""
    if isinstance(error, PermissionError):
        raise error


def _walk(fd: int, prefix: str, on_unread: Callable[[str, OSError], None]) -> Iterator[File]:
    """Yield the regular files below an open folder, without following links."""
    for name in sorted(os.listdir(fd)):
        try:
            status = os.lstat(name, dir_fd=fd)
            if not stat.S_ISDIR(status.st_mode):
                child = None
            elif prefix.count("/") >= MAX_DEPTH:
                raise OSError(errno.ENAMETOOLONG, f"deeper than {MAX_DEPTH} folders")
            else:
                child = os.open(name, _FOLDER, dir_fd=fd)
        except OSError as error:
            if error.errno not in _GONE:
                on_unread(prefix + name, error)
            continue
        if child is not None:
            try:
                yield from _walk(child, f"{prefix}{name}/", on_unread)
            finally:
                os.close(child)
        elif stat.S_ISREG(status.st_mode):
            yield File(prefix + name, status, fd)


def has_no_subfolders(status: os.stat_result) -> bool:
    """Return whether a folder's link count shows that. Some filesystems do not keep the count."""
    return stat.S_ISDIR(status.st_mode) and status.st_nlink == 2


def folders(fd: int, path: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yield the folder and each one below it with its status, listing as few as it can."""
    yield path, os.fstat(fd)
    with os.scandir(fd) as entries:
        names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    if path.count("/") >= MAX_DEPTH:
        return
    for name in names:
        below = f"{path}/{name}" if path else name
        with contextlib.suppress(OSError):
            if has_no_subfolders(status := os.lstat(name, dir_fd=fd)):
                yield below, status
            else:
                with folder(fd, name) as child:
                    yield from folders(child, below)


def holds_a_file(fd: int, depth: int = MAX_DEPTH) -> bool:
    """Return whether any regular file lies below the folder, or may lie in one shut to us."""
    with os.scandir(fd) as entries:
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                return True
            try:
                if entry.is_dir(follow_symlinks=False):
                    with folder(fd, entry.name) as child:
                        if depth == 0 or holds_a_file(child, depth - 1):
                            return True
            except OSError as error:
                if error.errno not in _GONE:
                    return True
    return False


def open_file(folder_fd: int, name: str) -> BinaryIO:
    """Open a regular file for reading, and nothing else."""
    if stat.S_ISREG(os.lstat(name, dir_fd=folder_fd).st_mode):
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC
        fd = os.open(name, flags, dir_fd=folder_fd)
        if stat.S_ISREG(os.fstat(fd).st_mode):
            return open(fd, "rb")
        os.close(fd)
    raise OSError(errno.EINVAL, "not a regular file", name)


def exists(top_fd: int, path: str) -> bool:
    """Return whether `path` is a regular file, reached without any link."""
    parent, _, name = path.rpartition("/")
    try:
        with folder(top_fd, parent) as fd:
            return stat.S_ISREG(os.lstat(name, dir_fd=fd).st_mode)
    except OSError as error:
        if error.errno in _GONE:
            return False
        raise


def move_in(source: str, top_fd: int, path: str) -> None:
    """Put a finished file of ours, from the same filesystem, at `path` in one step."""
    parent, _, name = path.rpartition("/")
    with folder(top_fd, parent, create=True) as fd:
        os.rename(source, name, dst_dir_fd=fd)


def copy_in(file: File, top_fd: int) -> None:
    """Copy a file to the same path in a folder of ours, with its times, and open to any uid."""
    import shutil

    with (
        open_file(file.folder_fd, file.name) as source,
        folder(top_fd, file.path.rpartition("/")[0], create=True) as fd,
        open(os.open(file.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=fd), "wb") as copy,
    ):
        shutil.copyfileobj(source, copy)
        copy.flush()
        os.fchmod(copy.fileno(), 0o666 | file.status.st_mode & 0o111)
        os.utime(copy.fileno(), ns=(file.status.st_atime_ns, file.status.st_mtime_ns))


def remove(path: str) -> None:
    """Delete a folder of any depth. Raises PermissionError where another uid shut us out."""
    with contextlib.suppress(FileNotFoundError):
        top = os.open(path, _FOLDER)
        try:
            while _empty(top, top, 0):
                pass
        finally:
            os.close(top)
        os.rmdir(path)


def _empty(fd: int, top_fd: int, depth: int) -> bool:
    """Delete what a folder holds. Return whether deep folders were moved up for another pass."""
    moved = False
    for name in os.listdir(fd):
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode):
                os.unlink(name, dir_fd=fd)
            elif depth >= MAX_DEPTH:
                os.rename(name, os.urandom(8).hex(), src_dir_fd=fd, dst_dir_fd=top_fd)
                moved = True
            else:
                with folder(fd, name) as child:
                    moved |= _empty(child, top_fd, depth + 1)
                os.rmdir(name, dir_fd=fd)
    return moved
