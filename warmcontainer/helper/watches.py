"""Save inotify watches by their paths.

CRIU saves one by its file's inode, which another container's copy of the file does not have. So we
remove the watches before the dump, and add them again after a restore.
"""

import collections
import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Collection, Iterator

from warmcontainer.helper import linux, proc
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import Watch
from warmcontainer.helper.protocol import Failure, Obstacle

_WATCH = re.compile(r"(?m)^inotify wd:(\w+) ino:(\w+) sdev:(\w+) mask:(\w+)")
_SET_NEXT_NUMBER, _DONT_FOLLOW = 0x40044900, 0x02000000
_CURE = "turn off its reloading on changes, or have it poll"


def take_out(container: Container) -> list[Watch]:
    """Remove the watches of a stopped program, and return them.

    Call this before looking at any of its files, which would be events.
    """
    with contextlib.ExitStack() as stack:
        queues = [
            (
                inner,
                fd,
                proc.name_of(pid),
                stack.enter_context(open(linux.copy_descriptor(pid, fd), "rb", 0)),
            )
            for inner, pid in container.program_pids().items()
            for fd, target in proc.descriptors(pid).items()
            if target == "anon_inode:inotify"
        ]
        for _, _, name, queue in queues:
            if linux.unread_bytes(queue.fileno()):
                problem = f"{name} has inotify events that it has not read"
                raise Failure([Obstacle(problem, _CURE)])
        return [
            Watch(inner, fd, *each)
            for inner, fd, name, queue in queues
            for each in _take_out_of(container, queue.fileno(), name)
        ]


def put_back(container: Container, watches: Collection[Watch]) -> None:
    """Add the watches again, under the numbers that the program knows."""

    def add(pids: dict[int, int]) -> None:
        for watch in sorted(watches):
            with open(linux.copy_descriptor(pids[watch.pid], watch.fd), "rb", 0) as queue:
                fcntl.ioctl(queue, _SET_NEXT_NUMBER, watch.number)
                linux.add_watch(queue.fileno(), watch.path, watch.mask | _DONT_FOLLOW)

    if watches:
        pids = container.program_pids()
        container.inside(lambda: add(pids))


def _take_out_of(container: Container, fd: int, name: str) -> list[tuple[int, str, int]]:
    """Empty one inotify descriptor. Return the number, the path and the mask of each watch."""
    rows = [[int(n, 16) for n in row] for row in _WATCH.findall(proc.text("self", f"fdinfo/{fd}"))]
    files = {(device, inode) for _, inode, device, _ in rows}
    paths = container.inside(lambda: dict(_paths_of(container, files))) if rows else {}
    if files - paths.keys():
        raise Failure([Obstacle(f"{name} watches a deleted file with inotify", _CURE)])
    for number, *_ in rows:
        linux.checked(linux.libc.inotify_rm_watch(fd, number))
    while size := linux.unread_bytes(fd):  # Each removal is an event.
        os.read(fd, size)
    return [(number, paths[device, inode], mask) for number, inode, device, mask in rows]


def _paths_of(
    container: Container, files: Collection[tuple[int, int]]
) -> Iterator[tuple[tuple[int, int], str]]:
    """Yield a path for each device and inode. This runs in `Container.inside`."""
    left = set(files)
    for top, mount in container.mounts.items():
        waiting = collections.deque([top])
        while waiting and any(device == mount.device for device, _ in left):
            status = os.lstat(path := waiting.popleft())
            if (file := (mount.device, status.st_ino)) in left:
                left.remove(file)
                yield file, path
            if stat.S_ISDIR(status.st_mode):
                below = (os.path.join(path, name) for name in os.listdir(path))
                waiting += (each for each in below if each not in container.mounts)
