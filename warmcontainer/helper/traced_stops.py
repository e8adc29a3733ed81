"""Wait for traced threads to stop. To wake a sleeping core takes longer than all else in a call.

While one thread makes all the calls, we take turns with it on its core. Otherwise we spin for a
moment before we sleep. On a busy host either would be slower, so there we do neither.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator

from warmcontainer.helper.linux import ANY_THREAD

_FAIR_TURNS = 16
_TURNS_TO_SHARE, _TURNS_TO_LOOK_AGAIN = 16, 512
_SPINS = 300
"""For about 0.2 ms."""
_SPARE_CORES = 3


class Stops:
    """The stops of the threads that this process traces. Waiting changes how it is scheduled."""

    def __init__(self, core_of: Callable[[int], int | None]) -> None:
        """`core_of` names the core on which a thread has last run."""
        self._core_of, self._cores = core_of, os.sched_getaffinity(0)
        self._idle_cores = 0.0
        self.may_share_a_core = True
        self.shares_a_core = False

    def until_end_of(self, child: int) -> Iterator[tuple[int, int]]:
        """Yield each thread that stops, with its status. A start can have millions of stops."""
        last_thread, its_turns, has_ended = 0, 0, False
        for turn in itertools.count():
            if turn % _TURNS_TO_LOOK_AGAIN == 0:
                self._idle_cores = len(self._cores) - os.getloadavg()[0]
            stopped = [os.waitpid(-1, ANY_THREAD) if self.shares_a_core else self._after_a_spin()]
            # The kernel would name the busiest thread again and again, so at times all get a turn.
            if turn % _FAIR_TURNS == 0:
                stopped += _all_that_have_stopped()
            for thread, status in stopped:
                if thread != last_thread:
                    last_thread, its_turns = thread, 0
                    self._stop_sharing()  # Or it would wait whenever the other one computes.
                its_turns += 1
                if its_turns % _TURNS_TO_LOOK_AGAIN == _TURNS_TO_SHARE:
                    self._share_core_of(thread)
                if os.WIFSTOPPED(status):
                    yield thread, status
                elif thread == child:
                    has_ended = True
            if has_ended:
                break
        self._stop_sharing()

    def _after_a_spin(self) -> tuple[int, int]:
        for _ in range(_SPINS if self._idle_cores > _SPARE_CORES else 0):
            if (found := os.waitpid(-1, ANY_THREAD | os.WNOHANG))[0]:
                return found
        return os.waitpid(-1, ANY_THREAD)

    def _share_core_of(self, thread: int) -> None:
        """Move to a thread's core, with the policy SCHED_IDLE.

        The kernel then counts that core as idle, and so wakes the thread there and not on another.
        """
        is_allowed = self.may_share_a_core and self._idle_cores > 0
        if is_allowed and (core := self._core_of(thread)) in self._cores:
            self.shares_a_core = True
            _schedule({core}, os.SCHED_IDLE)
        else:
            self._stop_sharing()

    def _stop_sharing(self) -> None:
        if self.shares_a_core:
            self.shares_a_core = False
            _schedule(self._cores, os.SCHED_OTHER)


def _all_that_have_stopped() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, ANY_THREAD | os.WNOHANG))[0]:
            yield found


def _schedule(cores: set[int], policy: int) -> None:
    with contextlib.suppress(OSError):  # A container's cores can be changed while it runs.
        os.sched_setscheduler(0, policy, os.sched_param(0))
        os.sched_setaffinity(0, cores)
