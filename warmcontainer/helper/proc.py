"""Read /proc. A PID is the host's, and a process that has gone shows nothing."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_SYS_RESOURCE = 24
_LISTENING = "0A"
_ENGINES_RESOLVER = "0B00007F"
"""127.0.0.11, as the kernel prints it."""


def text(pid: int | str, name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
    return ""


def link(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/{name}")
    return ""


def _numbers(pid: int, folder: str) -> list[int]:
    with contextlib.suppress(OSError):
        return sorted(map(int, os.listdir(f"/proc/{pid}/{folder}")))
    return []


def status(pid: int | str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text(pid, "status").splitlines())
    return {name: " ".join(value.split()) for name, _, value in pairs}


def stat(pid: int) -> list[str]:
    """Return the fields of `stat` from the third on, which is the state."""
    return text(pid, "stat").rpartition(")")[2].split()


def state_of(pid: int) -> str:
    """Return the kernel's letter for the state of a process or thread."""
    return "".join(stat(pid)[:1])


def is_alive(pid: int) -> bool:
    """Return False also for a zombie."""
    return state_of(pid) not in ("", "Z", "X")


def name_of(pid: int) -> str:
    return text(pid, "comm").strip()


def inner_pid(pid: int) -> int:
    """Return the number that a process or thread has in its own PID namespace, or 0."""
    found = re.search(r"(?m)^NSpid:.*\s(\d+)$", text(pid, "status"))
    return int(found[1]) if found else 0


def threads_of(pid: int) -> list[int]:
    return _numbers(pid, "task")


def descendants(pid: int) -> list[int]:
    """Return all processes below one, each before its children."""
    lists = (text(pid, f"task/{thread}/children") for thread in threads_of(pid))
    children = map(int, " ".join(lists).split())
    return [found for child in children for found in (child, *descendants(child))]


def descriptors(pid: int) -> dict[int, str]:
    """Return what each descriptor leads to."""
    return {fd: target for fd in _numbers(pid, "fd") if (target := link(pid, f"fd/{fd}"))}


def mapped_paths(pid: int) -> set[str]:
    """Return the files that a process has mapped, without the deleted ones."""
    paths = re.findall(r"(?m)^(?:\S+ +){5}(/.*)$", text(pid, "maps"))
    return {path for path in paths if not path.endswith(" (deleted)")}


class Mapping(NamedTuple):
    addresses: range
    permissions: str
    name: str
    flags: list[str]


def mappings(pid: int) -> list[Mapping]:
    pattern = r"(?m)^(\w+)-(\w+) (\S+) \S+ \S+ \S+ *(.*)\n(?:.*\n)*?VmFlags:(.*)"
    return [
        Mapping(range(int(start, 16), int(end, 16)), permissions, name, flags.split())
        for start, end, permissions, name, flags in re.findall(pattern, text(pid, "smaps"))
    ]


def listeners(pid: int | str) -> dict[int, int]:
    """Return how many connections wait at each TCP port that is open in a process's network."""
    found: dict[int, int] = {}
    for table in ("tcp", "tcp6"):
        for row in text(pid, f"net/{table}").splitlines()[1:]:
            _, local, _, state, queues = row.split()[:5]
            address, port = local.split(":")
            if state == _LISTENING and address != _ENGINES_RESOLVER:
                found[int(port, 16)] = found.get(int(port, 16), 0) + int(queues.split(":")[1], 16)
    return found


def security_label(pid: int) -> str:
    """Return the AppArmor profile or SELinux context, as `docker-default (enforce)`."""
    return (text(pid, "attr/apparmor/current") or text(pid, "attr/current")).strip("\0\n")


def limits(pid: int) -> Iterator[tuple[int, str, str]]:
    """Yield each limit's number, name, and soft and hard value."""
    for number, line in enumerate(text(pid, "limits").splitlines()[1:]):
        yield number, line[:25].strip(), " ".join(line[25:].split()[:2])


def hard_limits(pid: int) -> dict[int, float]:
    """Return each hard limit by its number. One that is unlimited is infinity."""
    hard = {number: value.split()[1] for number, _, value in limits(pid)}
    return {number: math.inf if size == "unlimited" else int(size) for number, size in hard.items()}


def may_set_limits(pid: int | str) -> bool:
    """Return whether a process, or a container that it starts, can have CAP_SYS_RESOURCE."""
    return bool(int(status(pid).get("CapBnd", "0"), 16) >> _SYS_RESOURCE & 1)


def free_memory_bytes() -> int:
    found = re.search(r"MemAvailable: +(\d+)", text(".", "meminfo"))
    return int(found[1]) << 10 if found else 0
