"""Set what CRIU leaves different in a restored program. The proof finds out what that is."""

import contextlib
import fcntl
import os
import re
import resource
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

from warmcontainer.helper import kernel_view, linux, proc, remote_call, sockets
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import Fact
from warmcontainer.helper.kernel_view import DESCRIPTOR, LIMIT, OPTION, PROCESS, THREAD
from warmcontainer.helper.protocol import Failure, Obstacle

_MOST_NAMED = 6
_LOCK_KINDS = {"READ": fcntl.F_RDLCK, "WRITE": fcntl.F_WRLCK}
_WORDS = {
    "Cpus_allowed_list": "CPU affinity",
    "Mems_allowed_list": "NUMA nodes",
    "SigCgt": "caught signals",
    "SigIgn": "ignored signals",
    "SigBlk": "blocked signals",
    "VmLck": "locked memory",
}


def find(container: Container, dumped: list[Fact]) -> list[Fact]:
    """Repair what differs from the dumped program, and return those repairs.

    Fail, naming them, if differences are left.
    """
    pids, made = container.program_pids(), []
    for fact, _ in kernel_view.differences(dumped, kernel_view.view(container)):
        with contextlib.suppress(OSError, KeyError, ValueError):
            _set(fact, pids)
            made.append(fact)
    if left := kernel_view.differences(dumped, kernel_view.view(container)):
        # One line serves for all the threads, descriptors or mappings that differ alike.
        alike = {(f.topic, f.name.partition(" ")[0]): (f, now) for f, now in reversed(left)}
        named = [_in_words(fact, now, pids) for fact, now in reversed(alike.values())]
        raise Failure(named[:_MOST_NAMED])
    return made


def first_missing_cpu(container: Container, repairs: Iterable[Fact]) -> str:
    """Name a CPU that the program has pinned itself to, and that this container lacks."""
    pinned = {cpu for f in repairs if f.name == kernel_view.AFFINITY for cpu in _cpus(f.value)}
    lacking = sorted(pinned - os.sched_getaffinity(container.pid))
    return f"it has pinned itself to CPU {lacking[0]}, which it now lacks" if lacking else ""


def _cpus(text: str) -> list[int]:
    spans = [list(map(int, span.split("-"))) for span in text.split(",")]
    return [cpu for span in spans for cpu in range(span[0], span[-1] + 1)]


def make(container: Container, repairs: Iterable[Fact]) -> None:
    pids = container.program_pids()
    for fact in repairs:
        _set(fact, pids)


def _set(fact: Fact, pids: Mapping[int, int]) -> None:
    """Give a stopped process a value. Raise KeyError if we know no way to."""
    pid = pids[fact.pid]
    if fact.topic == LIMIT:
        soft, hard = (-1 if each == "unlimited" else int(each) for each in fact.value.split())
        resource.prlimit(pid, fact.number, (soft, hard))
    elif fact.topic == PROCESS and fact.name in kernel_view.SETTING_FILES:
        prefix = "0x" if fact.name == "coredump_filter" else ""
        Path(f"/proc/{pid}/{fact.name}").write_text(prefix + fact.value)
    elif fact.topic == THREAD:
        threads = {proc.inner_pid(thread): thread for thread in proc.threads_of(pid)}
        _set_for_thread(threads[fact.number], fact.name, fact.value)
    elif fact.topic == OPTION:
        level, number = map(int, fact.name.split(":"))
        with sockets.copy_of(pid, fact.number) as each:
            each.setsockopt(level, number, bytes.fromhex(fact.value))
    elif (fact.topic, fact.name) == (DESCRIPTOR, kernel_view.FLAGS):
        with open(linux.copy_descriptor(pid, fact.number), "rb", 0) as file:
            fcntl.fcntl(file, fcntl.F_SETFL, int(fact.value, 8))
    elif (fact.topic, fact.name) == (DESCRIPTOR, "lock"):
        _lock_again(pid, fact.number, fact.value)
    else:
        raise KeyError(fact.name)


def _lock_again(pid: int, fd: int, locks: str) -> None:
    """CRIU loses the POSIX locks on a file that is mapped too, as SQLite's are."""
    for kind, start, end in re.findall(r"POSIX ADVISORY (READ|WRITE) (\d+) (\d+|EOF)", locks):
        length = 0 if end == "EOF" else int(end) - int(start) + 1
        lock = linux.FLOCK.pack(_LOCK_KINDS[kind], os.SEEK_SET, int(start), length, 0)
        remote_call.fcntl(pid, fd, fcntl.F_SETLK, lock)


def _set_for_thread(thread: int, name: str, value: str) -> None:
    if name == kernel_view.AFFINITY:
        os.sched_setaffinity(thread, _cpus(value))
    elif name == kernel_view.IO_PRIORITY:
        linux.set_io_priority(thread, int(value))
    elif name == kernel_view.TIMER_SLACK:
        Path(f"/proc/{thread}/{name}").write_text(value)
    else:
        raise KeyError(name)


def _in_words(fact: Fact, now: str, pids: Mapping[int, int]) -> Obstacle:
    name, cure = _WORDS.get(fact.name, fact.name), "have the program leave that as it is"
    if fact.topic == LIMIT:
        name = f"limit '{name}'"
        cure = "leave that --ulimit out, or use a host that grants SYS_RESOURCE"
    elif fact.topic == OPTION:
        name = f"socket option {_option_name(fact.name)} of descriptor {fact.number}"
    elif fact.topic == DESCRIPTOR:
        target = proc.link(pids.get(fact.pid, 0), f"fd/{fact.number}")
        name = f"'{name}' of descriptor {fact.number} ({target})"
    elif fact.topic == kernel_view.MEMORY:
        name = f"memory {name}"
    process = proc.name_of(pids.get(fact.pid, 0)) or f"process {fact.pid}"
    values = f"is {now[:80] or 'missing'}, and was {fact.value[:80] or 'missing'}"
    return Obstacle(f"restored, {process}'s {name} {values}", cure)


def _option_name(place: str) -> str:
    level, number = map(int, place.split(":"))
    prefix = {socket.SOL_SOCKET: "SO_", 0: "IP_", 6: "TCP_", 17: "UDP_", 41: "IPV6_"}[level]
    names = (n for n, value in vars(socket).items() if n.startswith(prefix) and value == number)
    return next(names, f"{prefix}{number}")
