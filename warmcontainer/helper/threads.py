"""Let one thread of each process run, and hold the others.

The driver moves a process off the GPU and back through one thread in that process. Meanwhile the
GPU's mappings are missing, and any other thread could crash on them or take their addresses.
"""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Collection, Iterator

from warmcontainer.helper import proc
from warmcontainer.helper.linux import ANY_THREAD, libc
from warmcontainer.helper.protocol import Failure

_DETACH, _SEIZE, _INTERRUPT, _GET_MASK = 17, 0x4206, 0x4207, 0x420A
_KILLED_IF_WE_END = 0x100000


@contextlib.contextmanager
def running_alone(runners: Collection[int], pids: Collection[int]) -> Iterator[None]:
    """Run only the threads in `runners` during the block, and leave the processes stopped.

    After an error the other threads stay held, until they are killed as this process ends.
    """
    held: dict[int, int] = {}
    # Until it is held, a thread may start another.
    while loose := _threads_of(pids) - {*held, *runners}:
        held |= _hold(loose, _KILLED_IF_WE_END)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    yield
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    for thread, its_signal in held.items():
        _ptrace(_DETACH, thread, its_signal)
    while any(proc.state_of(thread) != "T" for thread in _threads_of(pids)):
        time.sleep(0.001)


@contextlib.contextmanager
def holding(thread: int) -> Iterator[None]:
    """Hold one thread during the block, as its tracer."""
    held = _hold({thread}, 0)
    try:
        yield
    finally:
        _ptrace(_DETACH, thread, held.get(thread, 0))


def blocked_signals(thread: int) -> int:
    """Return a thread's own mask. During a call such as `ppoll`, /proc shows that call's."""
    mask = ctypes.c_uint64()
    with holding(thread):
        libc.ptrace(_GET_MASK, thread, ctypes.c_long(ctypes.sizeof(mask)), ctypes.byref(mask))
    return mask.value


def _hold(threads: set[int], options: int) -> dict[int, int]:
    """Hold those that have not ended. Return the signal that each was about to handle, or 0."""
    awaited = {thread for thread in threads if _ptrace(_SEIZE, thread, options)}
    if any(map(proc.is_alive, threads - awaited)):
        raise Failure("a thread of the program could not be held; is a debugger attached?")
    for thread in awaited:
        _ptrace(_INTERRUPT, thread)
    signals = {}
    while awaited:
        # Waiting for any thread could also reap a child of ours.
        thread, status = os.waitpid(-1 if len(threads) > 1 else min(threads), ANY_THREAD)
        awaited.discard(thread)
        if os.WIFSTOPPED(status):
            is_our_stop = status >> 16
            signals[thread] = 0 if is_our_stop else os.WSTOPSIG(status)
    return signals


def _threads_of(pids: Collection[int]) -> set[int]:
    return {thread for pid in pids for thread in proc.threads_of(pid) if proc.is_alive(thread)}


def _ptrace(request: int, thread: int, data: int = 0) -> bool:
    return bool(libc.ptrace(request, thread, None, ctypes.c_long(data)) == 0)
