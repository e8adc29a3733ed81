"""Watch a program start, from a process of our own in its mount namespace."""

import contextlib
import os
import time
from typing import NamedTuple

from warmcontainer.helper import mounts, own_uses, proc
from warmcontainer.helper.calls import Calls
from warmcontainer.helper.container import Child, Container
from warmcontainer.helper.files import Files
from warmcontainer.helper.touches import Summary, Touches
from warmcontainer.helper.traced_stops import Stops
from warmcontainer.helper.tracer import Tracer

_STOP_TIMEOUT_S = 2


class Seen(NamedTuple):
    """What a program has done as it started."""

    mounts: Summary
    own: own_uses.Summary
    shared_objects: list[str]
    """What it has used or looked for of the objects that `--ipc=host` would share."""
    has_asked_for_io_uring: bool
    delay_s: float
    """About how long we have held it up."""
    stopped_threads: set[int]


class StartWatch:
    def __init__(self, container: Container) -> None:
        """Return once the container's first process is traced."""
        proc_fd = os.open("/proc", os.O_PATH)
        is_attached, tell = os.pipe()
        finishes, self._finish_fd = os.pipe()

        def watch() -> Seen:
            os.close(self._finish_fd)
            container.enter_files()
            touches = Touches(mounts.mounted_test(container), Files(container).is_lasting)
            calls = Calls(touches, proc_fd)
            tracer = Tracer(calls.on_call, calls.on_exec, Stops(calls.core_of))
            tracer.attach(container.pid)
            os.close(tell)
            tracer.run_until_readable(finishes)
            shared = sorted({*touches.shared_objects, *calls.keys})
            return Seen(
                touches.summary(),
                touches.own.summary(),
                shared,
                calls.has_asked_for_io_uring,
                tracer.delay_s,
                tracer.stopped,
            )

        self._child = Child(watch)
        for fd in (proc_fd, tell, finishes):
            os.close(fd)
        with open(is_attached, "rb") as pipe:
            pipe.read()

    def finish(self) -> Seen:
        """Stop tracing, and return what was seen. The container may have ended."""
        with contextlib.suppress(BrokenPipeError), open(self._finish_fd, "wb", 0) as pipe:
            pipe.write(b".")
        seen, deadline = self._child.result(), time.monotonic() + _STOP_TIMEOUT_S
        # A stopped thread wakes for a moment as its tracer goes.
        while time.monotonic() < deadline and "R" in map(proc.state_of, seen.stopped_threads):
            time.sleep(0.001)
        return seen
