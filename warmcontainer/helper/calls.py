"""Make sense of a starting program's system calls. This runs in the container's mount namespace."""

import contextlib
import ctypes
import os
import socket
import struct
from collections.abc import Sequence

from warmcontainer.helper import linux, system_calls
from warmcontainer.helper.system_calls import PathArgument, Use
from warmcontainer.helper.touches import Touches

_CWD = -100
_PATH_BYTES, _USUAL_PATH_BYTES = 4096, 256
_CORE_FIELD = 36
"""Of those that follow the name in /proc/PID/stat."""
_IO_URING_RESERVED = 28
"""The offset of a field of `struct io_uring_params` that must be zero."""


class Calls:
    """Tells `touches` of each file that a call is about to use."""

    def __init__(self, touches: Touches, proc_fd: int) -> None:
        """`proc_fd` is the host's /proc."""
        self._touches, self._proc_fd = touches, proc_fd
        self._has_chroot = False
        self.keys: set[str] = set()
        """Of the System V objects that it has asked for, as `shm:KEY`."""
        self.has_asked_for_io_uring = False

    def on_call(self, thread: int, name: str, arguments: Sequence[int]) -> None:
        if name in system_calls.STATS and self._is_known(
            thread, arguments[system_calls.STATS[name]]
        ):
            return
        if name in system_calls.READS:
            if self._touches.opened_both_ways:
                path = self._descriptor(thread, arguments[system_calls.READS[name]])
                if path in self._touches.opened_both_ways:
                    self._touches.note(path, Use.READ)
        elif name in system_calls.PATHS:
            if name == "chroot":
                self._has_chroot = True
                self._touches.looked_at.clear()
            for each in system_calls.PATHS[name]:
                self._on_path(thread, name, each, arguments)
        elif name in system_calls.LISTS:
            self._touches.note(self._descriptor(thread, arguments[0]), Use.LIST)
        elif name == "bind":
            address = linux.read_memory(thread, arguments[1], min(arguments[2], _PATH_BYTES))
            if address[:2] == struct.pack("H", socket.AF_UNIX):
                self._use(thread, _CWD, _text(address[2:]), Use.REPLACE)
        elif name in system_calls.KEYED:
            if key := ctypes.c_int(arguments[0]).value:
                self.keys.add(f"{system_calls.KEYED[name]}:{key}")
        elif name == "mq_open":
            self._use(thread, _CWD, f"/dev/mqueue/{_text_at(thread, arguments[0])}", Use.LOOK)
        elif name == "io_uring_setup":
            # CRIU cannot save a ring. So the call fails, and the program does without.
            linux.write_memory(thread, arguments[1] + _IO_URING_RESERVED, b"\1")
            self.has_asked_for_io_uring = True

    def _is_known(self, thread: int, address: int) -> bool:
        """Return whether the program has looked at this path before, and note that it now has.

        Most of a start's calls are such: Python looks at each folder on the way to each module.
        """
        path, has_end, _ = linux.read_memory(thread, address, _USUAL_PATH_BYTES).partition(b"\0")
        if path in self._touches.looked_at:
            return True
        is_the_same_for_all = path[:1] == b"/" and not path.startswith((b"/proc/", b"/dev/"))
        if has_end and is_the_same_for_all and not self._has_chroot:
            self._touches.looked_at.add(path)
        return False

    def on_exec(self, thread: int) -> None:
        """Note what the kernel has opened by itself: a script's interpreter, and its loader."""
        paths = [self._link(thread, "exe"), _text(self._read(thread, "cmdline"))]
        rows = (row.split(None, 5) for row in self._read(thread, "maps").splitlines())
        for path in {*paths, *(os.fsdecode(row[5]) for row in rows if row[5:])}:
            if path.startswith("/"):
                self._use(thread, _CWD, path, Use.READ)

    def core_of(self, thread: int) -> int | None:
        """Return the core on which a thread has last run, unless it has gone."""
        fields = self._read(thread, "stat").rpartition(b")")[2].split()
        return int(fields[_CORE_FIELD]) if fields else None

    def _on_path(
        self, thread: int, name: str, argument: PathArgument, arguments: Sequence[int]
    ) -> None:
        folder = _CWD if argument.folder is None else arguments[argument.folder]
        text, flags = _text_at(thread, arguments[argument.path]), 0
        if argument.use == Use.OPEN:
            flags = arguments[argument.path + 1]
            if name == "openat2":  # They begin a structure.
                flags = int.from_bytes(linux.read_memory(thread, flags, 4), "little")
        self._use(thread, folder, text, argument.use, flags)

    def _use(self, thread: int, folder: int, text: str, use: Use, flags: int = 0) -> None:
        if not text:  # The call is about a descriptor, whose file is known.
            return
        if text.startswith("/"):
            start = self._link(thread, "root") if self._has_chroot else "/"
        else:
            start = self._descriptor(thread, folder)
        if start.startswith("/"):
            follows = use not in (Use.REPLACE, Use.REMOVE)
            path = self._touches.resolve(f"{start}/{text}", follows, lambda: self._own(thread))
            self._touches.note(path, use, flags)

    def _descriptor(self, thread: int, argument: int) -> str:
        fd = ctypes.c_int(argument).value
        return self._link(thread, "cwd" if fd == _CWD else f"fd/{fd}")

    def _own(self, thread: int) -> str:
        """Return a thread's number in the container's /proc."""
        line = self._read(thread, "status").partition(b"\nNSpid:")[2].partition(b"\n")[0]
        return b"".join(line.split()[-1:]).decode()

    def _link(self, thread: int, name: str) -> str:
        try:
            return os.readlink(f"{thread}/{name}", dir_fd=self._proc_fd)
        except OSError:
            return ""

    def _read(self, thread: int, name: str) -> bytes:
        with contextlib.suppress(OSError):
            fd = os.open(f"{thread}/{name}", os.O_RDONLY, dir_fd=self._proc_fd)
            with open(fd, "rb") as file:
                return file.read()
        return b""


def _text_at(thread: int, address: int) -> str:
    start = linux.read_memory(thread, address, _USUAL_PATH_BYTES)
    return _text(start if b"\0" in start else linux.read_memory(thread, address, _PATH_BYTES))


def _text(data: bytes) -> str:
    return os.fsdecode(data.partition(b"\0")[0])
