"""Look at the files that the user mounts: do they hold a library, and which source code?"""

import contextlib
import hashlib
import os
import stat
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from warmcontainer.engine.connection import quote
from warmcontainer.planner.container import UserMount, is_within
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import digest
from warmcontainer.planner.safety import PACKAGES, why_off
from warmcontainer.prepare.setup import Setup

SOURCE_SUFFIXES = (
    *(".py", ".pyx", ".pxd", ".sh", ".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".ptx", ".cl"),
    *(".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tpp", ".jinja", ".j2"),
)
# A folder with more subfolders than this is a dataset, and they are not looked into.
MAX_SUBFOLDERS = 2000
MAX_FOLDERS = 20_000
_SKIPPED_FOLDERS = (".git", "__pycache__", ".ipynb_checkpoints")
_MAX_SCRIPT_BYTES = 1 << 20
# Some filesystems keep times in whole seconds, so a newer change may not alter them.
_SETTLED_S = 2
# Where a folder has a package: by itself, in a checkout of it, and in a folder of checkouts.
_LAYOUTS = ("{0}", "python/{0}", "src/{0}", "{0}/{0}", "{0}/python/{0}", "{0}/src/{0}")


def library_markers(facts: Facts) -> dict[str, list[str]]:
    """Return, for each mounted folder in sight, the files that would show one of PACKAGES in it."""
    markers = {}
    for mount in filter(_is_bind, facts.container.input_mounts):
        folders = [mount.source]
        if is_within(facts.workdir, mount.target):
            folders.append(mount.source + facts.workdir.removeprefix(mount.target))
        if os.access(mount.source, os.X_OK) or not os.path.isdir(mount.source):
            markers[mount.target] = [
                os.path.join(folder, layout.format(package), "__init__.py")
                for folder in dict.fromkeys(folders)
                for package in PACKAGES
                for layout in _LAYOUTS
            ]
    return markers


def holds_library(facts: Facts) -> dict[str, bool]:
    """Return, for each mounted folder in sight, whether it holds one of PACKAGES."""
    markers = library_markers(facts)
    return {target: any(map(os.path.exists, paths)) for target, paths in markers.items()}


def are_part_of_a_key(setup: Setup, facts: Facts) -> bool:
    """Return whether a kind that the user has enabled is kept per content of mounted sources."""
    settings = setup.settings
    enabled = (kind for kind in settings.selected_kinds() if kind.name in settings.enabled_kinds)
    return bool(facts.container.input_mounts) and any(why_off(kind, facts) for kind in enabled)


def sources_digest(setup: Setup, facts: Facts) -> str:
    """Return a digest of the mounted source files, or nothing if there are none."""
    found: list[tuple[str, str]] = []
    for mount in facts.container.input_mounts:
        top = _host_path(setup, mount)
        if not os.access(top, os.R_OK):
            if not _is_bind(mount) or os.path.lexists(top):
                found.append((mount.target, f"unreadable {mount.source}"))
            continue
        key = f"sources-{digest(os.path.realpath(top))}"
        walk = _Walk(setup.store.recall(key))
        found += [(mount.target + path, content) for path, content in walk.sources(top)]
        setup.store.remember(key, walk.memo)
    return digest(sorted(found)) if found else ""


def _is_bind(mount: UserMount) -> bool:
    return mount.source.startswith(("/", "."))


def _host_path(setup: Setup, mount: UserMount) -> str:
    """Return where a bind mount or a volume lies on this host."""
    if _is_bind(mount):
        return mount.source
    volume = setup.engine.call("GET", f"/volumes/{quote(mount.source)}") or {}
    return str(volume.get("Mountpoint", ""))


class _Walk:
    """Lists only the folders, and reads only the files, that have changed since the last walk."""

    def __init__(self, last_memo: Any) -> None:
        self._last = last_memo if isinstance(last_memo, dict) else {}
        self.memo: dict[str, list[Any]] = {}

    def sources(self, top: str) -> Iterator[tuple[str, str]]:
        """Yield each source file's path below `top`, and the hash of its content."""
        if os.path.isfile(top):
            if top.endswith(SOURCE_SUFFIXES) or os.path.getsize(top) <= _MAX_SCRIPT_BYTES:
                yield "", self._hash(top)
            return
        waiting, count = deque([""]), 1
        while waiting:
            folder = waiting.popleft()
            files, subfolders = self._list(top + folder)
            for name in files:
                yield f"{folder}/{name}", self._hash(f"{top}{folder}/{name}")
            if count + len(subfolders) <= MAX_FOLDERS:
                waiting.extend(f"{folder}/{name}" for name in subfolders)
                count += len(subfolders)

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        """Return a folder's source files and subfolders, from the memo if it is unchanged."""
        files: list[str] = []
        subfolders: list[str] = []
        with contextlib.suppress(OSError):
            status = os.stat(folder)
            match self._recall(folder, status):
                case [list(files), list(subfolders)]:
                    pass
                case _:
                    files, subfolders = _read_folder(folder)
            self._remember(folder, status, [files, subfolders])
        return files, subfolders

    def _hash(self, path: str) -> str:
        """Return the hash of a file's content, from the memo if it is unchanged."""
        try:
            status = os.stat(path)
            content = self._recall(path, status)
            if not isinstance(content, str) and stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = hashlib.sha256(file.read(64 << 20)).hexdigest()
            self._remember(path, status, content)
            return str(content)
        except OSError:
            # A link may lead somewhere only inside the container.
            return os.readlink(path) if os.path.islink(path) else f"unreadable {_stamp_of(path)}"

    def _recall(self, path: str, status: os.stat_result) -> Any:
        """Return what the last walk found at `path`, or None if that has changed since."""
        match self._last.get(path):
            case [stamp, value] if stamp == _stamp(status):
                return value
        return None

    def _remember(self, path: str, status: os.stat_result, value: Any) -> None:
        """Keep a finding for the next walk, unless the path changed too lately to be sure."""
        if status.st_ctime < time.time() - _SETTLED_S:
            self.memo[path] = [_stamp(status), value]


def _read_folder(folder: str) -> tuple[list[str], list[str]]:
    """Return the names of its source files, and of the subfolders to look into."""
    files, subfolders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                subfolders.append(entry.name)
            elif entry.name.endswith(SOURCE_SUFFIXES):
                files.append(entry.name)
    if len(subfolders) > MAX_SUBFOLDERS:
        subfolders = []
    return sorted(files), sorted(name for name in subfolders if name not in _SKIPPED_FOLDERS)


def _stamp(status: os.stat_result) -> str:
    """Return a text that changes with the file.

    Unlike mtime, ctime cannot be set back by `touch` or by unpacking an archive.
    """
    return f"{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"


def _stamp_of(path: str) -> str:
    with contextlib.suppress(OSError):
        return _stamp(os.stat(path))
    return ""
