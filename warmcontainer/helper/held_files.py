"""The lasting files that a program holds open. No restore may write over what is in them."""

import contextlib
import fcntl
import os
import re
import socket
import stat
from collections.abc import Callable, Iterable, Iterator

from warmcontainer.helper import linux, mounts, proc, survey
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import Contents, Lock, OwnUses, Reopened, Survey
from warmcontainer.helper.protocol import Cause, Failure, Obstacle

_LOG_NAME = re.compile(r"(?i)(^|[/._-])logs?($|[/._-])")
_DELETED = " (deleted)"


def take_note(
    container: Container, pids: Iterable[int], found: Survey
) -> tuple[Survey, list[Reopened], list[Lock]]:
    """Return the survey with what a stopped program holds, the files to reopen, and their locks.

    A log is made one that is appended to. Any other file that it has begun to write must stay as
    it is, since a copy would go on in the middle of it.
    """
    is_mounted, outputs = mounts.mounted_test(container), set(found.outputs)
    reopened: dict[str, Reopened] = {}
    needed: set[str] = set()
    locks: list[Lock] = []
    for pid in pids:
        needed.update(filter(is_mounted, proc.mapped_paths(pid)))
        for fd, path in proc.descriptors(pid).items():
            if is_mounted(path) and (status := _status(pid, fd, path)):
                for kind in re.findall(
                    r"(?m)^lock:.* (READ|WRITE) ", proc.text(pid, f"fdinfo/{fd}")
                ):
                    locks.append(Lock(path, is_shared=kind == "READ"))
                if path in outputs and (file := _as_reopened(pid, fd, path, status)):
                    reopened.setdefault(path, file)
                else:
                    needed.add(path)
    added = needed - found.files.keys()
    files, digests = container.inside(
        lambda: ({p: survey.state(p) for p in added}, {p: survey.digest(p) for p in added})
    )
    found = found._replace(
        files=found.files | files,
        digests=found.digests | {path: digest for path, digest in digests.items() if digest},
        outputs=sorted(outputs - added),
    )
    return found, [file for path, file in reopened.items() if path not in needed], locks


def own_logs(
    pids: Iterable[int], is_lasting: Callable[[str], bool], uses: OwnUses
) -> tuple[OwnUses, list[Reopened]]:
    """Return the logs that a program holds among its own files. Only those may change meanwhile."""
    logs, others = {}, set()
    for pid in pids:
        others |= proc.mapped_paths(pid)
        for fd, path in proc.descriptors(pid).items():
            if path.startswith("/") and not path.endswith(_DELETED) and is_lasting(path):
                status = os.stat(f"/proc/{pid}/fd/{fd}")
                flags = int(proc.text(pid, f"fdinfo/{fd}").split()[3], 8) & ~os.O_CLOEXEC
                is_log = flags & os.O_APPEND or _LOG_NAME.search(path)
                if is_log and flags & os.O_ACCMODE == os.O_WRONLY and stat.S_ISREG(status.st_mode):
                    logs[path] = Reopened(path, flags, status.st_mode, status.st_uid, status.st_gid)
                else:
                    others.add(path)
    outputs = sorted({*uses.outputs, *logs} - others)
    return uses._replace(outputs=outputs), [logs[path] for path in logs.keys() - others]


def _status(pid: int, fd: int, path: str) -> os.stat_result | None:
    """Return the status of an open, regular file that has a name."""
    status = os.stat(f"/proc/{pid}/fd/{fd}")
    if path.endswith(_DELETED) and status.st_nlink:  # CRIU would leave a link in the mount.
        problem = f"it holds the mounted file {path.removesuffix(_DELETED)}, whose name has gone"
        raise Failure([Obstacle(problem, "have it close that first")])
    return status if stat.S_ISREG(status.st_mode) and status.st_nlink else None


def _as_reopened(pid: int, fd: int, path: str, status: os.stat_result) -> Reopened | None:
    with open(linux.copy_descriptor(pid, fd), "wb", 0) as file:
        flags = fcntl.fcntl(file, fcntl.F_GETFL)
        if _LOG_NAME.search(path) and file.tell() == status.st_size:
            fcntl.fcntl(file, fcntl.F_SETFL, flags := flags | os.O_APPEND)
    if flags & os.O_APPEND or not status.st_size:
        return Reopened(path, flags, status.st_mode, status.st_uid, status.st_gid)
    return None


def first_in_the_way(contents: Contents) -> str:
    """Say why a file cannot be held again, or return nothing. This runs in `Container.inside`."""
    for file in contents.reopened:
        if now := survey.state(file.path):
            has_content = now[3:4] != [0] and not file.flags & os.O_APPEND
            if has_content or now[:3] != [file.mode, file.uid, file.gid]:
                return f"the mounted file {file.path} has changed"
    for lock in contents.locks:
        if _is_taken(lock):
            return f"another program has locked the mounted file {lock.path}"
    for path in contents.mounts.sockets:
        if os.path.lexists(path) and not _is_dead_socket(path):
            return f"the mounted file {path} is in use"
    return ""


def _is_taken(lock: Lock) -> bool:
    with contextlib.suppress(FileNotFoundError), open(lock.path, "rb") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if lock.is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        wanted = linux.FLOCK.pack(fcntl.F_RDLCK if lock.is_shared else fcntl.F_WRLCK, 0, 0, 0, 0)
        return bool(
            linux.FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, wanted))[0] != fcntl.F_UNLCK
        )
    return False


def _is_dead_socket(path: str) -> bool:
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        return False
    # A datagram socket is told of a listener without that noticing.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(path)
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
    return False


def _open_if_the_same(container: Container, file: Reopened) -> int:
    """We are root. So the program must not get a device, or another's file, in a log's place."""
    place = container.open(file.path, os.O_PATH | os.O_NOFOLLOW)
    try:
        status = os.fstat(place)
        if (status.st_mode, status.st_uid, status.st_gid) != (file.mode, file.uid, file.gid):
            raise Failure(f"the log {file.path} has been replaced", Cause.CONTAINER)
        return os.open(f"/proc/self/fd/{place}", file.flags & ~os.O_NOFOLLOW)
    finally:
        os.close(place)


@contextlib.contextmanager
def reopening(container: Container, files: Iterable[Reopened]) -> Iterator[dict[str, int]]:
    """Open each file at its end, and make a missing one. Yield them by CRIU's names for them."""
    with contextlib.ExitStack() as stack:
        opened = {}
        for file in files:
            try:
                fd = container.open(file.path, file.flags | os.O_CREAT | os.O_EXCL)
            except FileExistsError:
                fd = _open_if_the_same(container, file)
            else:
                os.fchown(fd, file.uid, file.gid)
                os.fchmod(fd, stat.S_IMODE(file.mode))
            stack.callback(os.close, fd)
            fcntl.fcntl(fd, fcntl.F_SETFL, file.flags)
            os.lseek(fd, 0, os.SEEK_END)
            opened[file.path.removeprefix("/")] = fd
        yield opened
