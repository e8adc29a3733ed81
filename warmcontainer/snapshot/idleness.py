"""Notice a private start that waits for something which will not come."""

import time

from warmcontainer.helper.protocol import Obstacle
from warmcontainer.snapshot import inspection
from warmcontainer.snapshot.line import POINT_VARIABLE
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.text.reporter import Reporter

_BUSY_TICKS_PER_S = 5
_WARN_AFTER_S, _GIVE_UP_AFTER_S = 2, 12
_NEVER_ACCEPTS_AFTER_S = 45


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


class ForgottenProbe:
    """Watches a line without `--ready`, which counts as a job, for signs that it is a server.

    A job may listen too, for its metrics or its workers. So it is refused only if it also idles.
    """

    def __init__(self, say: Reporter) -> None:
        self.pid = 0
        self._say, self._has_warned = say, False
        self._listening: tuple[float, _IdleTime] | None = None

    def __call__(self) -> bool:
        """Look once. This fits `Workload.stop_when`, but raises NoSnapshot to stop."""
        ports = inspection.listeners(self.pid) if self.pid else {}
        if not ports:
            self._listening = None
            return False
        since, idle = self._listening = self._listening or (time.monotonic(), _IdleTime(self.pid))
        problem = f"it listens on port {min(ports)}, and no --ready says when it is ready"
        cure = f"add --ready tcp:{min(ports)}, or have a job run ${POINT_VARIABLE} at its point"
        if idle.seconds() > _GIVE_UP_AFTER_S:
            raise NoSnapshot(Obstacle(problem, cure))
        if time.monotonic() - since > _WARN_AFTER_S and not self._has_warned:
            self._say.warn(f"{problem}; if it is a server, stop this and {cure.partition(',')[0]}")
            self._has_warned = True
        return False


def await_accepting(pid: int, timeout_s: float) -> bool:
    """Wait until the program has taken our probe's connection, unless it idles without.

    A port can be open long before the worker behind it has loaded its model.
    """
    deadline, idle = time.monotonic() + timeout_s, _IdleTime(pid)
    while any(inspection.listeners(pid).values()):
        if time.monotonic() > deadline or idle.seconds() > _NEVER_ACCEPTS_AFTER_S:
            return False
        time.sleep(0.01)
    return True
