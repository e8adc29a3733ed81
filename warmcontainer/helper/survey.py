"""Tell whether the files in the user's mounts have changed, without reading them.

The host uses this too, to show a snapshot as stale.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Mapping

from warmcontainer.helper.format import identity
from warmcontainer.helper.protocol import Cause, Failure, Obstacle

MAX_FILES = 200_000
States = Mapping[str, list[int]]


def states(sources: Mapping[str, str], left_out: Collection[str]) -> dict[str, list[int]]:
    """Return the state of each file in some mounts, as in `format.Survey`.

    `sources` says where we find each mount, by its path in the container.
    """
    found: dict[str, list[int]] = {}
    waiting = list(sources.items())
    while waiting:
        path, source = waiting.pop()
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(source)
            found[path] = [status.st_mode, status.st_uid, status.st_gid]
            if stat.S_ISDIR(status.st_mode):
                below = ((f"{path}/{name}", f"{source}/{name}") for name in os.listdir(source))
                waiting += (b for b in below if b[0] not in left_out and b[0] not in sources)
            elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                found[path] += identity(status)
        if len(found) + len(waiting) > MAX_FILES:
            problem = f"its mounts hold more than {MAX_FILES:,} files"
            raise Failure([Obstacle(problem, "mount only what it reads")], Cause.STALE)
    return found


def first_difference(before: States, now: States) -> str:
    """Name one file whose state differs, or return nothing."""
    for path in sorted({*before, *now}) if before != now else ():
        if before.get(path) != now.get(path):
            change = "is new" if path not in before else "has changed" if path in now else "is gone"
            return f"the mounted file {path} {change}"
    return ""


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
