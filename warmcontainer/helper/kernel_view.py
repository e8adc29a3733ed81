"""All that the kernel shows of a stopped program, so that a restored one can be compared with it.

Whole files of /proc are taken, less what differs between any two processes. So a setting that no
list of ours names is compared too.
"""

import contextlib
import fcntl
import os
import re
import socket
from collections.abc import Iterable, Iterator

from warmcontainer.helper import linux, proc, sockets, streams, threads
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import Fact

PROCESS, THREAD, LIMIT, DESCRIPTOR, OPTION, MEMORY = (
    *("process", "thread", "limit", "descriptor", "socket option", "memory"),
)
AFFINITY, IO_PRIORITY, FLAGS = "Cpus_allowed_list", "I/O priority", "flags"
SETTING_FILES = ("oom_score_adj", "coredump_filter")
TIMER_SLACK, _BLOCKED = "timerslack_ns", "SigBlk"
# Counters, the host's PIDs, and what another line says again.
_NOT_STATE = re.compile(
    r"State|Tgid|Ngid|P?Pid|TracerPid|FDSize|Vm(?!Lck).*|Rss.*|HugetlbPages|SigQ|S..Pnd"
    r"|.*ctxt_switches|Cpus_allowed|Mems_allowed|Speculation.*"
)
_STAT_FIELDS = {"nice": 16, "exit signal": 35, "real-time priority": 37, "scheduling policy": 38}
# The kernel derives the other flags, or we choose them.
_MEMORY_FLAGS = {"lo": "locked", "dd": "not dumped", "dc": "not forked", "wf": "wiped on fork"}
_MEMORY_FLAGS |= {"sl": "sealed", "nh": "no huge pages"}
_O_LARGEFILE = 0o400000 if os.uname().machine == "aarch64" else 0o100000
_DELETED = "a deleted name"
_ALWAYS_POLLED = 0x18
"""EPOLLERR and EPOLLHUP."""


def view(container: Container) -> list[Fact]:
    """Return the facts of all the program's processes."""
    facts = []
    names = streams.by_target(container)
    for inner, pid in sorted(container.program_pids().items()):
        rows = [(PROCESS, 0, "state", "ended")]
        if living := list(filter(proc.is_alive, proc.threads_of(pid))):
            rows = [
                *_process(container, pid),
                *_memory(pid),
                *_descriptors(pid, names),
            ]
            rows += [row for thread in living for row in _thread(container, thread)]
        facts += [Fact(inner, *row) for row in rows]
    return facts


def differences(before: Iterable[Fact], now: Iterable[Fact]) -> list[tuple[Fact, str]]:
    """Return each fact that differs as it was, with its present value. A missing one is empty."""
    old, new = ({fact._replace(value=""): fact.value for fact in each} for each in (before, now))
    return [
        (place._replace(value=old.get(place, "")), new.get(place, ""))
        for place in {**old, **new}
        if not _is_same(place.name, old.get(place, ""), new.get(place, ""))
    ]


def _is_same(name: str, was: str, now: str) -> bool:
    if name == _BLOCKED and was and now:
        # A restored thread may have entered the handler of a pending signal, which blocks more.
        return not int(was, 16) & ~int(now, 16)
    # If one name of a file is deleted, CRIU opens it by another, or by one that it then deletes.
    return was == now or (_DELETED in (was, now) and "" not in (was, now))


def _thread(container: Container, thread: int) -> Iterator[tuple[str, int, str, str]]:
    found = {
        name: value.split()[-1] if name.startswith("NS") else value
        for name, value in proc.status(thread).items()
        if not _NOT_STATE.fullmatch(name)
    }
    stat = proc.stat(thread)
    found |= {name: stat[index] for name, index in _STAT_FIELDS.items()}
    found |= {name: proc.text(thread, name).strip() for name in ("personality", TIMER_SLACK)}
    found[_BLOCKED] = f"{threads.blocked_signals(thread):016x}"
    found[IO_PRIORITY] = str(linux.io_priority(thread))
    label, number = proc.security_label(thread), proc.inner_pid(thread)
    is_containers = label == proc.security_label(container.pid)
    found["security label"] = "the container's" if is_containers else label
    return ((THREAD, number, *pair) for pair in found.items())


def _process(container: Container, pid: int) -> Iterator[tuple[str, int, str, str]]:
    found = {name: proc.text(pid, name).strip() for name in (*SETTING_FILES, "cmdline")}
    found |= {name: _path(proc.link(pid, name)) for name in ("cwd", "root", "exe")}
    _, _, _, session, terminal, *_ = proc.stat(pid)
    found["terminal"] = terminal if int(session) == pid else ""  # CRIU gives it to no other.
    found["parent"] = str(proc.inner_pid(int(proc.stat(pid)[1])))
    found["is in the container's cgroups"] = str(proc.text(pid, "cgroup") == container.cgroups)
    found["own namespaces"] = " ".join(own_namespaces(container, pid))
    timers = re.sub(r"(?<=id\.)\d+", _as_inner_pid, proc.text(pid, "timers"))
    found["timers"] = " / ".join(sorted(" ".join(each.split()) for each in timers.split("ID:")))
    with contextlib.suppress(OSError), open(f"/proc/{pid}/numa_maps", "rb", 0) as file:
        found["NUMA policy"] = os.fsdecode(b"".join(file.read(100).split()[1:2]))
    yield from ((PROCESS, 0, *pair) for pair in found.items())
    yield from ((LIMIT, *limit) for limit in proc.limits(pid))


