"""The system calls that Python has no function for. Most raise OSError."""

import contextlib
import ctypes
import fcntl
import functools
import os
import signal
import struct
import sys
import termios
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
NAMESPACES = {
    "mnt": 0x00020000,
    "cgroup": 0x02000000,
    "uts": 0x04000000,
    "ipc": 0x08000000,
    "pid": 0x20000000,
    "net": 0x40000000,
}
ANY_THREAD = 0x40000000
"""The flag `__WALL`, with which `waitpid` reports traced threads too."""
FLOCK = struct.Struct("hhqqi4x")
"""A lock for `fcntl`: its kind, whence, start, length and PID."""
_IS_ARM = os.uname().machine == "aarch64"
_IOPRIO_SET, _IOPRIO_GET = (30, 31) if _IS_ARM else (251, 252)
_OPENAT2, _PIDFD_GETFD = 437, 438  # The same on every architecture.
_RESOLVE_IN_ROOT, _MS_BIND, _RWF_NOWAIT = 0x10, 0x1000, 8
_MS_READ_ONLY, _MS_REMOUNT, _PR_SET_PDEATHSIG = 1, 0x20, 1
_SYNC_FILE_RANGE_WRITE = 2
_SPAN, _ONE, _NO_FLAGS = struct.Struct("QQ"), ctypes.c_ulong(1), ctypes.c_ulong(0)


def checked(result: int) -> int:
    """Return the result of a C function, or raise its error."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def enter(fd: int, *namespaces: str) -> None:
    """Join namespaces of the process that a pidfd stands for, or the one that `fd` is."""
    checked(libc.setns(fd, sum(NAMESPACES[name] for name in namespaces)))


def copy_descriptor(pid: int, fd: int) -> int:
    """Return a descriptor for the same open file as another process's."""
    with open(os.pidfd_open(pid), "rb", 0) as process:
        return checked(libc.syscall(_PIDFD_GETFD, process.fileno(), fd, 0))


def open_below(root_fd: int, path: str, flags: int) -> int:
    """Open a path as if `root_fd` were the root, so that no link leads out of that."""
    how = (ctypes.c_uint64 * 3)(flags | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT)
    size = ctypes.c_size_t(ctypes.sizeof(how))
    return checked(libc.syscall(_OPENAT2, root_fd, os.fsencode(path), how, size))


def read_memory(pid: int, address: int, size: int) -> bytes:
    """Return as much of a stretch of another process's memory as is there."""
    buffer, ours = _buffer_of(size)
    count = libc.process_vm_readv(pid, ours, _ONE, _SPAN.pack(address, size), _ONE, _NO_FLAGS)
    return bytes(buffer[: max(0, count)])


@functools.cache
def _buffer_of(size: int) -> tuple[Any, bytes]:
    """The tracer reads a million paths, on its one thread."""
    buffer = ctypes.create_string_buffer(size)
    return buffer, _SPAN.pack(ctypes.addressof(buffer), size)


def write_memory(pid: int, address: int, data: bytes) -> None:
    """Write to another process's memory, if it is there."""
    buffer, ours = _buffer_of(len(data))
    buffer.raw = data
    libc.process_vm_writev(pid, ours, _ONE, _SPAN.pack(address, len(data)), _ONE, _NO_FLAGS)


def is_cached(fd: int, offset: int) -> bool:
    """Is that byte of a file in the page cache? Conda's Python lacks `os.RWF_NOWAIT`."""
    _, ours = _buffer_of(1)
    return bool(libc.preadv2(fd, ours, 1, ctypes.c_long(offset), _RWF_NOWAIT) == 1)


def start_writing_out(fd: int) -> None:
    """Hand a file's changed pages to the disk. An error is left for a later `fsync` to report."""
    libc.sync_file_range(fd, ctypes.c_long(0), ctypes.c_long(0), _SYNC_FILE_RANGE_WRITE)


def unread_bytes(fd: int) -> int:
    """Return how much waits to be read. A listener, which cannot say, has nothing."""
    with contextlib.suppress(OSError):
        return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
    return 0


def add_watch(fd: int, path: str, mask: int) -> None:
    checked(libc.inotify_add_watch(fd, os.fsencode(path), ctypes.c_uint32(mask)))


def io_priority(thread: int) -> int:
    return checked(libc.syscall(_IOPRIO_GET, 1, thread))


def set_io_priority(thread: int, priority: int) -> None:
    checked(libc.syscall(_IOPRIO_SET, 1, thread, priority))


def mount_memory(path: str) -> None:
    checked(libc.mount(b"tmpfs", path.encode(), b"tmpfs", ctypes.c_ulong(0), None))


def mount_over(source: str, target: str, read_only: bool = False) -> None:
    checked(libc.mount(source.encode(), target.encode(), None, ctypes.c_ulong(_MS_BIND), None))
    if read_only:
        flags = ctypes.c_ulong(_MS_BIND | _MS_REMOUNT | _MS_READ_ONLY)
        checked(libc.mount(None, target.encode(), None, flags, None))


def make_own_mounts() -> None:
    """Keep what this process mounts from now on from all others."""
    checked(libc.unshare(NAMESPACES["mnt"]))


def end_with_parent() -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def set_sysctl(name: str, value: int) -> None:
    """Set one of the present namespace's. The engine has mounted /proc/sys read-only."""
    libc.umount2(b"/proc/sys", 2)
    with open(f"/proc/sys/{name.replace('.', '/')}", "w") as file:
        file.write(str(value))


def in_memory(name: str, data: bytes) -> int:
    """Return a file in memory that holds `data`, open for reading only."""
    with open(os.memfd_create(name), "wb") as file:
        file.write(data)
        return os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
