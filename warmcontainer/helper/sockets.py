"""Look at the program's sockets, through copies of its descriptors."""

import contextlib
import socket
import struct
from collections.abc import Iterator

from warmcontainer.helper import linux, proc

INTERNET = (socket.AF_INET, socket.AF_INET6)
_LEVELS = {
    socket.SOL_SOCKET: range(1, 90),
    socket.IPPROTO_IP: range(1, 52),
    socket.IPPROTO_IPV6: range(1, 80),
    socket.IPPROTO_TCP: range(1, 50),
    socket.IPPROTO_UDP: [1, *range(100, 105)],
}
# Every other option is compared. These tell of traffic or of the peer, name a kernel object, or
# change something when they are read.
_NOT_SETTINGS = {
    socket.SOL_SOCKET: (4, 17, 26, 28, 31, 49, 55, 56, 57, 59, 71, 77),
    socket.IPPROTO_IP: (9, 14, 41, 48),
    socket.IPPROTO_IPV6: (6, 24, 48, 61),
    socket.IPPROTO_TCP: (11, 12, 20, 21, 24, 26, 28, 29, 33, 35),
}
# The kernel tunes these for each connection: the buffers, the segment size and the window. It keeps
# the first packet's hops and interface in the multicast options.
_TUNED = {
    socket.SOL_SOCKET: (7, 8),
    socket.IPPROTO_TCP: (2, 10),
    socket.IPPROTO_IP: (32, 33),
    socket.IPPROTO_IPV6: (17, 18),
}
_OPTION_BYTES = 16


@contextlib.contextmanager
def copy_of(pid: int, fd: int) -> Iterator[socket.socket]:
    with socket.socket(fileno=linux.copy_descriptor(pid, fd)) as copy:
        yield copy


def all_of(pid: int) -> Iterator[tuple[int, socket.socket]]:
    """Yield each socket of a process with its descriptor's number. The copy is then closed."""
    for fd, target in proc.descriptors(pid).items():
        if target.startswith("socket:"):
            with contextlib.ExitStack() as stack:
                try:
                    copy = stack.enter_context(copy_of(pid, fd))
                except OSError:
                    if proc.link(pid, f"fd/{fd}") == target:
                        raise
                    continue  # It has been closed meanwhile.
                yield fd, copy


def is_listening(each: socket.socket) -> bool:
    return bool(each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def own_address(each: socket.socket) -> object:
    with contextlib.suppress(OSError):
        return each.getsockname()
    return None


def peer_address(each: socket.socket) -> object:
    with contextlib.suppress(OSError):
        return each.getpeername()
    return None


def queue_of(listener: socket.socket) -> tuple[int, int]:
    """Return how many connections wait for a TCP listener, and how many may."""
    waiting, most = struct.unpack_from("24xII", listener.getsockopt(6, socket.TCP_INFO, 32))
    return waiting, most


def options(each: socket.socket) -> dict[tuple[int, int], bytes]:
    """Return the value of every option that a socket has, by its level and number."""
    found, is_connection = {}, each.type == socket.SOCK_STREAM and not is_listening(each)
    for level in _LEVELS if each.family in INTERNET else [socket.SOL_SOCKET]:
        left_out = {*_NOT_SETTINGS.get(level, ()), *(_TUNED.get(level, ()) * is_connection)}
        for number in set(_LEVELS[level]) - left_out:
            with contextlib.suppress(OSError):
                found[level, number] = each.getsockopt(level, number, _OPTION_BYTES)
    return found
