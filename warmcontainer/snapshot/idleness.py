"""Notice a private start that waits for something which will not come."""

import time
from collections.abc import Callable, Collection

from warmcontainer.helper import proc
from warmcontainer.helper.protocol import Obstacle
from warmcontainer.snapshot import inspection
from warmcontainer.snapshot.line import POINT_VARIABLE
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.text.reporter import Reporter

_BUSY_TICKS_PER_S = 5
_WARN_AFTER_S, _GIVE_UP_AFTER_S = 2, 12
_NEVER_ACCEPTS_AFTER_S = 45
Look = Callable[[], None]


class _IdleTime:
    """Measures how long a container's processes have used next to no CPU."""

    def __init__(self, pid: int) -> None:
        self._pid, self._ticks = pid, inspection.cpu_ticks(pid)
        self._looked_at = self._busy_at = time.monotonic()

    def seconds(self) -> float:
        now = time.monotonic()
        if now - self._looked_at >= 1:
            ticks = inspection.cpu_ticks(self._pid)
            if ticks - self._ticks > _BUSY_TICKS_PER_S * (now - self._looked_at):
                self._busy_at = now
            self._ticks, self._looked_at = ticks, now
        return now - self._busy_at


class Watch:
    """Fits `Workload.stop_when`, but its looks raise NoSnapshot or Failure to stop a start."""

    def __init__(self) -> None:
        self.looks: list[Look] = []

    def __call__(self) -> bool:
        for look in self.looks:
            look()
        return False


class WhenIdle:
    """Takes a closer look each time that a start has idled for some seconds."""

    def __init__(self, pid: int, look: Callable[[], object]) -> None:
        self._pid, self._look, self._idle = pid, look, _IdleTime(pid)

    def __call__(self) -> None:
        if self._idle.seconds() > _GIVE_UP_AFTER_S:
            self._look()
            self._idle = _IdleTime(self._pid)


class ForgottenProbe:
    """Watches a line without `--ready`, which counts as a job, for signs that it is a server.

    A job may listen too, for its metrics or its workers. So it is refused only if it also idles.
    """

    def __init__(self, pid: int, others_ports: Collection[int], say: Reporter) -> None:
        self._pid, self._others_ports, self._say, self._has_warned = pid, others_ports, say, False
        self._listening: tuple[float, _IdleTime] | None = None

    def __call__(self) -> None:
        ports = _listeners(self._pid, self._others_ports)
        if not ports:
            self._listening = None
            return
        since, idle = self._listening = self._listening or (time.monotonic(), _IdleTime(self._pid))
        problem = f"it listens on port {min(ports)}, and no --ready says when it is ready"
        cure = f"add --ready tcp:{min(ports)}, or have a job run ${POINT_VARIABLE} at its point"
        if idle.seconds() > _GIVE_UP_AFTER_S:
            raise NoSnapshot(Obstacle(problem, cure))
        if time.monotonic() - since > _WARN_AFTER_S and not self._has_warned:
            self._say.warn(f"{problem}; if it is a server, stop this and {cure.partition(',')[0]}")
            self._has_warned = True


def await_accepting(pid: int, others_ports: Collection[int], timeout_s: float) -> bool:
    """Wait until the program has taken our probe's connection, unless it idles without.

    A port can be open long before the worker behind it has loaded its model.
    """
    deadline, idle = time.monotonic() + timeout_s, _IdleTime(pid)
    while any(_listeners(pid, others_ports).values()):
        if time.monotonic() > deadline or idle.seconds() > _NEVER_ACCEPTS_AFTER_S:
            return False
        time.sleep(0.01)
    return True


def _listeners(pid: int, others_ports: Collection[int]) -> dict[int, int]:
    """On the host's network, those that were open before the start are other programs'."""
    return {port: count for port, count in proc.listeners(pid).items() if port not in others_ports}
