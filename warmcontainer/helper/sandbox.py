"""What the engine has given a container, as the kernel shows it.

A line does not say all of that. The engine's default limits and seccomp filter, the host's AppArmor
and its DNS servers can all change while a snapshot lies in the store.
"""

import contextlib
import ctypes
import hashlib
import os
import re
import socket
import struct
from collections.abc import Iterator, Mapping

from warmcontainer.helper import proc, threads
from warmcontainer.helper.container import Container
from warmcontainer.helper.linux import libc
from warmcontainer.helper.network_files import NetworkFiles
from warmcontainer.helper.protocol import Cause, Failure

_FIELDS = ("Uid", "Gid", "Groups", "CapBnd", "CapEff", "NoNewPrivs", "Umask")
# The kernel sizes these by the memory that is free as it boots.
_UNSTEADY_LIMITS = ("Max processes", "Max pending signals")
_SECCOMP_GET_FILTER, _JUMP = 0x420C, 5
_NETLINK_NETFILTER, _NFT_GET_GENERATION = 12, 10 << 8 | 16


def read(container: Container, network_files: NetworkFiles) -> dict[str, str]:
    """Describe a container whose first process is still waiting."""
    status = proc.status(container.pid)
    found = {name: status.get(name, "") for name in _FIELDS}
    # A program sizes its pools of threads by this.
    found["number of CPUs"] = str(len(os.sched_getaffinity(container.pid)))
    limits = proc.limits(container.pid)
    found |= {name: value for _, name, value in limits if name not in _UNSTEADY_LIMITS}
    # SELinux gives each container two categories of its own.
    found["security label"] = re.sub(r":c\d+,c\d+$", "", proc.security_label(container.pid))
    found["seccomp filter"] = _seccomp_digest(container.pid)
    return found | network_files.settings()


def refuse_higher_limits(container: Container) -> None:
    """Fail if CRIU could not give a limit back. It would go on in silence."""
    if proc.may_set_limits("self"):
        return
    theirs, ours = proc.hard_limits(container.pid), proc.hard_limits(os.getpid())
    for number, name, _ in proc.limits(container.pid):
        if theirs[number] > ours[number]:
            raise Failure(f"its limit '{name}' is above the agent's own", Cause.CONTAINER)


def first_difference(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    for name, value in before.items():
        if now.get(name) != value:
            rows, old_rows = now.get(name, "").split(" / "), value.split(" / ")
            is_now = " / ".join(row for row in rows if row not in old_rows)
            was = " / ".join(row for row in old_rows if row not in rows)
            return f"the container's '{name}' is {is_now[:99]!r}, and was {was[:99]!r}"
    return ""


def _seccomp_digest(pid: int) -> str:
    """Return a digest of a process's filters. runc writes their steps in no fixed order."""
    steps: list[tuple[int, ...]] = []
    buffer = ctypes.create_string_buffer(8 << 12)
    with threads.holding(pid):
        number = 0
        while (count := libc.ptrace(_SECCOMP_GET_FILTER, pid, ctypes.c_long(number), buffer)) > 0:
            steps += struct.iter_unpack("HxxI", buffer.raw[: 8 * count])
            number += 1
    tests = sorted({step for step in steps if step[0] != _JUMP})
    return hashlib.sha256(repr(tests).encode()).hexdigest()[:16] if steps else "none"


def shared_settings(container: Container) -> dict[str, object]:
    """Return what belongs to the whole container, and not to a process that CRIU would save."""

    def rows(name: str) -> Iterator[list[str]]:
        return map(str.split, proc.text(container.pid, f"net/{name}").splitlines())

    groups = re.findall(r"(?m)^\t+(\w{8})", proc.text(container.pid, "net/igmp"))
    with container.joined("uts"):
        hostname = socket.gethostname()
    found: dict[str, object] = {"mounts": container.read_mounts(), "host name": hostname}
    if container.is_on_host_network:  # That is the host's to change, and outlasts the container.
        return found
    return found | {
        "network interfaces": [row[0] for row in rows("dev")],
        "addresses and routes": [list(rows("fib_trie")), [row[:3] for row in rows("route")]],
        "multicast groups": sorted(groups),
        "firewall": [list(rows("ip_tables_names")), _firewall_generation(container)],
    }


def _firewall_generation(container: Container) -> bytes:
    """Return the number that nftables counts up with each change of its rules."""
    with contextlib.suppress(OSError):
        with container.joined("net"):
            link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        with link:
            link.send(struct.pack("IHHII4x", 20, _NFT_GET_GENERATION, 1, 0, 0))
            return link.recv(4096, socket.MSG_DONTWAIT)[24:28]
    return b""
