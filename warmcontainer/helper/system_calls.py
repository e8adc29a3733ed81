"""The system calls that `tracer.py` looks at, and what each does to which file."""

import os
from enum import Enum
from typing import NamedTuple


class Use(Enum):
    """What a call does with a path."""

    LOOK = "look"
    """It learns whether the file is there, and perhaps its attributes."""
    READ = "read"
    LIST = "list"
    WRITE = "write"
    """It changes or makes the file that the path leads to."""
    REPLACE = "replace"
    """It puts something at that very path, even if a link is there."""
    REMOVE = "remove"
    OPEN = "open"
    """The flags, in the next argument, say which of the others it is."""


class PathArgument(NamedTuple):
    use: Use
    path: int
    """The argument's position."""
    folder: int | None = None
    """The position of the descriptor that the path is relative to."""


def _plain(use: Use, path: int = 0) -> PathArgument:
    return PathArgument(use, path)


def _at(use: Use, folder: int = 0) -> PathArgument:
    return PathArgument(use, folder + 1, folder)


_PATHS = {
    "stat lstat access chdir chroot statfs readlink": [_plain(Use.LOOK)],
    "getxattr lgetxattr listxattr llistxattr": [_plain(Use.LOOK)],
    "newfstatat statx faccessat faccessat2 readlinkat": [_at(Use.LOOK)],
    "inotify_add_watch": [_plain(Use.LOOK, 1)],
    "execve": [_plain(Use.READ)],
    "execveat": [_at(Use.READ)],
    "open": [_plain(Use.OPEN)],
    "openat openat2": [_at(Use.OPEN)],
    "creat truncate chmod chown utime utimes": [_plain(Use.WRITE)],
    "fchmodat fchownat utimensat": [_at(Use.WRITE)],
    "mkdir mknod": [_plain(Use.REPLACE)],
    "mkdirat mknodat": [_at(Use.REPLACE)],
    "symlink": [_plain(Use.REPLACE, 1)],
    "symlinkat": [_at(Use.REPLACE, 1)],
    "link": [_plain(Use.LOOK), _plain(Use.REPLACE, 1)],
    "linkat": [_at(Use.LOOK), _at(Use.REPLACE, 2)],
    "unlink rmdir": [_plain(Use.REMOVE)],
    "unlinkat": [_at(Use.REMOVE)],
    "rename": [_plain(Use.REMOVE), _plain(Use.REPLACE, 1)],
    "renameat renameat2": [_at(Use.REMOVE), _at(Use.REPLACE, 2)],
}
PATHS = {name: arguments for names, arguments in _PATHS.items() for name in names.split()}
READS = dict.fromkeys(["read", "readv", "pread64", "preadv", "preadv2", "splice"], 0)
READS |= {"copy_file_range": 0, "sendfile": 1, "mmap": 4}
"""With the position of the descriptor that is read."""
LISTS = ("getdents", "getdents64")
HARMLESS = {"stat", "lstat", "newfstatat", "statx", "access", "readlink", "getdents64"}
"""The commonest of those that change nothing which we look at."""
STATS = {"stat": 0, "lstat": 0, "newfstatat": 1, "statx": 1}
"""With the position of the path."""
KEYED = {"shmget": "shm", "semget": "sem", "msgget": "msg"}
"""With the name of each one's table in /proc/sysvipc."""
WAITS = {
    *("futex", "sched_yield", "nanosleep", "clock_nanosleep", "clock_gettime"),
    *("poll", "ppoll", "pselect6", "epoll_wait", "epoll_pwait"),
}
"""A thread makes these while it waits for another, so to delay them costs the start little."""

# fmt: off
X86_64 = {
    "read": 0, "open": 2, "stat": 4, "lstat": 6, "poll": 7, "mmap": 9, "pread64": 17, "readv": 19,
    "access": 21, "sched_yield": 24, "shmget": 29, "nanosleep": 35, "sendfile": 40, "bind": 49,
    "execve": 59, "semget": 64, "msgget": 68, "truncate": 76, "getdents": 78, "chdir": 80,
    "rename": 82, "mkdir": 83, "rmdir": 84, "creat": 85, "link": 86, "unlink": 87, "symlink": 88,
    "readlink": 89, "chmod": 90, "chown": 92, "utime": 132, "mknod": 133, "statfs": 137,
    "chroot": 161, "getxattr": 191, "lgetxattr": 192, "listxattr": 194, "llistxattr": 195,
    "futex": 202, "getdents64": 217, "clock_gettime": 228, "clock_nanosleep": 230,
    "epoll_wait": 232, "utimes": 235, "mq_open": 240, "inotify_add_watch": 254, "openat": 257,
    "mkdirat": 258, "mknodat": 259, "fchownat": 260, "newfstatat": 262, "unlinkat": 263,
    "renameat": 264, "linkat": 265, "symlinkat": 266, "readlinkat": 267, "fchmodat": 268,
    "faccessat": 269, "pselect6": 270, "ppoll": 271, "splice": 275, "utimensat": 280,
    "epoll_pwait": 281, "preadv": 295, "renameat2": 316, "execveat": 322, "copy_file_range": 326,
    "preadv2": 327, "statx": 332, "io_uring_setup": 425, "openat2": 437, "faccessat2": 439,
}
AARCH64 = {
    "getxattr": 8, "lgetxattr": 9, "listxattr": 11, "llistxattr": 12, "epoll_pwait": 22,
    "inotify_add_watch": 27, "mknodat": 33, "mkdirat": 34, "unlinkat": 35, "symlinkat": 36,
    "linkat": 37, "renameat": 38, "statfs": 43, "truncate": 45, "faccessat": 48, "chdir": 49,
    "chroot": 51, "fchmodat": 53, "fchownat": 54, "openat": 56, "getdents64": 61, "read": 63,
    "readv": 65, "pread64": 67, "preadv": 69, "sendfile": 71, "pselect6": 72, "ppoll": 73,
    "splice": 76, "readlinkat": 78, "newfstatat": 79, "utimensat": 88, "futex": 98,
    "nanosleep": 101, "clock_gettime": 113, "clock_nanosleep": 115, "sched_yield": 124,
    "mq_open": 180, "msgget": 186, "semget": 190, "shmget": 194, "bind": 200, "execve": 221,
    "mmap": 222, "renameat2": 276, "execveat": 281, "copy_file_range": 285, "preadv2": 286,
    "statx": 291, "io_uring_setup": 425, "openat2": 437, "faccessat2": 439,
}
# fmt: on
_IS_ARM = os.uname().machine == "aarch64"
NAMES = {number: name for name, number in (AARCH64 if _IS_ARM else X86_64).items()}
ARCHITECTURE = 0xC00000B7 if _IS_ARM else 0xC000003E
"""As the kernel reports it for a call with those numbers."""
