"""The files outside the snapshot that it depends on: the user's mounts, and our caches."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Mapping

from warmcontainer.helper import format, proc, survey
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import CacheFile, Survey
from warmcontainer.helper.protocol import ROOT, STATE, TOOLS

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
    """Add those of the files that lie on a filesystem in memory."""
    regular = (path for path, state in found.files.items() if state and stat.S_ISREG(state[0]))
    mounts = container.mounts
    paths = [p for p in regular if mounts[container.mount_over(p)].filesystem in _IN_MEMORY]
    return found._replace(checksums=_checksums(container, paths))


def first_change(container: Container, before: Survey) -> str:
    """Name one mounted file that is not as it was, or return nothing."""
    if change := container.inside(lambda: survey.first_change(before, ignored=container.mounts)):
        return change
    now = _checksums(container, list(before.checksums))
    rewritten = (path for path in now if now[path] != before.checksums[path])
    return next((f"the mounted file {path} has changed" for path in rewritten), "")


def _checksums(container: Container, paths: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for start in range(0, len(paths), _OPEN_AT_ONCE):
        with contextlib.ExitStack() as stack:
            opened = {}
            for path in paths[start : start + _OPEN_AT_ONCE]:
                file = stack.enter_context(open(container.open(path), "rb"))
                opened[path] = f"/proc/self/fd/{file.fileno()}"
            found |= {path: each.sha256 for path, each in format.checksums(opened).items()}
    return found


def cache_files_of(container: Container, pids: Iterable[int]) -> dict[str, CacheFile]:
    """Describe the files of our caches that these processes have mapped or open."""
    paths = {p for pid in pids for p in (*proc.mapped_paths(pid), *proc.descriptors(pid).values())}
    cached = [p for p in paths if p.startswith(f"{ROOT}/") and not p.startswith((STATE, TOOLS))]
    cached = [p for p in cached if container.mount_over(p) not in container.own_folders]
    return container.inside(
        lambda: {
            path: CacheFile(format.identity(os.stat(path)), _hash(path))
            for path in filter(os.path.isfile, cached)
        }
    )


def first_replaced(described: Mapping[str, CacheFile]) -> str:
    """Name a cache file whose content is no longer the same. This runs in `Container.inside`."""
    for path, file in described.items():
        if not os.path.isfile(path):
            return f"the cache file {path} is gone"
        if format.identity(os.stat(path)) != file.identity and _hash(path) != file.blake2b:
            return f"the cache file {path} has changed"
    return ""


def _hash(path: str) -> str:
    # Python's own BLAKE2 needs no library, whose configuration would be the container's.
    digest = hashlib.blake2b()
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
    return digest.hexdigest()
