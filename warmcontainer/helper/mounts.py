"""The files in the user's mounts that a snapshot depends on."""

import contextlib
import os
import stat
from collections.abc import Callable, Mapping

from warmcontainer.helper import checksums, survey
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import Survey
from warmcontainer.helper.protocol import ROOT, Failure, Obstacle

# These show the kernel's state, and hold no files of the user's.
_KERNELS = (
    *("proc", "sysfs", "devpts", "devtmpfs", "cgroup", "cgroup2", "mqueue", "nsfs", "bpf"),
    *("debugfs", "tracefs", "securityfs", "binfmt_misc", "autofs"),
)
_IN_MEMORY = ("tmpfs", "ramfs", "hugetlbfs")
_OPEN_AT_ONCE = 500


def mounted_test(container: Container) -> Callable[[str], bool]:
    """Return a test for whether a path without links is one of the user's mounted files."""
    is_users: dict[str, bool] = {}
    for point in sorted(container.mounts):
        is_ours = f"{point}/".startswith(f"{ROOT}/") and point not in container.inputs
        is_kernels = container.mounts[point].filesystem in _KERNELS
        is_below = is_users.get(container.mount_over(os.path.dirname(point)), False)
        is_given = point in container.inputs or is_below
        is_users[point] = is_given and not (is_ours or is_kernels or point in container.own_folders)
    tops = tuple(point for point in is_users if is_users[point])
    return lambda path: path.startswith(tops) and is_users[container.mount_over(path)]


def with_checksums(container: Container, found: Survey) -> Survey:
    """Add those of the files that the program may have read."""
    files = {path: state[3:] for path, state in found.files.items() if _has_content(state)}
    taken = _checksums(container, files, checksums.Known(""))
    for path in (path for path in files if not taken[path]):
        cure = "take the snapshot while nothing writes to it"
        raise Failure([Obstacle(f"the mounted file {path} has changed meanwhile", cure)])
    return found._replace(checksums=taken)


def first_change(container: Container, before: Survey, notes: str) -> str:
    """Name one mounted file that is not as it was, or return nothing."""
    change, doubtful = container.inside(lambda: survey.compare(before, ignored=container.mounts))
    if change:
        return change
    # There a write through mmap leaves the change time as it is, so these are read each time.
    in_memory = {
        path: doubtful.pop(path, before.files[path][3:])
        for path in before.checksums
        if container.mounts[container.mount_over(path)].filesystem in _IN_MEMORY
    }
    now = _checksums(container, in_memory, checksums.Known(""))
    if doubtful:
        known = checksums.Known(notes)
        now |= _checksums(container, doubtful, known)
        known.keep()
    return survey.change_in_content(before, now)


def _has_content(state: list[int]) -> bool:
    return bool(state[5:]) and stat.S_ISREG(state[0])


def _checksums(
    container: Container, files: Mapping[str, list[int]], known: checksums.Known
) -> dict[str, str]:
    """Return each file's checksum. That is empty if the file no longer has the identity given."""
    found = {path: known.get(identity) for path, identity in files.items()}
    unknown = [path for path in files if not found[path]]
    for start in range(0, len(unknown), _OPEN_AT_ONCE):
        with contextlib.ExitStack() as stack:
            opened = {}
            for path in unknown[start : start + _OPEN_AT_ONCE]:
                stack.callback(os.close, fd := container.open(path, os.O_PATH))
                status = os.fstat(fd)
                if stat.S_ISREG(status.st_mode) and checksums.identity(status) == files[path]:
                    opened[path] = f"/proc/self/fd/{fd}"
            found |= known.read(opened)
    return found
