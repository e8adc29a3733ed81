"""Find what a program has that cannot be saved, and name it with its cure."""

import contextlib
import fcntl
import os
import re
import socket
import stat
import struct
from collections.abc import Collection, Iterator

from warmcontainer.helper import connections, kernel_view, proc, semaphores, sockets
from warmcontainer.helper.container import Container
from warmcontainer.helper.protocol import Failure, Obstacle

# No watched start gets a ring: see calls.py.
_SAVED_KINDS = re.compile(r"eventfd|eventpoll|signalfd|timerfd|pidfd|inotify|io_uring")
_SAVED_DEVICES = re.compile(r"/dev/(null|zero|full|u?random|tty|ptmx|pts/.*|nvidia.*)")
_SAVED_FAMILIES = (socket.AF_UNIX, socket.AF_NETLINK, socket.AF_PACKET)
_MULTIPATH_TCP, _SIOCUNIXFILE = 262, 0x89E0
_DO_WITHOUT = "have the program close it first, as by --before-snapshot"


def refuse_any(
    container: Container, pids: Collection[int], more: Collection[Obstacle] = ()
) -> None:
    """Fail with all the obstacles in these processes and their container, if there are any."""
    found, ends = [*more, *_in_container(container)], connections.Ends(container, pids)
    for pid in pids:
        name = proc.name_of(pid)
        own = [*_in_process(container, pid), *_in_descriptors(pid)]
        for _, each in sockets.all_of(pid):
            own += _in_socket(container, each, ends)
        found += [obstacle._replace(problem=f"{name} {obstacle.problem}") for obstacle in own]
    if found:
        raise Failure(list(dict.fromkeys(found)))


def daemons(pids: Collection[int], tree: Collection[int]) -> list[Obstacle]:
    """Name those of the processes that are not in the program's tree."""
    cure = "start it in the foreground, or with `&` from a shell that stays"
    return [
        Obstacle(
            f"the process {proc.name_of(pid)} has left the program's tree, as daemons do", cure
        )
        for pid in filter(proc.is_alive, set(pids) - set(tree))
    ]


def _in_container(container: Container) -> Iterator[Obstacle]:
    for kind, name in (("msg", "message queue"), ("shm", "shared memory segment")):
        if semaphores.table(container, kind):
            yield Obstacle(f"it has a System V {name}", "have it use a socket, or /dev/shm")
    if "/dev/mqueue" in container.mounts:
        for name in container.inside(lambda: os.listdir("/dev/mqueue")):
            yield Obstacle(f"it has the POSIX message queue {name}", "have it use a socket")


def _in_process(container: Container, pid: int) -> Iterator[Obstacle]:
    status = proc.status(pid)
    ids = {*status.get("Uid", "0").split()[:3], *status.get("Gid", "0").split()[:3]}
    if ids != {"0"} and not proc.may_set_limits("self"):
        problem = "is not root's, and this host gives no container the capability SYS_RESOURCE"
        yield Obstacle(problem, "run it as root, or on an ordinary host")
    if names := kernel_view.own_namespaces(container, pid):
        yield Obstacle(f"has namespaces of its own ({', '.join(names)})", "turn its sandbox off")
    if status.get("TracerPid", "0") != "0":
        yield Obstacle("is being traced", "end the debugger")


def _in_descriptors(pid: int) -> Iterator[Obstacle]:
    for fd, target in proc.descriptors(pid).items():
        kind = target.removeprefix("anon_inode:").strip("[]")
        if target.startswith("anon_inode:") and not _SAVED_KINDS.fullmatch(kind):
            yield Obstacle(f"uses {kind}", _DO_WITHOUT)
        elif target.startswith("/") and not _SAVED_DEVICES.fullmatch(target):
            with contextlib.suppress(OSError):
                status = os.stat(f"/proc/{pid}/fd/{fd}")
                is_memory_device = os.major(status.st_rdev) == 1
                if (
                    stat.S_IFMT(status.st_mode) in (stat.S_IFCHR, stat.S_IFBLK)
                    and not is_memory_device
                ):
                    yield Obstacle(f"has the device {target} open", _DO_WITHOUT)


def _in_socket(
    container: Container, each: socket.socket, ends: connections.Ends
) -> Iterator[Obstacle]:
    if each.family in sockets.INTERNET:
        yield from _in_internet_socket(container, each, ends.outside_peer(each))
    elif each.family == socket.AF_UNIX:
        yield from _in_unix_socket(container, each)
    elif each.family not in _SAVED_FAMILIES:
        name = getattr(each.family, "name", each.family)
        yield Obstacle(f"has a socket of the family {name}", _DO_WITHOUT)


def _in_internet_socket(container: Container, each: socket.socket, peer: str) -> Iterator[Obstacle]:
    own = sockets.own_address(each)
    assert isinstance(own, tuple)
    if each.proto == _MULTIPATH_TCP:
        yield Obstacle("uses Multipath TCP", "for a Go program, add multipathtcp=0 to your GODEBUG")
    elif peer:
        if not connections.can_be_closed(each):
            cure = "have the program close it, as by HF_HUB_OFFLINE=1 or --before-snapshot"
            yield Obstacle(f"has a connection to {peer} in use", cure)
    elif not (connections.is_local(own[0]) or container.is_on_host_network):
        problem = f"has a socket bound to the container's address {own[0]}, which will be another"
        yield Obstacle(problem, "have it use 0.0.0.0 or 127.0.0.1")
    elif sockets.is_listening(each) and sockets.queue_of(each)[0]:
        problem = f"has not accepted a connection that waits at port {own[1]}"
        yield Obstacle(problem, "give a --ready or --request that it answers when it is ready")


def _in_unix_socket(container: Container, each: socket.socket) -> Iterator[Obstacle]:
    own, peer = sockets.own_address(each), sockets.peer_address(each)
    if each.type != socket.SOCK_DGRAM and peer is not None and not sockets.is_listening(each):
        (other,) = struct.unpack_from(
            "i", each.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        if proc.link(other, "ns/pid") not in ("", proc.link(container.pid, "ns/pid")):
            yield Obstacle(
                f"is connected to the socket {peer!r}, outside its container", _DO_WITHOUT
            )
    elif own and isinstance(own, str):
        with open(fcntl.ioctl(each, _SIOCUNIXFILE), "rb", 0) as file:
            names, path = (
                os.fstat(file.fileno()).st_nlink,
                proc.link(os.getpid(), f"fd/{file.fileno()}"),
            )
        is_as_bound = os.path.basename(path) == os.path.basename(own) and names == 1
        if names and not is_as_bound:
            cure = "have it bind the name that clients use, or use a TCP port"
            yield Obstacle(f"has moved or linked its Unix socket {own} to another name", cure)
