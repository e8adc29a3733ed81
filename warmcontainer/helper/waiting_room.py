"""Have clients wait at a program's ports until it has resumed, and its hooks have run.

We listen on each port first. CRIU's listener then joins ours, as SO_REUSEPORT allows. When ours
closes, the kernel moves its queue to the program's. Where it cannot, ours drops each first packet,
which the client then sends again.
"""

import contextlib
import ctypes
import socket
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from warmcontainer.helper import linux, sockets
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import Listener

_ATTACH_FILTER, _ATTACH_CHOICE = 26, 51
_MIGRATION_NAME = "net.ipv4.tcp_migrate_req"
_MIGRATION = Path("/proc/sys", *_MIGRATION_NAME.split("."))
"""Linux has it since 5.14."""
_SHARING = (socket.SOL_SOCKET, socket.SO_REUSEPORT)
_QUEUE = 4096
_DEVICE_BYTES = 16
# Classic BPF that chooses a socket by its number. The last takes the program's for loopback.
_OURS, _THE_PROGRAMS = [(6, 0, 0, 0)], [(6, 0, 0, 1)]
_BY_INTERFACE = [(0x20, 0, 0, 0xFFFFF008), (0x15, 0, 1, 1), *_THE_PROGRAMS, *_OURS]
_DROP_ALL = [(6, 0, 0, 0)]


def prepare(pids: Mapping[int, int]) -> list[Listener]:
    """Return where a stopped program listens, and let a waiting room share each of those ports."""
    found = []
    for inner, pid in pids.items():
        for fd, each in sockets.all_of(pid):
            if each.family in sockets.INTERNET and sockets.is_listening(each):
                address, port = each.getsockname()[:2]
                is_ipv6_only = each.family == socket.AF_INET6 and _is_ipv6_only(each)
                device = each.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _DEVICE_BYTES)
                was_shared = bool(each.getsockopt(*_SHARING))
                if not any(device):
                    found.append(Listener(inner, fd, address, port, is_ipv6_only, was_shared))
                    each.setsockopt(*_SHARING, 1)
    return found


def stop_sharing(listeners: Sequence[Listener], pids: Mapping[int, int]) -> None:
    """Take back what `prepare` has set. A hook may have had the program close a listener."""
    for listener in listeners:
        if not listener.was_shared:
            with (
                contextlib.suppress(OSError, KeyError),
                sockets.copy_of(pids[listener.pid], listener.fd) as each,
            ):
                each.setsockopt(*_SHARING, 0)


def _is_ipv6_only(each: socket.socket) -> bool:
    return bool(each.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY))


class WaitingRoom(contextlib.ExitStack):
    """It is open until it is closed."""

    def __init__(self, container: Container, listeners: Sequence[Listener], has_hooks: bool):
        super().__init__()
        self._sockets: list[socket.socket] = []
        ports = {(each.address, each.port): each for each in listeners}
        with contextlib.ExitStack() as stack, container.joined("net"):
            # On the host's network, that setting is not ours to change.
            can_move = not container.is_on_host_network and _MIGRATION.exists()
            if can_move:
                stack.callback(_set_migration, container, int(_MIGRATION.read_text()))
                linux.set_sysctl(_MIGRATION_NAME, 1)
            for each in ports.values():
                family = socket.AF_INET6 if ":" in each.address else socket.AF_INET
                self._sockets.append(made := stack.enter_context(socket.socket(family)))
                _listen(made, each, can_move)
                attach(made, _ATTACH_CHOICE, _OURS if has_hooks else _THE_PROGRAMS)
            self.enter_context(stack.pop_all())

    def let_hooks_in(self) -> None:
        for each in self._sockets:
            attach(each, _ATTACH_CHOICE, _BY_INTERFACE)


def _listen(made: socket.socket, listener: Listener, can_move: bool) -> None:
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        made.setsockopt(socket.SOL_SOCKET, option, 1)
    if made.family == socket.AF_INET6:
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, listener.is_ipv6_only)
    if not can_move:
        attach(made, _ATTACH_FILTER, _DROP_ALL)
    made.bind((listener.address, listener.port))
    made.listen(_QUEUE)


def attach(each: socket.socket, option: int, steps: Sequence[tuple[int, ...]]) -> None:
    """Give a socket a program of classic BPF."""
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    reference = struct.pack("HP", len(steps), ctypes.addressof(program))
    each.setsockopt(socket.SOL_SOCKET, option, reference)


def _set_migration(container: Container, value: int) -> None:
    with contextlib.suppress(OSError), container.joined("net"):
        linux.set_sysctl(_MIGRATION_NAME, value)
