"""The files outside the snapshot that it depends on: the user's mounts, and our caches."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Collection, Iterable, Mapping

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


def take_survey(container: Container, checksummed: Collection[str] | None = None) -> Survey:
    """Return the state of the user's mounts, and of any filesystem that is mounted below one.

    It has the checksums of the `checksummed` files, or by default of all that lie in memory.
    """
    left_out = [
        path
        for path, mount in container.mounts.items()
        if mount.filesystem in _KERNELS
        or path in container.own_folders
        or (survey.is_within(path, ROOT) and path not in container.inputs)
    ]
    sources = {path: path for path in container.inputs if path not in left_out}
    files = container.inside(lambda: survey.states(sources, set(left_out)))
    paths = _in_memory(container, files) if checksummed is None else files.keys() & checksummed
    return Survey(files, _checksums(container, sorted(paths)), left_out)


def first_change(container: Container, before: Survey) -> str:
    """Name one mounted file that is not as it was, or return nothing."""
    now = take_survey(container, before.checksums)
    rewritten = (path for path in now.checksums if now.checksums[path] != before.checksums[path])
    changes = (f"the mounted file {path} has changed" for path in rewritten)
    return survey.first_difference(before.files, now.files) or next(changes, "")


def _in_memory(container: Container, files: survey.States) -> list[str]:
    """Return those of the files that lie on a filesystem in memory."""
    deepest_first = sorted(container.mounts, key=len, reverse=True)
    mounts = [path for path in deepest_first if path in files]
    if not any(container.mounts[path].filesystem in _IN_MEMORY for path in mounts):
        return []

    def filesystem_of(path: str) -> str:
        return container.mounts[next(m for m in deepest_first if survey.is_within(path, m))][0]

    regular = (path for path, state in files.items() if stat.S_ISREG(state[0]))
    return [path for path in regular if filesystem_of(path) in _IN_MEMORY]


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
    cached = [p for p in cached if not any(survey.is_within(p, f) for f in container.own_folders)]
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
