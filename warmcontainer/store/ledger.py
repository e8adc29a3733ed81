"""What precompiling has put into one driver cache, and what it has left to do."""

import contextlib
import os
from collections.abc import Mapping, Sequence

from warmcontainer.planner.keys import Part, digest
from warmcontainer.store import driver_cache
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import tree
from warmcontainer.system.small_files import read_json, write_json
from warmcontainer.text.enums import TextEnum

_MAX_ATTEMPTS = 3


class LedgerState(TextEnum):
    """How far precompiling has got for one image."""

    OPEN = "open"
    """It has not run yet, or some modules failed and will be tried again."""
    NATIVE = "native"
    """The image has nothing to compile."""
    GUESSED = "guessed"
    """Only libraries are left that the workload may never call."""
    DONE = "done"
    GAVE_UP = "gave-up"
    """Some modules have failed too often."""


class Ledger:
    """The precompiling records of one driver part, for one image."""

    def __init__(self, cache: CacheFolder, part: Part, image_id: str) -> None:
        folder, self._data_path = cache.part_path(part), cache.data_path(part)
        self._path = os.path.join(folder, "ledger")
        self.state_path = os.path.join(folder, f"precompiled-{digest(image_id)}")
        self.shortfall_path = os.path.join(folder, f"shortfall-{digest(image_id)}")

    def modules(self) -> Mapping[tuple[str, int], set[str]]:
        """Return which modules gave each entry, by its path and size. That holds for any driver."""
        found: dict[tuple[str, int], set[str]] = {}
        with contextlib.suppress(FileNotFoundError), open(self._path, errors="replace") as file:
            for fields in map(str.split, file):
                if len(fields) >= 3 and fields[1].isdecimal():
                    found.setdefault((fields[0], int(fields[1])), set()).add(fields[2])
        return found

    def add(self, path: str, size_bytes: int, module_id: str, cpu_s: float) -> None:
        """Record that compiling a module gave this entry."""
        with open(self._path, "a") as file:
            file.write(f"{path} {size_bytes} {module_id} {cpu_s:.2f}\n")

    @property
    def state(self) -> LedgerState:
        """How far precompiling has got.

        The file holds a state, or the number of failed attempts.
        """
        match read_json(self.state_path):
            case int(attempts) if attempts >= _MAX_ATTEMPTS:
                return LedgerState.GAVE_UP
            case str(value) if value in tuple(LedgerState):
                return LedgerState(value)
        return LedgerState.OPEN

    def settle(self, state: LedgerState, failures: Sequence[object] = ()) -> None:
        """Record how a round of precompiling ended. With `failures`, it counts as an attempt."""
        earlier = read_json(self.state_path)
        attempts = earlier + 1 if isinstance(earlier, int) else 1
        write_json(self.state_path, attempts if failures else state)
        self.note_shortfall(0, 0)

    def note_shortfall(self, left: int, total: int) -> None:
        """Record that `left` of `total` modules are still to compile.

        It is stored as the number of entries in a full cache, so that anyone may add the rest.
        """
        if left:
            write_json(self.shortfall_path, [self._count_entries() + left, total])
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.shortfall_path)

    def shortfall(self) -> tuple[int, int] | None:
        """Return how many modules are known to be needed and missing, and of how many."""
        match read_json(self.shortfall_path):
            case [int(full), int(total)] if (left := full - self._count_entries()) > 0:
                return min(left, total), total
        return None

    def _count_entries(self) -> int:
        with tree.folder(self._data_path) as fd:
            return sum(1 for _ in driver_cache.entries(fd))
