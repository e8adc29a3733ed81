"""Save and restore System V semaphores. CRIU does that only with a whole IPC namespace."""

import ctypes
import struct
from collections.abc import Iterable

from warmcontainer.helper import linux
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import SemaphoreSet

_REMOVE, _SET, _STAT, _GET_ALL, _SET_ALL = 0, 1, 2, 13, 17
_CREATE_NEW = 0o3000


def table(container: Container, kind: str) -> list[dict[str, str]]:
    """Return the container's objects of the kind `sem`, `msg` or `shm`, with their columns."""
    with container.joined("ipc"), open(f"/proc/sysvipc/{kind}") as file:
        columns, *rows = map(str.split, file)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def read(container: Container) -> list[SemaphoreSet]:
    found = []
    for row in table(container, "sem"):
        values = (ctypes.c_ushort * int(row["nsems"]))()
        number, key, uid, gid = (int(row[name]) for name in ("semid", "key", "uid", "gid"))
        with container.joined("ipc"):
            linux.checked(linux.libc.semctl(number, 0, _GET_ALL, values))
        found.append(SemaphoreSet(number, key, int(row["perms"], 8), uid, gid, list(values)))
    return found


def create(container: Container, sets: Iterable[SemaphoreSet]) -> None:
    """Make the sets again, with the IDs that the program remembers."""
    libc, checked = linux.libc, linux.checked
    for each in sets:
        with container.joined("ipc"):
            linux.set_sysctl("kernel.sem_next_id", each.id)
            number = checked(libc.semget(each.key, len(each.values), _CREATE_NEW | each.mode))
            values = (ctypes.c_ushort * len(each.values))(*each.values)
            checked(libc.semctl(number, 0, _SET_ALL, values))
            status = ctypes.create_string_buffer(256)
            checked(libc.semctl(number, 0, _STAT, status))
            struct.pack_into("II", status, 4, each.uid, each.gid)  # They follow the key.
            checked(libc.semctl(number, 0, _SET, status))


def remove_all(container: Container) -> None:
    for row in table(container, "sem"):
        with container.joined("ipc"):
            linux.checked(linux.libc.semctl(int(row["semid"]), 0, _REMOVE))
