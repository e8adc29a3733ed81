"""Learn which neighbours a program looks up by name, and check that those have not moved.

A program keeps the address that it got, and an engine soon gives that to another container.
"""

import contextlib
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence

from warmcontainer.helper import proc, waiting_room
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import Lookup

_PORT = 53
_A, _IN = 1, 1
_SO_ATTACH_FILTER, _SO_RCVBUFFORCE = 26, 33
# Classic BPF: skip the IP header, load the source port, and keep the packet if that is 53.
_FROM_A_SERVER = [
    (0xB1, 0, 0, 0),
    (0x48, 0, 0, 0),
    (0x15, 0, 1, _PORT),
    (6, 0, 0, 1 << 16),
    (6, 0, 0, 0),
]
_ANSWER_TIMEOUT_S = 2
# The engine answers for a container at once, and passes other names on.
_NEIGHBOUR_TIMEOUT_S = 0.05


class Listener:
    """Gets a copy of each DNS answer that reaches a container."""

    def __init__(self, container: Container) -> None:
        self._container = container
        with container.joined("net"):
            self._socket = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP)
        waiting_room.attach(self._socket, _SO_ATTACH_FILTER, _FROM_A_SERVER)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 32 << 20)

    def finish(self) -> list[Lookup]:
        """Return the last answer for each name that was a neighbour's, or nobody's."""
        answers = {}
        with self._socket, contextlib.suppress(BlockingIOError):
            while True:
                packet, (server, _) = self._socket.recvfrom(1 << 16, socket.MSG_DONTWAIT)
                headers_bytes = 4 * (packet[0] & 15) + 8
                if answer := parse_answer(packet[headers_bytes:]):
                    answers[server, answer[0]] = answer[1]
        found = []
        for (server, name), addresses in answers.items():
            near = _neighbours(self._container, addresses)
            if near or not addresses:
                found.append(Lookup(server, name, near))
        return found


def first_change(container: Container, lookups: Sequence[Lookup]) -> str:
    """Ask for the names again. Say which has moved, gone or come, or return nothing."""
    answers = dict(_ask(container, lookups)) if lookups else {}
    for _, name, addresses in lookups:
        now = _neighbours(container, answers.get(name, []))
        if not set(addresses) <= set(now) or (now and not addresses):
            was, is_now = (", ".join(each) or "no address" for each in (addresses, now))
            return f"the name {name} gave {was} at the program's start, and now gives {is_now}"
    return ""


def _ask(container: Container, lookups: Sequence[Lookup]) -> Iterator[tuple[str, list[str]]]:
    """Yield the names that are answered in time, each with its addresses."""
    with container.joined("net"):
        asking = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with asking, contextlib.suppress(OSError):
        for number, lookup in enumerate(lookups):
            labels = (label.encode("latin-1") for label in lookup.name.split("."))
            name = b"".join(bytes([len(label)]) + label for label in labels)
            header = struct.pack("!6H", number & 0xFFFF, 0x100, 1, 0, 0, 0)
            asking.sendto(header + name + struct.pack("!BHH", 0, _A, _IN), (lookup.server, _PORT))
        waiting, began = {lookup.name: lookup for lookup in lookups}, time.monotonic()
        while waiting:
            is_expected = any(lookup.addresses for lookup in waiting.values())
            timeout_s = _ANSWER_TIMEOUT_S if is_expected else _NEIGHBOUR_TIMEOUT_S
            if not select.select([asking], [], [], max(0, began + timeout_s - time.monotonic()))[0]:
                return
            if answer := parse_answer(asking.recv(1 << 16)):
                waiting.pop(answer[0], None)
                yield answer


def parse_answer(message: bytes) -> tuple[str, list[str]] | None:
    """Return the name and the addresses in the answer to an IPv4 query, or None for another."""
    with contextlib.suppress(IndexError, struct.error, OSError):
        labels, position = _name_at(message, 12)
        if struct.unpack_from("!HH", message, position) != (_A, _IN) or not labels:
            return None
        position += 4
        addresses = []
        for _ in range(struct.unpack_from("!H", message, 6)[0]):
            _, position = _name_at(message, position)
            kind, _, _, length = struct.unpack_from("!HHIH", message, position)
            position += 10 + length
            if kind == _A:
                addresses.append(socket.inet_ntoa(message[position - length : position]))
        return ".".join(labels).lower(), sorted(addresses)
    return None


def _name_at(message: bytes, position: int) -> tuple[list[str], int]:
    """Return a name's labels up to its end or its pointer, and where the next field begins."""
    labels = []
    while 0 < (length := message[position]) < 0xC0:
        labels.append(message[position + 1 : position + 1 + length].decode("latin-1"))
        position += 1 + length
    return labels, position + (2 if length else 1)


def _neighbours(container: Container, addresses: Sequence[str]) -> list[str]:
    """Return those of the addresses that the container reaches without a gateway."""
    routes = [line.split() for line in proc.text(container.pid, "net/route").splitlines()[1:]]
    subnets = [(int(row[1], 16), int(row[7], 16)) for row in routes if not int(row[2], 16)]

    def is_near(address: str) -> bool:
        (number,) = struct.unpack("I", socket.inet_aton(address))
        return any(mask and number & mask == subnet for subnet, mask in subnets)

    return list(filter(is_near, addresses))
