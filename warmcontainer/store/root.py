"""The folder that holds every cache. docs/formats.md describes its layout."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar, get_origin

from warmcontainer.errors import StoreError, in_words
from warmcontainer.planner.keys import folder_name
from warmcontainer.store import mounts, paths
from warmcontainer.system import trace
from warmcontainer.system.small_files import read_json, write_atomically, write_json

FORMAT_VERSION = 1
_FILL_BYTES_PER_S = 20 << 20
_MAX_FAILURES = 20
_FOLDERS = ("caches", "memos", "scratch")
_FIX = "free some space, or set WARMCONTAINER_HOME to a folder you can write to"

_Record = TypeVar("_Record")


class _Tidying(NamedTuple):
    """When the store was last measured, its size then, and the CPU time that measuring took."""

    measured_at: float
    size_bytes: int
    took_s: float


def read_record(path: str, record_type: type[_Record]) -> _Record | None:
    """Read a NamedTuple that `write_json` stored. Return None unless each field has its type."""
    values = read_json(path)
    types: list[Any] = [
        get_origin(field) or field for field in record_type.__annotations__.values()
    ]
    if not isinstance(values, list) or len(values) != len(types):
        return None
    return record_type(*values) if all(map(isinstance, values, types)) else None


def _claim_if_shared(root: str) -> None:
    """On a network filesystem, mark the store as this host's unless it is another's already.

    Hosts must not share caches: they cannot see each other's containers or locks.
    """
    owner_path = os.path.join(root, paths.OWNER)
    if not os.path.islink(owner_path) and mounts.is_network_filesystem(mounts.filesystem_of(root)):
        # Making a link is atomic on these filesystems. A failure is met again in `Store.open`.
        with contextlib.suppress(OSError):
            os.makedirs(root, 0o700, exist_ok=True)
            os.symlink(paths.host_name(), owner_path)


class Store:
    """The folder of the caches, the memos and the scratch space."""

    def __init__(self, root: str, *, read_only: bool = False) -> None:
        self.root = os.path.realpath(root)
        self.read_only = read_only
        self.format_path = os.path.join(self.root, "format")
        self._tidied_path = os.path.join(self.root, "tidied.json")
        self.caches_path, self.memos_path, self.scratch_path = (
            os.path.join(self.root, name) for name in _FOLDERS
        )

    @classmethod
    def locate(cls, *, read_only: bool = False) -> "Store":
        """Return the user's store. On a local disk, nothing is created until `open` or a memo."""
        if root := paths.store_root():
            if not read_only:
                _claim_if_shared(root)
            return cls(paths.for_this_host(root), read_only=read_only)
        raise StoreError(
            "this user has no home folder to keep caches in",
            fix="set WARMCONTAINER_HOME to a folder you can write to",
        )

    def check(self) -> bool:
        """Return whether the store is complete.

        Raise StoreError if this program must not touch it.
        """
        version = read_json(self.format_path)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise StoreError(
                f"the store at {self.root} has format {version}, and this warmcontainer "
                f"reads up to format {FORMAT_VERSION}",
                fix="upgrade warmcontainer, or set WARMCONTAINER_HOME to another folder",
            )
        with contextlib.suppress(OSError):
            is_open = os.access(self.root, os.X_OK)
            owner = os.stat(self.caches_path if is_open else self.root).st_uid
            if owner != os.geteuid():
                raise StoreError(
                    f"the store at {self.root} belongs to uid {owner}",
                    fix="run as that user, remove it as them, or set WARMCONTAINER_HOME elsewhere",
                )
        folders = (self.caches_path, self.memos_path, self.scratch_path)
        return version == FORMAT_VERSION and all(map(os.path.isdir, folders))

    def open(self) -> "Store":
        """Create or complete the store."""
        if self.check() or self.read_only:
            return self
        try:
            os.makedirs(self.root, 0o700, exist_ok=True)
            if set(os.listdir(self.root)) <= {*_FOLDERS, paths.OWNER}:
                with contextlib.suppress(PermissionError):
                    os.chmod(self.root, 0o700)
            # Caches are open to every container uid, so these folders alone keep others out.
            for path in (self.caches_path, self.memos_path, self.scratch_path):
                os.makedirs(path, 0o700, exist_ok=True)
                os.chmod(path, 0o700)
            self.mark_tidied()
            write_atomically(self.format_path, b"%d\n" % FORMAT_VERSION)
        except OSError as error:
            raise self.failure(error) from error
        return self

    def failure(self, error: OSError) -> StoreError:
        """Return the error for a write that failed, with its fix."""
        return StoreError(f"cannot write to the store at {self.root}: {error.strerror}", fix=_FIX)

    def was_recreated_by_engine(self) -> bool:
        """Return whether the store was deleted, and a restarting container's mounts made it again
        as root's.
        """
        with contextlib.suppress(OSError):
            made_by_root = os.stat(self.caches_path).st_uid == 0 != os.geteuid()
            return made_by_root and os.listdir(self.root) == ["caches"]
        return False

    def memo_path(self, key: str) -> str:
        return os.path.join(self.memos_path, folder_name(key))

    def recall(self, key: str) -> Any:
        """Return what was remembered under `key`, or None. Callers must check its shape."""
        return read_json(self.memo_path(key))

    def recall_record(self, key: str, record_type: type[_Record]) -> _Record | None:
        """Return the NamedTuple that was remembered under `key`, if it is whole."""
        return read_record(self.memo_path(key), record_type)

    def remember(self, key: str, value: Any) -> None:
        """Keep a result that can be worked out again, if the store lets us."""
        if not self.read_only:
            with contextlib.suppress(OSError, StoreError):
                write_json(self.open().memo_path(key), value)

    @contextlib.contextmanager
    def noting_failure(self, work: str) -> Iterator[None]:
        """Record any error of the block.

        Background work has nobody to tell, so `doctor` shows it.
        """
        try:
            yield
        except Exception as error:
            trace.failure(error)
            self.note_failure(f"{work}: {in_words(error)}")

    def note_failure(self, text: str) -> None:
        """Add a line to the latest failures."""
        kept = [row for row in self.failures() if row[1] != text[:500]][-_MAX_FAILURES + 1 :]
        self.remember("failures", [*kept, [time.time(), text[:500]]])

    def failures(self) -> list[tuple[float, str]]:
        """Return the failures of the last week, with their times."""
        with contextlib.suppress(TypeError, ValueError):
            rows = self.recall("failures")
            return [(at, str(text)) for at, text in rows if time.time() - at < 7 * 86400]
        return []

    def mark_tidied(self, size_bytes: int = 0, took_s: float = 0) -> None:
        """Record that the store was measured just now."""
        write_json(self._tidied_path, _Tidying(time.time(), size_bytes, float(took_s)))

    def tidy_due_at(self, max_bytes: int) -> float:
        """Return when the room left could be full.

        Measuring gets at most a hundredth of the time.
        """
        last = read_record(self._tidied_path, _Tidying)
        if last is None or last.measured_at > time.time():
            return 0
        filling_s = (max_bytes - last.size_bytes) / _FILL_BYTES_PER_S
        return last.measured_at + max(100 * last.took_s, filling_s)

    def claim_tidying(self, max_bytes: int) -> bool:
        """Return whether the store may have outgrown `max_bytes`.

        If so, the caller must see to it.
        """
        if time.time() < self.tidy_due_at(max_bytes):
            return False
        self.mark_tidied()  # The result replaces this; until then, others leave it to us.
        return True
