"""Find the containers that wait for the agent: by their tickets, or as the pods of a node."""

import contextlib
import functools
import glob
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from warmcontainer.helper import (
    attendant,
    install,
    kube_api,
    pod_job,
    pods,
    proc,
    state,
    streams,
    tickets,
)
from warmcontainer.helper.attendant import Caller
from warmcontainer.helper.container import Container
from warmcontainer.helper.criu import Criu
from warmcontainer.helper.gpu import Gpu
from warmcontainer.helper.protocol import SHARED, SNAPSHOTS, TOOLS, Failure, Target
from warmcontainer.helper.tickets import TICKETS

_INIT_PROGRAM = f"/{os.path.basename(TOOLS)}/busybox"
_TOKEN = re.compile(r"(?:^|\0)WARMCONTAINER_INIT=(?:restore|fit) ([0-9a-f]{24})[ \0]")
_POD_MODE = re.compile(r"(?:^|\0)WARMCONTAINER_INIT=(restore|take) pod\0")
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
_YOUNG_S = 60
_JOURNAL_S = 86400


class Waiting(NamedTuple):
    """One start of a container."""

    start: str
    has_gpu: bool
    attend: Callable[[Criu, Gpu | None, Callable[[], None]], None]
    """Does as `attendant.attend`, in a process of its own."""


def with_tickets() -> Iterator[Waiting]:
    """Yield the containers that have a ticket of ours."""
    for pid in _first_processes(_all_pids(), "docker-init"):
        token = _TOKEN.search(proc.text(pid, "environ"))
        ids = _CONTAINER_ID.findall(proc.text(pid, "cgroup"))
        if token and ids and (ticket := tickets.read_ticket(TICKETS, token[1])):
            name = f"{token[1]}.{ids[-1]}" if ticket.launch else token[1]
            target, start = ticket.needs.target(ids[-1], pid), _start_of(pid)
            caller = Caller(target, start, name, ticket, [SNAPSHOTS, SHARED])
            yield Waiting(start, ticket.needs.has_gpu, functools.partial(attendant.attend, caller))


class Pods:
    """A pod may have no folder of its node's, and so no bell. So the agent looks all the time."""

    def __init__(self) -> None:
        os.makedirs(TICKETS, 0o700, exist_ok=True)
        self._tools = install.digest()
        self._first_seen: dict[int, float] = {}
        self._found: set[int] = set()

    def waiting(self) -> Iterator[Waiting]:
        """Look at the young processes, and at those that were found before."""
        now = time.monotonic()
        self._first_seen = {pid: self._first_seen.get(pid, now) for pid in _all_pids()}
        young = {pid for pid, since in self._first_seen.items() if now - since < _YOUNG_S}
        self._found = set(_first_processes(young | self._found, "pid1"))
        for pid in self._found:
            mode = _POD_MODE.search(proc.text(pid, "environ"))
            # It opens that once it has cleared away the state of the pod's last container.
            if mode and streams.has_opened_doorbell(pid):
                has_gpu, start = (
                    bool(glob.glob(f"/proc/{pid}/root/dev/nvidia[0-9]*")),
                    _start_of(pid),
                )
                takes = mode[1] == "take"
                attend = functools.partial(self._attend, pid, start, has_gpu, takes)
                yield Waiting(start, has_gpu and not takes, attend)

    def _attend(
        self,
        pid: int,
        start: str,
        has_gpu: bool,
        takes: bool,
        criu: Criu,
        gpu: Gpu | None,
        on_outcome: Callable[[], None],
    ) -> None:
        _clear_old_journals()
        try:
            pod = pods.of_process(pid, has_gpu, self._tools)
        except Failure as failure:
            container = Container(Target(kube_api.uid_in_cgroup(pid), pid, [], []))
            if state.await_first(container) != state.State.WAITING:
                return
            if takes:
                pod_job.refuse(container, failure)
            else:
                state.decline(container, str(failure))
            return
        if takes:
            on_outcome()
            pod_job.attend(pod, Container(pod.target), criu)
        else:
            name = pod.target.container
            caller = Caller(pod.target, start, name, pod.ticket, [pod.top], pod.why_none_fits)
            attendant.attend(caller, criu, gpu, on_outcome)


def _all_pids() -> Iterator[int]:
    return map(int, filter(str.isdigit, os.listdir("/proc")))


def _first_processes(pids: Iterable[int], name: str) -> Iterator[int]:
    """Yield those that are the first of a container, and run our script under this name."""
    for pid in pids:
        if proc.name_of(pid) == name and proc.link(pid, "exe").endswith(_INIT_PROGRAM):
            # A container's own processes can make namespaces too, but only below a user namespace.
            is_first = proc.status(pid).get("NSpid") == f"{pid} 1"
            if is_first and proc.link(pid, "ns/user") == proc.link(os.getpid(), "ns/user"):
                yield pid


def _start_of(pid: int) -> str:
    boot = proc.text("sys", "kernel/random/boot_id").strip()
    return f"{boot}/{pid}/{''.join(proc.stat(pid)[19:20])}"


def _clear_old_journals() -> None:
    for entry in os.scandir(TICKETS):
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > _JOURNAL_S:
                os.unlink(entry)
