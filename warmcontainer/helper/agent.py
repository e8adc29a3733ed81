"""The resident agent: it finds the containers that wait for a restore, and has each attended to.

Usage: python3 -m warmcontainer.helper.agent [--gpu] [--pods]

It knows no container engine, and listens to no container. A container can only make it look.
"""

import contextlib
import fcntl
import os
import select
import signal
import sys
import time

from warmcontainer.helper import callers, linux
from warmcontainer.helper.attendant import BUSY
from warmcontainer.helper.criu import Criu
from warmcontainer.helper.gpu import Gpu
from warmcontainer.helper.protocol import AGENT

_IN_OPEN = 0x20
_POLL_S = 0.1
_RETRY_S = 30
_REST_FACTOR = 4
"""It rests so much longer than it has looked, however often a container rings."""


class Agent:
    def __init__(self, has_gpu: bool, serves_pods: bool) -> None:
        self._has_gpu, self._spare = has_gpu, Gpu() if has_gpu else None
        self._spare_due = time.monotonic() + _RETRY_S
        """When to try again, if the driver could not be loaded."""
        self._criu = Criu()
        self._criu.await_probe()
        self._seen: set[str] = set()
        self._attendants: dict[int, tuple[int, str]] = {}
        """The PID of each and the start that it attends to, by its pidfd."""
        self._bell = linux.checked(linux.libc.inotify_init1(os.O_CLOEXEC))
        self._find = callers.Pods().waiting if serves_pods else callers.with_tickets
        self._polls = serves_pods
        if not serves_pods:
            linux.add_watch(self._bell, f"{AGENT}/bell", _IN_OPEN)

    def run(self) -> None:
        while True:
            began = time.monotonic()
            found = list(self._find())
            rest_s = _REST_FACTOR * (time.monotonic() - began)
            for caller in found:
                if caller.start not in self._seen:
                    self._attend(caller)
            self._seen = {caller.start for caller in found}
            time.sleep(rest_s)
            self._await_news()

    def _await_news(self) -> None:
        """Wait until a container rings, or an attendant has been killed."""
        while True:
            again_s = self._prepare_driver()
            waited_for = [self._bell, *self._attendants]
            ready = select.select(waited_for, [], [], _POLL_S if self._polls else again_s)[0]
            for pidfd in self._attendants.keys() & ready:
                os.close(pidfd)
                pid, start = self._attendants.pop(pidfd)
                if os.WIFSIGNALED(os.waitpid(pid, 0)[1]):
                    self._seen.discard(start)  # The next one takes its work back.
                    return
            if self._bell in ready:
                os.read(self._bell, 1 << 16)
            if self._bell in ready or self._polls:
                return

    def _attend(self, caller: callers.Waiting) -> None:
        gpu = None
        if caller.has_gpu:
            gpu, self._spare = self._spare, None
        with open(BUSY, "a") as busy:
            fcntl.flock(busy, fcntl.LOCK_SH)
            if (pid := os.fork()) == 0:
                try:
                    linux.end_with_parent()
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    caller.attend(self._criu, gpu, busy.close)
                except Exception as error:
                    print(f"an attendant has failed: {type(error).__name__}", file=sys.stderr)
                finally:
                    os._exit(0)
        self._attendants[os.pidfd_open(pid)] = pid, caller.start
        if gpu:
            gpu.let_go()

    def _prepare_driver(self) -> float:
        """Get the driver ready for the next restore. Return when to look at that again."""
        is_due = not self._spare or time.monotonic() > self._spare_due
        if self._has_gpu and is_due and not (self._spare and self._spare.is_alive):
            # To load the driver would slow a restore that is under way.
            with contextlib.suppress(BlockingIOError), open(BUSY, "a") as busy:
                fcntl.flock(busy, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self._spare:
                    self._spare.let_go()
                self._spare, self._spare_due = Gpu(), time.monotonic() + _RETRY_S
        return 0.2 if self._has_gpu and not self._spare else _RETRY_S


def _end_when_idle(*_: object) -> None:
    with open(BUSY, "a") as busy:
        fcntl.flock(busy, fcntl.LOCK_EX)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _end_when_idle)
    Agent("--gpu" in sys.argv, "--pods" in sys.argv).run()
