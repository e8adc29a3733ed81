"""One cache in the store: its parts, its lock and its history."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator

from warmcontainer.planner import kinds
from warmcontainer.planner.keys import Part, digest, folder_name
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.records import Slot
from warmcontainer.store import driver_cache
from warmcontainer.store.paths import STAMP_BYTES, append_stamp
from warmcontainer.store.root import Store
from warmcontainer.system import locks, tree
from warmcontainer.system.small_files import read_json, write_json

RUNS, FILLS = "runs", "fills"
DESCRIPTION = "part.json"
WAITING = "incoming"
"""Holds an import that is checked but not yet merged."""


class CacheFolder:
    """One cache's folder in the store.

    Containers can write only below each part's `data` and `misses`. Everything else here is ours.
    """

    def __init__(self, store: Store, name: str, folder: str = "") -> None:
        self.store = store
        self.name = name
        self.folder_name = folder or folder_name(name)
        self.path = os.path.join(store.caches_path, self.folder_name)
        self.lock_path = os.path.join(self.path, "lock")
        self.all_parts_lock_path = os.path.join(self.path, "parts.lock")

    @classmethod
    def all_in(cls, store: Store) -> Iterator["CacheFolder"]:
        """Yield each cache of the store."""
        store.check()
        for folder in _subfolders(store.caches_path):
            record = read_json(os.path.join(store.caches_path, folder, "cache.json"))
            name = record.get("name") if isinstance(record, dict) else None
            yield cls(store, name if isinstance(name, str) else folder, folder)

    def image_record_path(self, image: str) -> str:
        return os.path.join(self.path, f"used-{digest(image)}.json")

    def part_path(self, part: Part) -> str:
        return os.path.join(self.path, part.folder_name)

    def description_path(self, part: Part) -> str:
        """Return the file that describes a part. Its mtime is the part's last use."""
        return os.path.join(self.part_path(part), DESCRIPTION)

    def data_path(self, part: Part) -> str:
        """Return the folder that containers mount for a part."""
        return os.path.join(self.part_path(part), "data")

    def parts(self) -> dict[str, Part | None]:
        """Return the cache's parts by folder name. None stands for a damaged description."""
        found: dict[str, Part | None] = {}
        for folder in _subfolders(self.path):
            if folder.partition("-")[0] in kinds.SCOPES:
                found[folder] = None
                with contextlib.suppress(ValueError):
                    part = Part.from_json(read_json(os.path.join(self.path, folder, DESCRIPTION)))
                    found[folder] = part if part.folder_name == folder else None
        return found

    def hold(self) -> int:
        """Create the cache, and keep it from being removed until the descriptor is closed."""
        fd = locks.wait_for(self.lock_path, shared=True, make_folder=True)
        try:
            write_json(os.path.join(self.path, "cache.json"), {"name": self.name})
        except BaseException:
            os.close(fd)
            raise
        return fd

    def part_lock_path(self, part: Part) -> str:
        return os.path.join(self.part_path(part), "lock")

    def hold_part(self, part: Part) -> int:
        """Create a part, and keep it from being evicted until the descriptor is closed."""
        return locks.wait_for(self.part_lock_path(part), shared=True, make_folder=True)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold the cache and every part of it."""
        fd = self.hold()
        try:
            with locks.holding(self.all_parts_lock_path, shared=True):
                yield
        finally:
            os.close(fd)

    def describe(self, part: Part) -> None:
        """Write the file that says which scope and key a part is for."""
        os.makedirs(self.part_path(part), 0o700, exist_ok=True)
        write_json(self.description_path(part), part.to_json())

    def forget(self, part: Part) -> None:
        """Remove a part's whole folder."""
        tree.remove(self.part_path(part))

    def prepare(self, part: Part, subfolders: Iterable[str] = ()) -> None:
        """Create what is missing of a part, writable by any uid. Call it with the cache held."""
        self.describe(part)
        with tree.folder(self.part_path(part), "data", create=True) as fd:
            _keep_open(fd)
            for subfolder in filter(None, subfolders):
                with tree.folder(fd, subfolder, create=True) as child:
                    _keep_open(child)
            if part.scope == Scope.DRIVER:
                driver_cache.prepare(fd, self.part_path(part))

    def is_filled(self, part: Part, subfolder: str = "") -> bool:
        """Return whether a part, or one kind's subfolder of it, holds any entry."""
        try:
            with tree.folder(self.data_path(part), subfolder) as fd:
                if part.scope != Scope.DRIVER:
                    return tree.holds_a_file(fd)
                if driver_cache.lists_entries(fd):
                    return True
                shut: list[str] = []
                files = tree.walk(fd, lambda path, error: shut.append(path))
                return any(file.path != driver_cache.INDEX for file in files) or bool(shut)
        except OSError:
            return False

    def replaced_drivers(self, driver: str) -> list[str]:
        """Return the drivers that it has entries for, unless the present one is among them."""
        parts = (part for part in self.parts().values() if part and part.scope == Scope.DRIVER)
        made_for = {part.field("driver") or "" for part in parts if self.is_filled(part)} - {""}
        return sorted(made_for) if driver and driver not in made_for else []

    def filled_kinds(self, slots: Iterable[Slot]) -> list[str]:
        """Return the names of the kinds whose slots hold entries."""
        names = (slot.kind.name for slot in slots if self.is_filled(slot.part, slot.subfolder))
        return list(dict.fromkeys(names))

    def mark_used(self, parts: Iterable[Part]) -> None:
        now = time.time()
        for part in parts:
            os.utime(self.description_path(part), (now, now))

    def log(self, event: str) -> None:
        """Note the start of a run (RUNS), or of anything else that adds entries (FILLS)."""
        append_stamp(os.path.join(self.path, event))

    def count(self, event: str) -> int:
        """Return how many RUNS or FILLS have been logged."""
        try:
            return os.stat(os.path.join(self.path, event)).st_size // STAMP_BYTES
        except OSError:
            return 0

    def latest(self, event: str, count: int) -> list[float]:
        """Return the times of the last RUNS or FILLS, oldest first."""
        times = []
        with contextlib.suppress(OSError), open(os.path.join(self.path, event), "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - count * STAMP_BYTES))
            for line in file:
                with contextlib.suppress(ValueError):
                    times.append(float(line))
        return sorted(times)


def _keep_open(fd: int) -> None:
    """Open a folder to every uid again, if a container has changed its mode."""
    if os.fstat(fd).st_mode & 0o777 != 0o777:
        tree.open_to_all(fd)


def _subfolders(path: str) -> list[str]:
    try:
        with os.scandir(path) as found:
            return sorted(entry.name for entry in found if entry.is_dir(follow_symlinks=False))
    except (FileNotFoundError, NotADirectoryError):
        return []
