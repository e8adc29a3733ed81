"""The folders beside the entries of a bytecode part: the hook, and the misses that it lists."""

import contextlib
import os

from warmcontainer.planner.records import HOOK_PYCACHE
from warmcontainer.store.root import write_atomically
from warmcontainer.system import tree
from warmcontainer.text.templates import built_in_folder

HOOK_TEMPLATE = os.path.join(built_in_folder(), "bytecode_hook.py")
HOOK_FILE = "__init__.py"
_MAX_LIST_BYTES = 16 << 20


def hook_folder(part_path: str) -> str:
    return os.path.join(part_path, "hook")


def misses_folder(part_path: str) -> str:
    return os.path.join(part_path, "misses")


def hook_source() -> bytes:
    with open(HOOK_TEMPLATE, "rb") as file:
        return file.read()


def prepare(part_path: str) -> None:
    """Make both folders, and bring the hook up to date. Call it with the part held."""
    folder, source = hook_folder(part_path), hook_source()
    with tree.folder(part_path, "misses", create=True) as fd:
        if os.fstat(fd).st_mode & 0o777 != 0o777:
            tree.open_to_all(fd)
    with contextlib.suppress(OSError), open(os.path.join(folder, HOOK_FILE), "rb") as file:
        if file.read() == source:
            return
    os.makedirs(folder, exist_ok=True)
    os.chmod(folder, 0o755)
    with contextlib.suppress(FileExistsError):
        os.symlink(HOOK_PYCACHE, os.path.join(folder, "__pycache__"))
    write_atomically(os.path.join(folder, HOOK_FILE), source, 0o644)


def take_misses(folder: str) -> set[str]:
    """Return the paths that are listed in a folder, and empty the lists. They are only hints."""
    paths: set[str] = set()
    with contextlib.suppress(FileNotFoundError), tree.folder(folder) as fd:
        for name in os.listdir(fd):
            with contextlib.suppress(OSError), tree.open_file(fd, name) as file:
                os.unlink(name, dir_fd=fd)
                paths.update(os.fsdecode(file.read(_MAX_LIST_BYTES)).split("\0"))
    return {path for path in paths if path.startswith("/") and path.endswith(".py")}
