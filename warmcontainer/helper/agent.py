"""The resident agent: it finds the containers that wait for a restore, and has each attended to.

Usage: python3 -m warmcontainer.helper.agent [--gpu]

It knows no container engine, and listens to no container. A container can only make it look.
"""

import contextlib
import fcntl
import os
import re
import select
import signal
import sys
import time
from collections.abc import Iterator

from warmcontainer.helper import attendant, linux, proc, tickets
from warmcontainer.helper.attendant import BUSY, TICKETS, Caller
from warmcontainer.helper.criu import Criu
from warmcontainer.helper.gpu import Gpu
from warmcontainer.helper.protocol import AGENT, TOOLS

_IN_OPEN = 0x20
_INIT_NAME, _INIT_PROGRAM = "docker-init", f"/{os.path.basename(TOOLS)}/busybox"
_TOKEN = re.compile(r"(?:^|\0)WARMCONTAINER_INIT=restore ([0-9a-f]{24})[ \0]")
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
_REST_FACTOR = 4
"""It rests so much longer than it has looked, however often a container rings."""


class Agent:
    def __init__(self, has_gpu: bool) -> None:
        self._has_gpu, self._spare = has_gpu, Gpu() if has_gpu else None
        self._criu = Criu()
        self._criu.await_probe()
        self._seen: set[str] = set()
        self._attendants: dict[int, tuple[int, str]] = {}
        """The PID of each and the start that it attends to, by its pidfd."""
        self._bell = linux.checked(linux.libc.inotify_init1(os.O_CLOEXEC))
        linux.add_watch(self._bell, f"{AGENT}/bell", _IN_OPEN)

    def run(self) -> None:
        while True:
            began = time.monotonic()
            callers = list(_callers())
            rest_s = _REST_FACTOR * (time.monotonic() - began)
            for caller in callers:
                if caller.start not in self._seen:
                    self._attend(caller)
            self._seen = {caller.start for caller in callers}
            time.sleep(rest_s)
            self._await_news()

    def _await_news(self) -> None:
        """Wait until a container rings, or an attendant has been killed."""
        while True:
            ready = select.select([self._bell, *self._attendants], [], [], self._prepare_driver())[
                0
            ]
            for pidfd in self._attendants.keys() & ready:
                os.close(pidfd)
                pid, start = self._attendants.pop(pidfd)
                if os.WIFSIGNALED(os.waitpid(pid, 0)[1]):
                    self._seen.discard(start)  # The next one takes its work back.
                    return
            if self._bell in ready:
                os.read(self._bell, 1 << 16)
                return

    def _attend(self, caller: Caller) -> None:
        gpu = None
        if caller.ticket.needs.has_gpu:
            gpu, self._spare = self._spare, None
        with open(BUSY, "a") as busy:
            fcntl.flock(busy, fcntl.LOCK_SH)
            if (pid := os.fork()) == 0:
                try:
                    linux.end_with_parent()
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    attendant.attend(caller, self._criu, gpu, busy.close)
                except Exception as error:
                    print(f"an attendant has failed: {type(error).__name__}", file=sys.stderr)
                finally:
                    os._exit(0)
        self._attendants[os.pidfd_open(pid)] = pid, caller.start
        if gpu:
            gpu.let_go()

    def _prepare_driver(self) -> float:
        """Get the driver ready for the next restore. Return when to look at that again."""
        if self._has_gpu and not (self._spare and self._spare.is_alive):
            # To load the driver would slow a restore that is under way.
            with contextlib.suppress(BlockingIOError), open(BUSY, "a") as busy:
                fcntl.flock(busy, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self._spare:
                    self._spare.let_go()
                self._spare = Gpu()
        return 0.2 if self._has_gpu and not self._spare else 30


def _callers() -> Iterator[Caller]:
    """Yield the containers whose first process is our script, and that have a ticket of ours."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if proc.name_of(pid) != _INIT_NAME or not proc.link(pid, "exe").endswith(_INIT_PROGRAM):
            continue
        # A container's own processes can make namespaces too, but only below a user namespace.
        is_first = proc.status(pid).get("NSpid") == f"{pid} 1"
        if not is_first or proc.link(pid, "ns/user") != proc.link(os.getpid(), "ns/user"):
            continue
        token = _TOKEN.search(proc.text(pid, "environ"))
        ids = _CONTAINER_ID.findall(proc.text(pid, "cgroup"))
        if token and ids and (ticket := tickets.read_ticket(TICKETS, token[1])):
            boot = proc.text("sys", "kernel/random/boot_id").strip()
            start = f"{boot}/{pid}/{''.join(proc.stat(pid)[19:20])}"
            yield Caller(ticket.needs.target(ids[-1], pid), start, token[1], ticket)


def _end_when_idle(*_: object) -> None:
    with open(BUSY, "a") as busy:
        fcntl.flock(busy, fcntl.LOCK_EX)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _end_when_idle)
    Agent("--gpu" in sys.argv).run()
