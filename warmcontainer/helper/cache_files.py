"""The files of our caches that a program has mapped or open. Its snapshot has a copy of each.

Another host's cache may lack such a file, or have one that was compiled there. No restore changes
a file in a cache, since other containers use it.
"""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping

from warmcontainer.helper import checksums, linux, proc
from warmcontainer.helper.container import Container
from warmcontainer.helper.format import CacheFile
from warmcontainer.helper.protocol import ROOT, SNAPSHOT, STATE, TOOLS, Cause, Failure


def save(container: Container, pids: Iterable[int]) -> dict[str, CacheFile]:
    """Copy them into the snapshot, and describe them."""
    mapped, held = set(), set()
    for pid in pids:
        mapped |= proc.mapped_paths(pid)
        held |= {*proc.descriptors(pid).values()}
        held |= {each.name for each in proc.mappings(pid) if "sh" in each.flags}
    cached = [p for p in mapped | held if p.startswith(f"{ROOT}/")]
    cached = [p for p in cached if not p.startswith((STATE, TOOLS))]
    cached = [p for p in cached if container.mount_over(p) not in container.own_folders]
    found = {}
    for number, path in enumerate(container.inside(lambda: sorted(filter(os.path.isfile, cached)))):
        name = f"cache-{number}"
        with open(container.open(path), "rb") as file, open(f"{SNAPSHOT}/{name}", "wb") as copy:
            status = os.fstat(file.fileno())
            shutil.copyfileobj(file, copy)
        owner = [stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid]
        digest = _hash(f"{SNAPSHOT}/{name}")
        found[path] = CacheFile(checksums.identity(status), digest, name, path in held, owner)
    return found


def to_supply(container: Container, described: Mapping[str, CacheFile]) -> dict[str, CacheFile]:
    """Return those that the caches do not have as they were. Fail if a copy would not do."""

    def find() -> dict[str, CacheFile]:
        found = {path: file for path, file in described.items() if not _is_same(path, file)}
        for path, file in found.items():
            is_there = os.path.lexists(path)
            if not file.copy or (file.is_held and is_there):
                change = "has changed" if is_there else "is gone"
                raise Failure(f"the cache file {path} {change}", Cause.STALE)
        return found

    return container.inside(find)


@contextlib.contextmanager
def supplied(container: Container, files: Mapping[str, CacheFile]) -> Iterator[dict[str, int]]:
    """Add the held files to the caches. Yield private copies of the rest, by CRIU's names."""
    with contextlib.ExitStack() as stack:
        private = {}
        for path, file in files.items():
            with open(f"{SNAPSHOT}/{file.copy}", "rb") as copy:
                if file.is_held:
                    _add(container, path, file, copy.fileno())
                else:
                    fd = linux.in_memory(os.path.basename(path)[:200], copy.read())
                    stack.callback(os.close, fd)
                    private[path.removeprefix("/")] = fd
        yield private


def _add(container: Container, path: str, file: CacheFile, copy_fd: int) -> None:
    mode, uid, gid = file.owner

    def make_folder(folder: str) -> None:
        if not os.path.lexists(folder):
            make_folder(os.path.dirname(folder))
            os.makedirs(folder, exist_ok=True)
            os.lchown(folder, uid, gid)

    def add() -> None:
        if os.path.realpath(path) != path:  # A link could lead into one of the user's mounts.
            raise Failure(f"the cache file {path} has changed", Cause.STALE)
        make_folder(os.path.dirname(path))
        partial = f"{os.path.dirname(path)}/.{os.urandom(8).hex()}"
        try:
            with open(copy_fd, "rb") as copy, open(partial, "xb") as added:
                shutil.copyfileobj(copy, added)
                os.fchown(added.fileno(), uid, gid)
                os.fchmod(added.fileno(), mode)
            os.link(partial, path, follow_symlinks=False)
        except FileExistsError:  # Another container has been quicker.
            if not _is_same(path, file):
                raise Failure(f"the cache file {path} has changed", Cause.STALE) from None
        finally:
            os.unlink(partial)

    container.inside(add)


def _is_same(path: str, file: CacheFile) -> bool:
    if not os.path.isfile(path):
        return False
    status = os.stat(path)
    if file.owner and stat.S_IMODE(status.st_mode) != file.owner[0]:  # CRIU compares that.
        return False
    return checksums.identity(status) == file.identity or _hash(path) == file.blake2b


def _hash(path: str) -> str:
    # Python's own BLAKE2 needs no library, whose configuration would be the container's.
    digest = hashlib.blake2b()
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
    return digest.hexdigest()
