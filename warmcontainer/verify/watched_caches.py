"""Find what one run of a workload has compiled, in its caches and outside them."""

import contextlib
import os
import posixpath
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from warmcontainer.engine.cache_users import OtherUse
from warmcontainer.engine.image_files import ImageFiles
from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import UsageError
from warmcontainer.housekeeping.measure import is_bookkeeping, is_lock, is_unpacked
from warmcontainer.planner import kinds, places, strays
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.kinds import AOTAUTOGRAD, CUDA
from warmcontainer.planner.records import BYTECODE_MISSES, HOOK_PYCACHE
from warmcontainer.planner.strays import Stray
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.planned import Planned
from warmcontainer.store import driver_cache
from warmcontainer.store.paths import ROOM_BYTES
from warmcontainer.system import tree
from warmcontainer.workload import bytecode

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
def watching(
    planned: Planned, command: str, copies: Mapping[str, str] | None = None
) -> Iterator["WatchedCaches"]:
    """Note what the prepared caches hold now. `command` names the caller in an error.

    `copies` gives, by kind, the folders that the workload gets in place of the cache's.
    """
    if not planned.storage.is_on_host:
        raise UsageError(
            f"{command} watches the cache's folders, and cannot see those of a remote engine",
            fix="run it on the engine's host, or use `run --warm-strict`",
        )
    with scratch(planned.setup.store, planned.setup.engine) as space:
        yield WatchedCaches(planned, space.path, copies or {})


class WatchedCaches:
    """Start the workload with `docker_flags`, and then ask for `new_entries` and `strays`."""

    def __init__(self, planned: Planned, workspace: str, copies: Mapping[str, str]) -> None:
        self._planned, self._workspace, self._copies = planned, workspace, copies
        by_target = {mount.target: self._in_sight(mount) for mount in planned.direct_mounts()}
        for slot in planned.plan.slots:
            if slot.kind.name in copies:
                by_target[slot.path] = Mount(slot.path, copies[slot.kind.name])
        self._mounts = list(by_target.values())
        self._folders = [*self._kept_folders(), *self._throwaways(), *self._users_folders()]
        self._before = self._snapshot(self._folders)
        misses = (mount.source for mount in self._mounts if mount.target == BYTECODE_MISSES)
        self.missed_modules = bytecode.own_misses(planned, next(misses, ""))

    def docker_flags(self) -> list[str]:
        """Return the plan's flags, with host folders in place of memory, which we cannot see."""
        selinux = self._planned.info.selinux
        words = [word for mount in self._mounts for word in mount.docker_flags(selinux=selinux)]
        return words + self._planned.other_flags()

    def new_entries(self, kind: str = "") -> list[WrittenFile]:
        """Return what has been compiled since the watch began, of one kind or of all."""
        folders = [folder for folder in self._folders if kind in ("", folder.kind)]
        return [entry for key, entry in self._snapshot(folders).items() if key not in self._before]

    def shared_meanwhile(self, kind_names: Iterable[str], other_use: OtherUse) -> set[str]:
        """Return those of the kinds that something else may have written to.

        A file does not show which container wrote it.
        """
        kept = {slot.kind.name for slot in self._planned.plan.slots}.intersection(kind_names)
        return kept if kept and other_use.has_happened() else set()

    def with_lost_entries(self, kind_names: Collection[str]) -> set[str]:
        """Return those of the kinds of which an old entry has been rewritten or removed."""
        now = self._snapshot([folder for folder in self._folders if folder.kind in kind_names])
        lost = (entry for key, entry in self._before.items() if key not in now)
        return {entry.kind for entry in lost if entry.kind in kind_names}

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

    def copy_as_before(self, kind_names: Collection[str]) -> dict[str, str]:
        """Copy these kinds without their new entries, and return each copy's folder.

        Returns nothing if the disk lacks room. The copies last as long as this watch.
        """
        setup = self._planned.setup
        copies = {
            folder.kind: reclaiming(
                setup.engine, setup.store, folder.top, partial(self._copy_as_before, folder)
            )
            for folder in self._kept_folders()
            if folder.kind in kind_names
        }
        return copies if all(copies.values()) else {}

    def _copy_as_before(self, folder: _Folder) -> str:
        """Copy one kind. Return the copy's folder, or nothing if the disk lacks room."""
        size_bytes = sum(file.status.st_size for file in self._old_files(folder))
        if size_bytes + ROOM_BYTES > shutil.disk_usage(self._workspace).free:
            return ""
        copy = self._new_folder()
        with tree.folder(copy) as fd:
            for file in self._old_files(folder):
                with contextlib.suppress(FileNotFoundError):
                    tree.copy_in(file, fd)
            if folder.kind == CUDA.name:
                driver_cache.prepare(fd, self._workspace)
        return copy

    def _old_files(self, folder: _Folder) -> Iterator[tree.File]:
        """Yield a kind's entries from before the watch, and the records beside them."""
        with tree.folder(folder.top, folder.below) as fd:
            for file in tree.walk(fd, tree.stop_if_shut_out):
                # Nothing would ever release the copy of another container's lock.
                is_record = is_bookkeeping(file.path) and not is_lock(file.path)
                if is_record or _key(folder.kind, file) in self._before:
                    yield file

    def _in_sight(self, mount: Mount) -> Mount:
        """Return a throwaway or the list of misses as a scratch folder, and others as they are."""
        is_throwaway = not mount.source and mount.target != HOOK_PYCACHE
        if not is_throwaway and mount.target != BYTECODE_MISSES:
            return mount
        return mount._replace(source=self._new_folder())

    def _new_folder(self) -> str:
        name = os.urandom(4).hex()
        with tree.folder(self._workspace, name, create=True):
            return os.path.join(self._workspace, name)

    def _kept_folders(self) -> Iterator[_Folder]:
        for slot in self._planned.plan.slots:
            kind = slot.kind.name
            if kind in self._copies:
                yield _Folder(kind, self._copies[kind])
            elif not slot.hook and slot.kind.scope != Scope.DOWNLOADS:
                yield _Folder(kind, self._planned.cache.data_path(slot.part), slot.subfolder)

    def _throwaways(self) -> Iterator[_Folder]:
        """Yield the folders of kinds that start empty, such as AOTAutograd's when it is off."""
        by_path = {kind.path: kind.name for kind in kinds.KINDS}
        for mount in self._mounts:
            if mount.source.startswith(self._workspace) and mount.target != BYTECODE_MISSES:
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
        """Return each entry by its `_key`."""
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
            entry = WrittenFile(folder.kind, path, status.st_size, status.st_mtime)
            found[_key(folder.kind, file)] = entry
    return found


def _key(kind: str, file: tree.File) -> tuple[object, ...]:
    """Return what must stay the same for an entry to count as unchanged."""
    if is_unpacked(kind, file.path):
        return kind, file.path
    written_ns = file.status.st_mtime_ns if file.path.endswith(_BUILD_OUTPUTS) else 0
    return kind, file.path, file.status.st_size, written_ns
