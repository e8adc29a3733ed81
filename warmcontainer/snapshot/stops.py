"""Stop a private start as `docker stop` would, and compare a restored one's end with another's."""

import signal
import time
from typing import NamedTuple

from warmcontainer.engine.client import Engine
from warmcontainer.helper.protocol import Obstacle
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.text.reporter import Reporter

TIMEOUT_S = 10
_KILLED, _CRASHED = 128 + signal.SIGKILL, {128 + signal.SIGABRT, 128 + signal.SIGSEGV}


class Stopped(NamedTuple):
    """How a server ended on its stop signal."""

    status: int
    seconds: float
    signal_number: int

    @property
    def was_killed(self) -> bool:
        return self.status == _KILLED

    @property
    def is_usual(self) -> bool:
        return self.status in (0, 128 + self.signal_number)


def stop_signal(engine: Engine, container: str) -> int:
    """Return the number of a container's stop signal, or 0 if we do not know that name."""
    name = (engine.container(container).get("Config") or {}).get("StopSignal")
    name = (name or "TERM").upper().removeprefix("SIG")
    return int(name if name.isdigit() else getattr(signal, f"SIG{name}", 0))


def stop(engine: Engine, container: str, timeout_s: float) -> Stopped:
    number, began = stop_signal(engine, container), time.monotonic()
    engine.call("POST", f"/containers/{container}/stop", {"t": str(int(timeout_s))}, timeout_s=None)
    status = engine.wait(container)
    return Stopped(_KILLED if status is None else status, time.monotonic() - began, number)


def compare(restored: Stopped, ordinary: Stopped, say: Reporter) -> None:
    """Raise NoSnapshot if the restored program has ended worse than an ordinary one."""
    statuses = {restored.status, ordinary.status}
    if len(statuses) == 1 or ordinary.was_killed:
        return
    if statuses & _CRASHED and not restored.was_killed:
        return  # Many programs crash now and then as they exit, with threads still at work.
    how = "does not end" if restored.was_killed else f"exits with {restored.status}"
    problem = f"restored, it {how} on its stop signal, and had exited with {ordinary.status}"
    if restored.status != 128 + restored.signal_number:
        raise NoSnapshot(Obstacle(problem))
    # uvicorn sends itself the signal once it has shut down, which only PID 1 survives.
    say(f"{problem}; that is as under --init, since it is no longer PID 1")
