"""Have a restored, stopped process make a system call that no other process can make for it."""

import ctypes
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from warmcontainer.helper import linux, proc, threads

_SYSCALL, _SET_OPTIONS, _GET_REGISTERS, _SET_REGISTERS = 24, 0x4200, 0x4204, 0x4205
_GET_MASK, _SET_MASK = 0x420A, 0x420B
_GENERAL_REGISTERS, _MARK_CALLS, _AT_A_CALL = 1, 1, 0x85
_BELOW_STACK_BYTES = 512
"""Beyond the 128 that a function may use without moving the stack pointer."""


class _Machine(NamedTuple):
    """Each register is given by its place in the kernel's structure."""

    instruction: bytes
    fcntl: int
    registers: int
    number: int
    arguments: tuple[int, ...]
    result: int
    counter: int
    stack: int


_MACHINES = {
    "x86_64": _Machine(b"\x0f\x05", 72, 27, 10, (14, 13, 12), 10, 16, 19),
    "aarch64": _Machine(b"\x01\x00\x00\xd4", 25, 34, 8, (0, 1, 2), 0, 32, 31),
}


def fcntl(pid: int, fd: int, command: int, data: bytes) -> None:
    """Have it call `fcntl` with a structure. Raises OSError."""
    machine = _MACHINES[os.uname().machine]
    with threads.holding(pid):
        saved, mask = _registers(pid, machine), ctypes.c_uint64()
        _ptrace(_GET_MASK, pid, ctypes.sizeof(mask), ctypes.addressof(mask))
        _block_signals(pid, (1 << 64) - 1)
        changed, address = list(saved), saved[machine.stack] - _BELOW_STACK_BYTES
        linux.write_memory(pid, address, data)
        changed[machine.counter] = _instruction_in(pid, machine)
        changed[machine.number] = machine.fcntl
        for register, value in zip(machine.arguments, (fd, command, address), strict=True):
            changed[register] = value
        try:
            _set_registers(pid, changed)
            _run_through_a_call(pid)
            error = -ctypes.c_int64(_registers(pid, machine)[machine.result]).value
        finally:
            _set_registers(pid, saved)
            _block_signals(pid, mask.value)
    if error > 0:
        raise OSError(error, os.strerror(error))


def _instruction_in(pid: int, machine: _Machine) -> int:
    """Return the address of an instruction that makes a system call."""
    (vdso,) = (each.addresses for each in proc.mappings(pid) if each.name == "[vdso]")
    return vdso.start + linux.read_memory(pid, vdso.start, len(vdso)).index(machine.instruction)


def _run_through_a_call(pid: int) -> None:
    _ptrace(_SET_OPTIONS, pid, 0, _MARK_CALLS)
    stops = 0
    while stops < 2:  # At its entry, and at its exit.
        _ptrace(_SYSCALL, pid, 0, 0)
        stops += os.WSTOPSIG(os.waitpid(pid, linux.ANY_THREAD)[1]) == _AT_A_CALL


def _registers(pid: int, machine: _Machine) -> list[int]:
    return _exchange(_GET_REGISTERS, pid, [0] * machine.registers)


def _set_registers(pid: int, values: Sequence[int]) -> None:
    _exchange(_SET_REGISTERS, pid, values)


def _exchange(request: int, pid: int, values: Sequence[int]) -> list[int]:
    registers = (ctypes.c_uint64 * len(values))(*values)
    span = struct.pack("PN", ctypes.addressof(registers), ctypes.sizeof(registers))
    buffer = ctypes.create_string_buffer(span)
    _ptrace(request, pid, _GENERAL_REGISTERS, ctypes.addressof(buffer))
    return list(registers)


def _block_signals(pid: int, signals: int) -> None:
    mask = ctypes.c_uint64(signals)
    _ptrace(_SET_MASK, pid, ctypes.sizeof(mask), ctypes.addressof(mask))


def _ptrace(request: int, pid: int, address: int, data: int) -> None:
    linux.checked(linux.libc.ptrace(request, pid, ctypes.c_ulong(address), ctypes.c_ulong(data)))
