"""Save, put back and compare a container's own files. All of this runs in `Container.inside`."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator, Mapping

from warmcontainer.helper.container import Container
from warmcontainer.helper.format import File, FileSet

Listing = Mapping[str, int]
"""The change time of each own file, by its path."""
# Each container has a label of its own.
_NOT_SAVED = ("security.selinux",)
_PARTIAL = ".warmcontainer-partial"


class Files:
    """The files that are a container's own: its root filesystem, /dev and its own folders."""

    def __init__(self, container: Container) -> None:
        self._mounts, self._mount_over = container.mounts, container.mount_over
        self._is_in_a_pod = container.is_in_a_pod
        is_own_dev = "/dev" not in container.inputs and self._mounts["/dev"].ends_with_container
        self._tops = ["/", *container.own_folders, *(["/dev"] if is_own_dev else [])]

    def listing(self) -> Listing:
        return {path: status.st_ctime_ns for top in self._tops for path, status in self._walk(top)}

    def changed_since(self, before: Listing) -> list[str]:
        """Return each path that has come, gone or changed."""
        now = self.listing()
        return [path for path in {*before, *now} if before.get(path) != now.get(path)]

    def with_all_below(self, tops: Iterable[str]) -> list[str]:
        return [path for top in tops if _is_direct(top) for path, _ in self._walk(top)]

    def describe(self, paths: Iterable[str], data_name: str = "") -> FileSet:
        """Return the state of these paths, without any content."""
        files, absent = [], []
        first_names: dict[tuple[int, int], str] = {}
        for path in sorted(set(paths), key=lambda path: (_is_crius(path), path)):
            if not (_is_direct(path) and os.path.lexists(path)):
                absent.append(path)
            elif self._is_own(path):
                status = os.lstat(path)
                first = path
                if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
                    first = first_names.setdefault((status.st_dev, status.st_ino), path)
                files.append(_described(path, status, "" if first == path else first))
        return FileSet(data_name, files, absent)

    def put_back(self, saved: FileSet, data_fd: int) -> None:
        """Make the files as they were saved, apart from sockets, which CRIU may bind."""
        for path in saved.absent:
            self._remove(path)
        files = [file for file in saved.files if self._is_own(file.path)]
        for file in files:
            if stat.S_ISDIR(file.mode) and _is_folder(file.path):
                continue
            if stat.S_ISSOCK(file.mode) or stat.S_ISDIR(file.mode) or _is_folder(file.path):
                self._remove(file.path)
            if not stat.S_ISSOCK(file.mode):
                _put(file, data_fd)
        for file in reversed(files):
            if stat.S_ISDIR(file.mode):
                _set_attributes(file)

    def finish(self, saved: FileSet) -> None:
        """Add the sockets that nothing listens on, and set the times that CRIU has changed."""
        for file in reversed(saved.files):
            if stat.S_ISSOCK(file.mode) and not os.path.lexists(file.path):
                os.mknod(file.path, file.mode)
            if stat.S_IFMT(file.mode) in (stat.S_IFSOCK, stat.S_IFDIR) and self._is_own(file.path):
                _set_attributes(file)

    def is_lasting(self, path: str) -> bool:
        """Return whether it is an own file that is still there when the container starts again."""
        point = self._mount_over(path)
        if self._is_in_a_pod:
            return point in self._tops and point not in ("/dev", "/dev/shm")
        return point in self._tops and (point == "/" or self._mounts[point].filesystem != "tmpfs")

    def _is_own(self, path: str) -> bool:
        return self._mount_over(path) in self._tops

    def _walk(self, top: str) -> Iterator[tuple[str, os.stat_result]]:
        """Yield a path and all below it, parents first, and never what lies in another mount."""
        waiting = [top] if self._is_own(top) else []
        while waiting:
            path = waiting.pop()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(path)
                yield path, status
                if stat.S_ISDIR(status.st_mode):
                    below = (f"{path.rstrip('/')}/{name}" for name in os.listdir(path))
                    waiting += (each for each in below if each not in self._mounts)

    def _remove(self, top: str) -> None:
        """Remove a path and all below it. Mount points stay, and so do their parents."""
        for path in reversed(self.with_all_below([top])):
            if not _is_folder(path):
                os.unlink(path)
            elif not any(f"{point}/".startswith(f"{path}/") for point in self._mounts):
                os.rmdir(path)


def disk_bytes(described: FileSet) -> int:
    """Return about how much `with_content` will write."""
    return sum(os.lstat(file.path).st_blocks * 512 for file in described.files if not file.same_as)


