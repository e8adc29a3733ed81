"""The bytecode part: the entries of every build, and for each build a view of its own entries.

No container mounts the part's `data`, where one build could read another's constants. It gets its
build's view, which has a hard link to the entry of each file that the build holds. The view's
folders cannot be listed, and an entry is named by the hash of its source. So a user other than
root finds an entry only if it can read that source.
"""

import contextlib
import glob
import os
import re
import stat
from collections.abc import Iterable

from warmcontainer.planner.keys import digest
from warmcontainer.planner.records import HOOK_PYCACHE
from warmcontainer.system import locks, tree
from warmcontainer.system.small_files import read_json, write_atomically, write_json
from warmcontainer.text.templates import built_in_folder

HOOK_TEMPLATES = {
    name: os.path.join(built_in_folder(), "sitecustomize", name)
    for name in ("__init__.py", "hook.py")
}
UNLISTED_MODE = 0o311
_ENTRY_NAME = re.compile(r"[0-9a-f]{2}/[0-9a-f]{14}-\d+")
_MAX_LIST_BYTES = 16 << 20
_KEPT_VIEWS = 32


def hook_files() -> dict[str, bytes]:
    """Return the files of the `sitecustomize` package, by name."""
    files = {}
    for name, path in HOOK_TEMPLATES.items():
        with open(path, "rb") as file:
            files[name] = file.read()
    return files


class BuildView:
    """What the containers of one build mount of a bytecode part."""

    def __init__(self, part_path: str, build: str, folder: str = "") -> None:
        self._part_path, self._data_path = part_path, os.path.join(part_path, "data")
        self.path = os.path.join(part_path, "builds", folder or digest(build))
        self.entries_folder = os.path.join(self.path, "entries")
        self.misses_folder = os.path.join(self.path, "misses")
        self.matched_path = os.path.join(self.path, "matched")
        """Exists once the build's files were compared with the entries that the part has."""

    def hook_folder(self, uid: str) -> str:
        return os.path.join(self.path, f"hook-{digest(uid)}")

    def prepare(self) -> None:
        """Make the view's folders. Call it with the part held."""
        if not os.path.isdir(self.path):
            _drop_old_views(os.path.dirname(self.path))
        os.makedirs(self.entries_folder, 0o700, exist_ok=True)
        if stat.S_IMODE(os.stat(self.entries_folder).st_mode) != UNLISTED_MODE:
            _set_modes(self.entries_folder, UNLISTED_MODE)
        with tree.folder(self.path, "misses", create=True) as fd:
            if os.fstat(fd).st_mode & 0o777 != 0o777:
                tree.open_to_all(fd)
        os.utime(self.misses_folder)

    def prepare_hook(self, uid: str) -> bool:
        """Make the hook's folder, or undo what a container has done to it. Return whether it wrote.

        It lies in Python's own folder, where an entrypoint may change owners and modes or remove
        `__pycache__`. So it is writable, and only containers of this build and uid share it.
        """
        folder, files = self.hook_folder(uid), hook_files()
        os.makedirs(folder, exist_ok=True)
        with locks.holding(f"{folder}.lock"), tree.folder(folder) as fd:
            if os.fstat(fd).st_mode & 0o055 != 0o055:
                os.fchmod(fd, 0o755)
            present = set(os.listdir(fd))
            intact = {name for name in present if _is_intact(fd, name, files.get(name))}
            for name in present - intact:
                try:
                    os.unlink(name, dir_fd=fd)
                except IsADirectoryError:
                    tree.remove(os.path.join(folder, name))
            if "__pycache__" not in intact:
                os.symlink(HOOK_PYCACHE, "__pycache__", dir_fd=fd)
            for name in files.keys() - intact:
                write_atomically(os.path.join(self.path, name), files[name], 0o644)
                tree.move_in(os.path.join(self.path, name), fd, name)
        return intact != {*files, "__pycache__"}

    def read_list(self, name: str) -> list[str]:
        """Return one of the lists that are kept of the build."""
        found = read_json(os.path.join(self.path, f"{name}.json"))
        return found if isinstance(found, list) else []

    def write_list(self, name: str, values: Iterable[str]) -> None:
        write_json(os.path.join(self.path, f"{name}.json"), list(values))

    def waiting_paths(self) -> list[str]:
        """Return the modules that containers have missed, and that are still to be compiled.

        They move to a list of ours, so that a compile which is cut short loses none.
        """
        paths = sorted({*self.read_list("waiting"), *take_misses(self.misses_folder)})
        self.write_list("waiting", paths)
        return paths

    def of_every_build(self) -> list["BuildView"]:
        folders = os.listdir(os.path.dirname(self.path))
        return [BuildView(self._part_path, "", folder) for folder in folders]

    def names(self) -> set[str]:
        """Return the path of each entry that the view has."""
        return set(self.read_list("names"))

    def add(self, names: Iterable[str]) -> None:
        """Link those of these entries that the part has into the view."""
        linked = self.names()
        for name in filter(_ENTRY_NAME.fullmatch, set(names) - linked):
            source = os.path.join(self._data_path, name)
            if os.path.exists(source):
                target = os.path.join(self.entries_folder, name)
                with contextlib.suppress(FileExistsError):
                    os.mkdir(os.path.dirname(target), 0o300)
                    os.chmod(os.path.dirname(target), UNLISTED_MODE)
                with contextlib.suppress(FileExistsError):
                    os.link(source, target)
                linked.add(name)
        self.write_list("names", sorted(linked))

    def source_sizes(self) -> set[int]:
        """Return the size of each source that the part has an entry for, and the view has not."""
        names = set(glob.glob("??/*", root_dir=self._data_path)) - self.names()
        return {int(name.rpartition("-")[2]) for name in filter(_ENTRY_NAME.fullmatch, names)}


