"""Stop a container's processes at each system call, as strace does, while its program starts.

Nothing else shows a file that a program has looked for in vain. A seccomp filter would be quicker,
but could never be taken off again.
"""

import ctypes
import os
import select
import signal
import struct
import time
from collections.abc import Callable, Sequence

from warmcontainer.helper import linux, system_calls
from warmcontainer.helper.protocol import Failure, Obstacle
from warmcontainer.helper.traced_stops import Stops

_SYSCALL, _SEIZE, _INTERRUPT, _LISTEN, _GET_SYSCALL_INFO = 24, 0x4206, 0x4207, 0x4208, 0x420E
_MARK_CALLS, _FOLLOW_CHILDREN, _REPORT_EXEC = 0x1, 0xE, 0x10
_EXEC_EVENT, _STOP_EVENT = 4, 128
_AT_A_CALL = (signal.SIGTRAP | 0x80) << 8 | 0x7F
_ENTRY = 1
_CALL = struct.Struct("B3xI16x7Q")
"""Whether it is an entry, the architecture, the number, and six arguments."""
_TRIAL_CALLS = 1000
_ptrace = ctypes.PyDLL(None).ptrace
"""Quicker than `linux.libc`'s, since it keeps the interpreter's lock and saves no errno."""

OnCall = Callable[[int, str, Sequence[int]], None]
"""Gets a thread, and the name and the arguments of the call that it is about to make."""


class Tracer:
    """The process that makes one must do nothing else. Its end lets the traced ones go."""

    def __init__(self, on_call: OnCall, on_exec: Callable[[int], None], stops: Stops) -> None:
        self._on_call, self._on_exec, self._stops = on_call, on_exec, stops
        self._info = ctypes.create_string_buffer(_CALL.size)
        self._in_a_call: set[int] = set()
        self.stopped: set[int] = set()
        """The threads that a signal has stopped."""
        self.delay_s = 0.0
        """About how much longer the start has taken. With busy threads it errs on the long side."""
        self._call_s = {False: 0.0, True: 0.0}
        """The delay of one call, by whether we share its core."""
        for shares_a_core in (False, True):
            stops.may_share_a_core = shares_a_core
            self._call_s[shares_a_core] = self._time_a_call()
        self.delay_s = 0.0

    def attach(self, pid: int) -> None:
        """Trace a process, and all that it starts from now on."""
        options = _MARK_CALLS | _FOLLOW_CHILDREN | _REPORT_EXEC
        linux.checked(linux.libc.ptrace(_SEIZE, pid, None, ctypes.c_long(options)))
        linux.libc.ptrace(_INTERRUPT, pid, None, None)
        self._answer_event(*os.waitpid(pid, linux.ANY_THREAD))

    def run_until_readable(self, fd: int) -> None:
        if (sentinel := os.fork()) == 0:  # Only the end of a child can break our wait.
            select.select([fd], [], [])
            os._exit(0)
        self._run_until_end_of(sentinel)

    def _run_until_end_of(self, child: int) -> None:
        for thread, status in self._stops.until_end_of(child):
            if status != _AT_A_CALL:
                self._answer_event(thread, status)
            elif thread in self._in_a_call:
                self._in_a_call.remove(thread)
                _ptrace(_SYSCALL, thread, None, None)
            else:
                self._answer_call(thread)

    def _answer_event(self, thread: int, status: int) -> None:
        """Let a stopped thread go on as it would have without us."""
        request, event, its_signal = _SYSCALL, status >> 16, 0
        self._in_a_call.discard(thread)
        if event == _EXEC_EVENT:
            self._on_exec(thread)
        elif event == _STOP_EVENT and os.WSTOPSIG(status) != signal.SIGTRAP:
            request = _LISTEN  # A signal has stopped it, so it stays so.
        elif not event:
            its_signal = os.WSTOPSIG(status)
        (self.stopped.add if request == _LISTEN else self.stopped.discard)(thread)
        _ptrace(request, thread, None, its_signal)

    def _answer_call(self, thread: int) -> None:
        name, arguments = self._call_of(thread)
        # It stops again as the call returns. So we can look at a harmless one while it runs.
        is_harmless = name in system_calls.HARMLESS
        if name and not is_harmless:
            began = time.monotonic()
            self._on_call(thread, name, arguments)
            self.delay_s += time.monotonic() - began
        self.stopped.discard(thread)
        _ptrace(_SYSCALL, thread, None, None)
        if is_harmless:
            self._on_call(thread, name, arguments)

    def _call_of(self, thread: int) -> tuple[str, Sequence[int]]:
        """Return the call that a thread is about to make. It has no name unless it matters."""
        if _ptrace(_GET_SYSCALL_INFO, thread, _CALL.size, self._info) < 0:
            return "", ()  # It has been killed.
        step, architecture, number, *arguments = _CALL.unpack(self._info)
        if step != _ENTRY:
            return "", ()
        self._in_a_call.add(thread)
        if architecture != system_calls.ARCHITECTURE:
            raise Failure([Obstacle("it runs a 32-bit program", "use a 64-bit build of that")])
        if (name := system_calls.NAMES.get(number, "")) in system_calls.WAITS:
            return "", ()
        self.delay_s += self._call_s[self._stops.shares_a_core]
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
