"""Find what one run of a workload has compiled, in its caches and outside them."""

import contextlib
import os
import posixpath
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from warmcontainer.engine.image_files import ImageFiles
from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import UsageError
from warmcontainer.housekeeping.measure import is_bookkeeping, is_unpacked
from warmcontainer.planner import kinds, places, strays
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.kinds import AOTAUTOGRAD, CUDA
from warmcontainer.planner.records import HOOK_PYCACHE
from warmcontainer.planner.strays import Stray
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.planned import Planned
from warmcontainer.store import driver_cache
from warmcontainer.system import tree

# Frameworks rewrite small records on a hit, but never their build outputs.
_BUILD_OUTPUTS = (".o", ".so", ".cubin")
_FILES_TRIED = 20


class WrittenFile(NamedTuple):
    """A file that a workload has compiled into a folder that we can see."""

    kind: str
    path: str
    size_bytes: int
    written_at: float


class _Folder(NamedTuple):
    """One kind's folder on this host: `below` a `top` that no container can replace."""

    kind: str
    top: str
    below: str = ""


@contextlib.contextmanager
def watching(planned: Planned, command: str) -> Iterator["WatchedCaches"]:
    """Note what the prepared caches hold now. `command` names the caller in an error."""
    if not planned.storage.is_on_host:
        raise UsageError(
            f"{command} watches the cache's folders, and cannot see those of a remote engine",
            fix="run it on the engine's host, or use `run --warm-strict`",
        )
    with scratch(planned.setup.store, planned.setup.engine) as space:
        yield WatchedCaches(planned, space.path)


class WatchedCaches:
    """Start the workload with `docker_flags`, and then ask for `new_entries` and `strays`."""

    def __init__(self, planned: Planned, workspace: str) -> None:
        self._planned, self._workspace = planned, workspace
        self._mounts = list(map(self._in_sight, planned.direct_mounts()))
        self._folders = [*self._kept_folders(), *self._throwaways(), *self._users_folders()]
        self._before = self._snapshot(self._folders)

    def docker_flags(self) -> list[str]:
        """Return the plan's flags, with host folders in place of memory, which we cannot see."""
        selinux = self._planned.info.selinux
        words = [word for mount in self._mounts for word in mount.docker_flags(selinux=selinux)]
        return words + self._planned.environment_flags()

    def new_entries(self, kind: str = "") -> list[WrittenFile]:
        """Return what has been compiled since the watch began, of one kind or of all."""
        folders = [folder for folder in self._folders if kind in ("", folder.kind)]
        return [entry for key, entry in self._snapshot(folders).items() if key not in self._before]

    def strays(self, container: str) -> list[Stray]:
        """Return the folders of the container's own filesystem that it has compiled into."""
        planned, engine = self._planned, self._planned.setup.engine
        changed = engine.changed_paths(container) if container else []
        parents = set(map(posixpath.dirname, changed))
        leaves = (path for path in changed if path not in parents and not is_bookkeeping(path))
        files = ImageFiles(engine, container)
        ours = [mount.target for mount in self._mounts]
        own = (p for p in leaves if p not in ours and not planned.facts.mount_over(p))
        return [
            strays.explain(folder, kind, planned.facts, planned.plan)
            for (folder, kind), paths in sorted(strays.group_by_folder(own, planned.facts).items())
            if any(map(files.is_filled_file, paths[-_FILES_TRIED:]))
        ]

    def _in_sight(self, mount: Mount) -> Mount:
        """Return a throwaway as a scratch folder, and any other mount as it is."""
        if mount.source or mount.target == HOOK_PYCACHE:
            return mount
        name = os.urandom(4).hex()
        with tree.folder(self._workspace, name, create=True):
            return mount._replace(source=os.path.join(self._workspace, name))

    def _kept_folders(self) -> Iterator[_Folder]:
        for slot in self._planned.plan.slots:
            if not slot.hook and slot.kind.scope != Scope.DOWNLOADS:
                yield _Folder(
                    slot.kind.name, self._planned.cache.data_path(slot.part), slot.subfolder
                )

    def _throwaways(self) -> Iterator[_Folder]:
        """Yield the folders of kinds that start empty, such as AOTAutograd's when it is off."""
        by_path = {kind.path: kind.name for kind in kinds.KINDS}
        for mount in self._mounts:
            if mount.source.startswith(self._workspace):
                yield _Folder(by_path.get(mount.target, AOTAUTOGRAD.name), mount.source)

    def _users_folders(self) -> Iterator[_Folder]:
        """Yield the caches that the user keeps in a bind mount of their own."""
        facts = self._planned.facts
        kept = {slot.kind.name for slot in self._planned.plan.slots}
        for kind in kinds.KINDS:
            if kind.variable and kind.name not in kept and kind.scope != Scope.DOWNLOADS:
                place = places.own_path(kind, facts) or places.default_place(kind, facts)
                mount = facts.mount_over(place) if place else None
                if mount and mount.source.startswith(("/", ".")):
                    yield _Folder(kind.name, mount.source, facts.real(place)[len(mount.target) :])

    def _snapshot(self, folders: list[_Folder]) -> dict[tuple[object, ...], WrittenFile]:
        """Return each entry by what must stay the same for it to count as unchanged."""
        setup = self._planned.setup
        found: dict[tuple[object, ...], WrittenFile] = {}
        for folder in folders:
            if folder.top.startswith(setup.store.root):
                found |= reclaiming(
                    setup.engine, setup.store, folder.top, partial(_entries_in, folder, True)
                )
            else:
                found |= _entries_in(folder, False)
        return found


def _entries_in(folder: _Folder, is_ours: bool) -> dict[tuple[object, ...], WrittenFile]:
    """List one folder. If it `is_ours`, a subfolder that is shut to us raises PermissionError."""
    found: dict[tuple[object, ...], WrittenFile] = {}
    skipped = (FileNotFoundError, NotADirectoryError) if is_ours else (OSError,)
    with contextlib.suppress(*skipped), tree.folder(folder.top, folder.below) as fd:
        for file in tree.walk(fd, tree.stop_if_shut_out if is_ours else None):
            path, status = file.path, file.status
            if is_bookkeeping(path) or (folder.kind == CUDA.name and path == driver_cache.INDEX):
                continue
            key: tuple[object, ...] = (folder.kind, path)
            if not is_unpacked(folder.kind, path):
                key += (status.st_size, status.st_mtime_ns if path.endswith(_BUILD_OUTPUTS) else 0)
            found[key] = WrittenFile(folder.kind, path, status.st_size, status.st_mtime)
    return found