def own_namespaces(container: Container, pid: int) -> list[str]:
    """Name the namespaces of a process that are not the container's."""
    paths = {name: f"ns/{name}" for name in (*linux.NAMESPACES, "user")}
    links = {name: proc.link(pid, path) for name, path in paths.items()}
    return [
        name for name in paths if links[name] not in ("", proc.link(container.pid, paths[name]))
    ]


def _memory(pid: int) -> Iterator[tuple[str, int, str, str]]:
    """Yield the mappings. Those that are alike and adjacent count as one."""
    joined: list[tuple[int, int, str]] = []
    for addresses, permissions, name, flags in proc.mappings(pid):
        if "gd" in flags:  # A stack grows.
            continue
        # Shared memory is often a file with several names, as a semaphore is. CRIU may use any.
        path = _path(name) if name.startswith("/") and permissions.endswith("p") else ""
        marks = [_MEMORY_FLAGS[flag] for flag in flags if flag in _MEMORY_FLAGS]
        text, start = " ".join([permissions, path, *marks]), addresses.start
        if joined and joined[-1][1:] == (start, text):
            start = joined.pop()[0]
        joined.append((start, addresses.stop, text))
    return ((MEMORY, 0, f"at {start:x}", f"{end - start} bytes {t}") for start, end, t in joined)


def _descriptors(pid: int, names: dict[str, str]) -> Iterator[tuple[str, int, str, str]]:
    """`names` has, and gains, names for pipes and sockets that do not depend on their inodes."""
    for fd, target in proc.descriptors(pid).items():
        if target.startswith(("pipe:", "socket:")):
            names.setdefault(target, f"{target.partition(':')[0]} {len(names)}")
        found = _details(proc.text(pid, f"fdinfo/{fd}"))
        found["target"] = names.get(target) or _path(target)
        if int(found.get(FLAGS, "0"), 8) & (os.O_APPEND | os.O_ACCMODE) > os.O_APPEND:
            del found["pos"]  # A log is reopened at its end.
        if found["target"].startswith("pipe "):
            with open(linux.copy_descriptor(pid, fd), "rb", 0) as pipe:
                found["size"] = str(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
                found["unread bytes"] = str(linux.unread_bytes(pipe.fileno()))
        yield from ((DESCRIPTOR, fd, *pair) for pair in found.items())
    for fd, each in sockets.all_of(pid):
        found = {"address": str(sockets.own_address(each)), "peer": str(sockets.peer_address(each))}
        if each.family == socket.AF_UNIX and sockets.peer_address(each) is not None:
            found = {"peer": "connected"}  # CRIU makes a nameless pair of the two ends.
        found["unread bytes"] = str(linux.unread_bytes(each.fileno()))
        if each.proto == socket.IPPROTO_TCP and sockets.is_listening(each):
            found["backlog"] = str(sockets.queue_of(each)[1])
        yield from ((DESCRIPTOR, fd, *pair) for pair in found.items())
        for (level, number), value in sockets.options(each).items():
            yield OPTION, fd, f"{level}:{number}", value.hex()


def _details(fdinfo: str) -> dict[str, str]:
    """Return the lines of a descriptor's fdinfo by their first word, less inodes and times."""
    rows: dict[str, list[str]] = {}
    for line in fdinfo.splitlines():
        name, _, value = (part.strip() for part in line.partition(":"))
        value = re.sub(r"\b(ino|sdev|f_handle|fhandle-\w+):\w+", "", " ".join(value.split()))
        if name == FLAGS:
            value = f"{int(value, 8) & ~(_O_LARGEFILE | os.O_NOFOLLOW):o}"
        elif name == "lock":  # It has a serial number, the host's PID and an inode.
            value = re.sub(r"^\d+: | -?\d+ \w+:\w+:\d+", "", value)
        elif name == "tfd":
            events = int(value.split()[2], 16) | _ALWAYS_POLLED
            value = f"{value.split()[0]} {events:x} {value.split()[4]}"
        elif name == "NSpid":
            value = value.split()[-1]
        if name not in ("mnt_id", "ino", "eventfd-id", "Pid", "it_value", "ticks"):
            rows.setdefault(name, []).append(value)
    return {name: " / ".join(sorted(values)) for name, values in rows.items()}


def _as_inner_pid(match: re.Match[str]) -> str:
    return str(proc.inner_pid(int(match[0])))


def _path(shown: str) -> str:
    return _DELETED if shown.endswith(" (deleted)") else shown
