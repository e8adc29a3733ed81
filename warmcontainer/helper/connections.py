"""Connections to other hosts. An idle one is closed for the dump, as a network fault would do."""

import ipaddress
import socket
import struct
import time
from collections.abc import Collection

from warmcontainer.helper import linux, proc, sockets

_IDLE_MS = 1000
_LONGEST_WAIT_S = 5


def is_local(text: str) -> bool:
    """Return whether an address means the same in every container."""
    address = ipaddress.ip_address(text.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def outside_peer(each: socket.socket) -> str:
    """Name the other host that a socket is connected to, if there is one."""
    own, peer = sockets.own_address(each), sockets.peer_address(each)
    if each.family not in sockets.INTERNET or not (
        isinstance(own, tuple) and isinstance(peer, tuple)
    ):
        return ""
    return "" if is_local(peer[0]) or peer[0] == own[0] else f"{peer[0]}, port {peer[1]}"


def can_be_closed(each: socket.socket) -> bool:
    """Return whether a connection is one of TCP, with nothing under way for a second."""
    if each.proto != socket.IPPROTO_TCP:
        return False
    info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56)
    unacknowledged, since_sent_ms, since_received_ms = struct.unpack("24xI16xI4xI", info)
    return not unacknowledged and min(since_sent_ms, since_received_ms) >= _IDLE_MS


def await_idle(pids: Collection[int]) -> None:
    """Give the connections of a running program a few seconds to fall idle."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline and any(
        outside_peer(each) and not can_be_closed(each)
        for pid in pids
        for _, each in sockets.all_of(pid)
    ):
        time.sleep(0.1)


def close_outside(pids: Collection[int]) -> list[str]:
    """Reset a stopped program's connections to other hosts. Return a note for each."""
    notes = []
    for pid in pids:
        for _, each in sockets.all_of(pid):
            if peer := outside_peer(each):
                # To connect to an address of no family is to disconnect.
                linux.checked(linux.libc.connect(each.fileno(), bytes(16), 16))
                name = proc.name_of(pid)
                notes.append(f"{name} has talked to {peer}. Each copy finds that connection closed")
    return list(dict.fromkeys(notes))
