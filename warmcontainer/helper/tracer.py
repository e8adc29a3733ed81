"""Stop a container's processes at each system call, as strace does, while its program starts.

Nothing else shows a file that a program has looked for in vain. A seccomp filter would be quicker,
but could never be taken off again.
"""

import contextlib
import ctypes
import itertools
import os
import select
import signal
import struct
import time
from collections.abc import Callable, Sequence

from warmcontainer.helper import linux, system_calls
from warmcontainer.helper.protocol import Failure, Obstacle

_SYSCALL, _SEIZE, _INTERRUPT, _LISTEN, _GET_SYSCALL_INFO = 24, 0x4206, 0x4207, 0x4208, 0x420E
_MARK_CALLS, _FOLLOW_CHILDREN, _REPORT_EXEC = 0x1, 0xE, 0x10
_EXEC_EVENT, _STOP_EVENT = 4, 128
_AT_A_CALL = (signal.SIGTRAP | 0x80) << 8 | 0x7F
_ENTRY = 1
_ANY_THREAD = 0x40000000
_CALL = struct.Struct("B3xI16x7Q")
"""Whether it is an entry, the architecture, the number, and six arguments."""
_TRIAL_CALLS = 1000
_FAIR_TURNS = 16
_SPINS = 300
"""For about 0.2 ms. To wake a sleeping core takes a third of the time of each traced call."""
_SPARE_CORES = 3

OnCall = Callable[[int, str, Sequence[int]], None]
"""Gets a thread, and the name and the arguments of the call that it is about to make."""


class Tracer:
    """The process that makes one must do nothing else. Its end lets the traced ones go."""

    def __init__(self, on_call: OnCall, on_exec: Callable[[int], None]) -> None:
        self._on_call, self._on_exec = on_call, on_exec
        self._info = ctypes.create_string_buffer(_CALL.size)
        self._in_a_call: set[int] = set()
        self.stopped: set[int] = set()
        """The threads that a signal has stopped."""
        self._delayed_calls, self._handling_s = 0, 0.0
        self._call_s = self._time_a_call()
        self._delayed_calls, self._handling_s = 0, 0.0

    @property
    def delay_s(self) -> float:
        """About how much longer the start has taken. With busy threads it errs on the long side."""
        return self._delayed_calls * self._call_s + self._handling_s

    def attach(self, pid: int) -> None:
        """Trace a process, and all that it starts from now on."""
        options = _MARK_CALLS | _FOLLOW_CHILDREN | _REPORT_EXEC
        linux.checked(linux.libc.ptrace(_SEIZE, pid, None, ctypes.c_long(options)))
        linux.libc.ptrace(_INTERRUPT, pid, None, None)
        self._answer(*os.waitpid(pid, _ANY_THREAD))

    def run_until_readable(self, fd: int) -> None:
        if (sentinel := os.fork()) == 0:  # Only the end of a child can break our wait.
            select.select([fd], [], [])
            os._exit(0)
        self._run_until_end_of(sentinel)

    def _run_until_end_of(self, child: int) -> None:
        cores, spins = len(os.sched_getaffinity(0)), 0
        for turn in itertools.count():
            # The kernel would name the busiest thread again and again, so at times all get a turn.
            has_ended = False
            if turn % _TRIAL_CALLS == 0:
                spins = _SPINS if os.getloadavg()[0] + _SPARE_CORES < cores else 0
            for thread, status in _next_stopped(spins, takes_all=turn % _FAIR_TURNS == 0):
                if os.WIFSTOPPED(status):
                    self._answer(thread, status)
                elif thread == child:
                    has_ended = True
            if has_ended:
                return

    def _answer(self, thread: int, status: int) -> None:
        """Let a stopped thread go on as it would have without us."""
        request, event, its_signal = _SYSCALL, status >> 16, 0
        is_leaving_a_call = thread in self._in_a_call
        self._in_a_call.discard(thread)
        if status == _AT_A_CALL:
            if is_leaving_a_call:
                linux.libc.ptrace(_SYSCALL, thread, None, 0)
            else:
                self._answer_call(thread)
            return
        if event == _EXEC_EVENT:
            self._on_exec(thread)
        elif event == _STOP_EVENT and os.WSTOPSIG(status) != signal.SIGTRAP:
            request = _LISTEN  # A signal has stopped it, so it stays so.
        elif not event:
            its_signal = os.WSTOPSIG(status)
        (self.stopped.add if request == _LISTEN else self.stopped.discard)(thread)
        linux.libc.ptrace(request, thread, None, its_signal)

    def _answer_call(self, thread: int) -> None:
        name, arguments = self._call_of(thread)
        # It stops again as the call returns. So we can look at a harmless one while it runs.
        is_harmless = name in system_calls.HARMLESS
        if name and not is_harmless:
            began = time.monotonic()
            self._on_call(thread, name, arguments)
            self._handling_s += time.monotonic() - began
        self.stopped.discard(thread)
        linux.libc.ptrace(_SYSCALL, thread, None, 0)
        if is_harmless:
            self._on_call(thread, name, arguments)

    def _call_of(self, thread: int) -> tuple[str, Sequence[int]]:
        """Return the call that a thread is about to make. It has no name unless it matters."""
        if linux.libc.ptrace(_GET_SYSCALL_INFO, thread, _CALL.size, self._info) < 0:
            return "", ()  # It has been killed.
        step, architecture, number, *arguments = _CALL.unpack(self._info)
        if step != _ENTRY:
            return "", ()
        self._in_a_call.add(thread)
        if architecture != system_calls.ARCHITECTURE:
            raise Failure([Obstacle("it runs a 32-bit program", "use a 64-bit build of that")])
        if (name := system_calls.NAMES.get(number, "")) in system_calls.WAITS:
            return "", ()
        self._delayed_calls += 1
        return name, arguments

    def _time_a_call(self) -> float:
        """Return how long tracing delays one call, on this host as it is now."""
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reader, 1)
            for _ in range(_TRIAL_CALLS):
                os.getppid()
            os._exit(0)
        self.attach(child)
        began = time.monotonic()
        os.write(writer, b".")
        self._run_until_end_of(child)
        return (time.monotonic() - began) / _TRIAL_CALLS


def _next_stopped(spins: int, takes_all: bool) -> list[tuple[int, int]]:
    """Wait for a thread to stop or end, and return it. With `takes_all`, also any others."""
    for _ in range(spins):
        if (first := os.waitpid(-1, _ANY_THREAD | os.WNOHANG))[0]:
            break
    else:
        first = os.waitpid(-1, _ANY_THREAD)
    stopped = [first]
    with contextlib.suppress(ChildProcessError):
        while takes_all and (found := os.waitpid(-1, _ANY_THREAD | os.WNOHANG))[0]:
            stopped.append(found)
    return stopped
