"""Connections to other hosts. An idle one is closed for the dump, as a network fault would do."""

import contextlib
import ipaddress
import socket
import struct
import time
from collections.abc import Collection

from warmcontainer.helper import linux, proc, sockets
from warmcontainer.helper.container import Container

_AS_IPV6 = "::ffff:"
_IDLE_MS = 1000
_LONGEST_WAIT_S = 5
_BIND_ADDRESS_NO_PORT = (socket.IPPROTO_IP, 24)


def is_local(text: str) -> bool:
    """Return whether an address means the same in every container."""
    address = ipaddress.ip_address(text.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


class Ends:
    """The ends of a program's connections."""

    def __init__(self, container: Container, pids: Collection[int]) -> None:
        self._has_own_network = not container.is_on_host_network
        self._held = {_addresses(each) for pid in pids for _, each in sockets.all_of(pid)}

    def outside_peer(self, each: socket.socket) -> str:
        """Name the other host or program that a socket is connected to, if there is one."""
        if not (addresses := _addresses(each)):
            return ""
        own, peer = addresses
        is_near = self._has_own_network and (is_local(peer[0]) or peer[0] == own[0])
        return "" if is_near or (peer, own) in self._held else f"{peer[0]}, port {peer[1]}"


def _addresses(each: socket.socket) -> tuple[tuple[str, int], tuple[str, int]] | None:
    """Return the two ends of a connected Internet socket, its own first."""
    match sockets.own_address(each), sockets.peer_address(each):
        case (str(own), int(own_port), *_), (str(peer), int(peer_port), *_) if (
            each.family in sockets.INTERNET
        ):
            return (own.removeprefix(_AS_IPV6), own_port), (peer.removeprefix(_AS_IPV6), peer_port)
    return None


def can_be_closed(each: socket.socket) -> bool:
    """Return whether a connection is one of TCP, with nothing under way for a second."""
    if each.proto != socket.IPPROTO_TCP:
        return False
    info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56)
    unacknowledged, since_sent_ms, since_received_ms = struct.unpack("24xI16xI4xI", info)
    return not unacknowledged and min(since_sent_ms, since_received_ms) >= _IDLE_MS


def await_idle(container: Container, pids: Collection[int]) -> None:
    """Give the connections of a running program a few seconds to fall idle."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        ends = Ends(container, pids)
        outside = (
            each for pid in pids for _, each in sockets.all_of(pid) if ends.outside_peer(each)
        )
        if all(map(can_be_closed, outside)):
            return
        time.sleep(0.1)


def close_outside(container: Container, pids: Collection[int]) -> list[str]:
    """Reset a stopped program's connections to other hosts. Return a note for each."""
    notes, ends = [], Ends(container, pids)
    for pid in pids:
        for _, each in sockets.all_of(pid):
            if peer := ends.outside_peer(each):
                # To connect to an address of no family is to disconnect.
                linux.checked(linux.libc.connect(each.fileno(), bytes(16), 16))
                name = proc.name_of(pid)
                notes.append(f"{name} has talked to {peer}. Each copy finds that connection closed")
    forget_closed(pids)
    return list(dict.fromkeys(notes))


def forget_closed(pids: Collection[int]) -> None:
    """Make closed connections forget the address and port that they have given back.

    CRIU would bind those. But a copy has another address, and on the host's network another
    program may have the port by then.
    """
    for pid in pids:
        for _, each in sockets.all_of(pid):
            _forget_address_if_closed(each)


def _forget_address_if_closed(each: socket.socket) -> None:
    is_tcp = each.family in sockets.INTERNET and each.proto == socket.IPPROTO_TCP
    if not is_tcp or not each.getsockname()[1] or sockets.peer_address(each):
        return
    was_set = each.getsockopt(*_BIND_ADDRESS_NO_PORT)
    each.setsockopt(*_BIND_ADDRESS_NO_PORT, 1)
    with contextlib.suppress(OSError):  # The kernel refuses a socket that holds its port.
        each.bind(("", 0))
    each.setsockopt(*_BIND_ADDRESS_NO_PORT, was_set)