def _is_intact(folder_fd: int, name: str, content: bytes | None) -> bool:
    """Return whether something in a hook's folder is as we made it."""
    with contextlib.suppress(OSError):
        if name == "__pycache__":
            return os.readlink(name, dir_fd=folder_fd) == HOOK_PYCACHE
        if content is not None:
            with tree.open_file(folder_fd, name) as file:
                is_readable = os.fstat(file.fileno()).st_mode & 0o044 == 0o044
                return is_readable and file.read(len(content) + 1) == content
    return False


def forget_matches(part_path: str) -> None:
    """Have each build's files compared again, since entries have arrived from elsewhere."""
    for path in glob.glob(f"{glob.escape(part_path)}/builds/*/matched"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def set_view_modes(top: str, mode: int) -> None:
    """Set the mode of the folders of every view in the parts that a folder holds."""
    for folder in glob.glob(f"{glob.escape(top)}/*/builds/*/entries"):
        _set_modes(folder, mode)


def _set_modes(entries_folder: str, mode: int) -> None:
    for name in [*(f"{number:02x}" for number in range(256)), ""]:
        with contextlib.suppress(FileNotFoundError):
            os.chmod(os.path.join(entries_folder, name), mode)


def _drop_old_views(builds_folder: str) -> None:
    """Remove all but the last used views. A container that still has one only misses."""
    misses_folders = glob.glob(f"{glob.escape(builds_folder)}/*/misses")
    with contextlib.suppress(OSError):
        misses_folders.sort(key=os.path.getmtime)
        for view in map(os.path.dirname, misses_folders[:-_KEPT_VIEWS]):
            _set_modes(os.path.join(view, "entries"), 0o700)
            tree.remove(view)


def take_misses(folder: str) -> list[str]:
    """Return the paths that are listed in a folder, and empty the lists. They are only hints."""
    paths: list[str] = []
    with contextlib.suppress(FileNotFoundError), tree.folder(folder) as fd:
        for name in os.listdir(fd):
            with contextlib.suppress(OSError), tree.open_file(fd, name) as file:
                os.unlink(name, dir_fd=fd)
                paths += os.fsdecode(file.read(_MAX_LIST_BYTES)).split("\0")
    return [path for path in paths if path.startswith("/") and path.endswith(".py")]