def with_content(described: FileSet, data_fd: int) -> FileSet:
    """Append the content of the files to a data file. Holes take no room in it."""

    def saved(file: File) -> File:
        if not stat.S_ISREG(file.mode) or file.same_as:
            return file
        pieces = []
        with open(file.path, "rb", 0) as source:
            for offset, length in _stretches(source.fileno()):
                pieces.append([offset, length, os.lseek(data_fd, 0, os.SEEK_CUR)])
                _copy(source.fileno(), offset, length, data_fd)
        return file._replace(pieces=pieces)

    return described._replace(files=list(map(saved, described.files)))


def differences(saved: FileSet, now: FileSet) -> Iterator[str]:
    """Say how the files differ from the saved ones."""
    found = {file.path: file for file in now.files}
    for path in found.keys() & set(saved.absent):
        yield f"the removed file {path} is back"
    for file in saved.files:
        if other := found.get(file.path):
            pairs = zip(File._fields, file._replace(pieces=[]), other, strict=True)
            if fields := [name for name, was, is_now in pairs if was != is_now]:
                yield f"the file {file.path} differs in its {', '.join(fields)}"
        elif not _is_crius(file.path):
            yield f"the file {file.path} is missing"


def _described(path: str, status: os.stat_result, same_as: str) -> File:
    return File(
        path=path,
        mode=status.st_mode,
        uid=status.st_uid,
        gid=status.st_gid,
        mtime_ns=status.st_mtime_ns,
        size_bytes=status.st_size if stat.S_ISREG(status.st_mode) else 0,
        device=status.st_rdev,
        link=os.readlink(path) if stat.S_ISLNK(status.st_mode) else "",
        same_as=same_as,
        attributes={
            name: os.getxattr(path, name, follow_symlinks=False).hex()
            for name in _attribute_names(path)
        },
    )


def _attribute_names(path: str) -> list[str]:
    try:
        return [n for n in os.listxattr(path, follow_symlinks=False) if n not in _NOT_SAVED]
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def _put(file: File, data_fd: int) -> None:
    """Make a file in one step, so that a container that is killed now keeps no half of it."""
    partial = file._replace(path=os.path.join(os.path.dirname(file.path), _PARTIAL))
    with contextlib.suppress(FileNotFoundError):
        (os.rmdir if _is_folder(partial.path) else os.unlink)(partial.path)
    _create(partial, data_fd)
    _set_attributes(partial)
    os.replace(partial.path, file.path)


def _create(file: File, data_fd: int) -> None:
    if file.same_as:
        os.link(file.same_as, file.path, follow_symlinks=False)
    elif stat.S_ISDIR(file.mode):
        os.mkdir(file.path)
    elif stat.S_ISLNK(file.mode):
        os.symlink(file.link, file.path)
    elif stat.S_ISREG(file.mode):
        with open(file.path, "xb", 0) as target:
            for offset, length, at in file.pieces:
                target.seek(offset)
                _copy(data_fd, at, length, target.fileno())
            target.truncate(file.size_bytes)
    else:
        os.mknod(file.path, file.mode, file.device)


def _set_attributes(file: File) -> None:
    """The owner comes first, since changing that clears the set-uid bit and capabilities."""
    os.lchown(file.path, file.uid, file.gid)
    if not stat.S_ISLNK(file.mode):
        os.chmod(file.path, stat.S_IMODE(file.mode))
    for name in set(_attribute_names(file.path)) - set(file.attributes):
        os.removexattr(file.path, name, follow_symlinks=False)
    for name, value in file.attributes.items():
        os.setxattr(file.path, name, bytes.fromhex(value), follow_symlinks=False)
    os.utime(file.path, ns=(file.mtime_ns, file.mtime_ns), follow_symlinks=False)


def _stretches(fd: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of each stretch of a file between its holes."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end - start


def _copy(source_fd: int, offset: int, length: int, target_fd: int) -> None:
    end = offset + length
    while offset < end:
        if not (count := os.sendfile(target_fd, source_fd, offset, end - offset)):
            raise OSError(errno.EIO, "a file is cut short")
        offset += count


def _is_crius(path: str) -> bool:
    """CRIU links a file that is open under a deleted name, and removes that link as it restores."""
    return os.path.basename(path).startswith("link_remap.")


def _is_direct(path: str) -> bool:
    """Return whether no link is on the way to a path. One could lead into a mount."""
    return os.path.realpath(os.path.dirname(path)) == os.path.dirname(path)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
