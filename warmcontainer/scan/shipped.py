"""What an image has at the places of caches, and its accounts."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Mapping

from warmcontainer.binary.tar import FILE, FOLDER
from warmcontainer.cuda.library_choice import DEFAULT_PATH
from warmcontainer.engine.image_files import ImageFiles
from warmcontainer.planner.container import clean_path
from warmcontainer.planner.facts import Shipped
from warmcontainer.planner.keys import digest
from warmcontainer.planner.kinds import DRIVER_MAX_BYTES
from warmcontainer.store import driver_cache
from warmcontainer.system import tree

_NEWEST_PYTHON_MINOR, _OLDEST_PYTHON_MINOR = 19, 8
_MAX_TEXT_BYTES = 16 << 20
_C_LIBRARIES = (f"/lib/{os.uname().machine}-linux-gnu/libc.so.6", "/lib64/libc.so.6")


def passwd(files: ImageFiles) -> str:
    """Return the text of the image's /etc/passwd."""
    return _text_of(files, "/etc/passwd")


def _text_of(files: ImageFiles, path: str) -> str:
    """Return the text of a small file, or nothing if it is missing."""
    if files.exists(path):
        with files.archive(path) as reader:
            for _ in reader:
                return reader.read(_MAX_TEXT_BYTES).decode(errors="replace")
    return ""


def python(files: ImageFiles, env: Mapping[str, str]) -> str:
    """Return a name for the image's Python and C library, for which Triton builds its helpers."""
    for _, real in _interpreters(files, env):
        sizes = [files.size_bytes(path) for path in (real, *_C_LIBRARIES)]
        version = re.search(r"python([\d.]*)$", real)
        return f"python{version[1] if version else ''}-{digest(sizes)[:8]}"
    return ""


def place_for_hook(files: ImageFiles, env: Mapping[str, str]) -> tuple[str, str]:
    """Return the first Python on PATH, and the `sitecustomize` folder of its standard library.

    Both are empty if there is no Python 3.8 or later, or if the image has files in that folder.
    """
    for path, real in _interpreters(files, env):
        # A virtual environment may have a copy of its Python, and names the original's folder.
        config = _text_of(files, clean_path("../../pyvenv.cfg", path))
        home = re.search(r"(?m)^home *= *(/.*?)\s*$", config)
        prefix = clean_path("..", home[1] if home else posixpath.dirname(real))
        version = re.search(r"python3\.(\d+)$", real) or re.search(r"version\w* = 3\.(\d+)", config)
        minors = [int(version[1])] if version else range(_NEWEST_PYTHON_MINOR, 0, -1)
        for folder, minor in itertools.product(("lib", "lib64"), minors):
            if minor >= _OLDEST_PYTHON_MINOR:
                library = files.real_path(clean_path(f"{folder}/python3.{minor}", prefix))
                if library and files.exists(f"{library}/os.py"):
                    hook = f"{library}/sitecustomize"
                    return ("", "") if survey(files, hook, False)[1] else (path, hook)
    return "", ""


def _interpreters(files: ImageFiles, env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each `python3` on PATH and then each `python`, with where its links lead."""
    folders = env.get("PATH", DEFAULT_PATH).split(":")
    for name, folder in itertools.product(("python3", "python"), folders):
        path = clean_path(name, folder)
        if (real := files.real_path(path)) and files.exists(real):
            yield path, real


def survey(files: ImageFiles, path: str, whole: bool) -> list[str]:
    """Return where a path of `places.paths_to_probe` leads, and what it holds."""
    real = files.real_path(path)
    return [real, _classify(files, real, whole) if real and files.exists(real) else ""]


def _classify(files: ImageFiles, path: str, whole: bool) -> str:
    """Return the `Shipped` value for the image's files below a path, or "" if there are none.

    With `whole` every file is looked at. Otherwise the first one decides.
    """
    holds, total_bytes = "", 0
    with files.archive(path) as reader:
        for member in reader:
            below = member.path.partition("/")[2]
            total_bytes += member.size_bytes
            if member.kind == FOLDER or below == driver_cache.INDEX:
                continue
            if member.kind != FILE or not below or total_bytes > DRIVER_MAX_BYTES:
                return Shipped.NOT_A_CACHE
            is_entry = driver_cache.ENTRY_PATH.fullmatch(below)
            holds = Shipped.DRIVER_ENTRIES if is_entry and holds != Shipped.FILES else Shipped.FILES
            if not whole:
                break
    return holds


def copy_folder(files: ImageFiles, path: str, target_fd: int, workspace: str) -> None:
    """Add the folder's regular files, with their mtimes, where the target lacks them."""
    temporary = os.path.join(workspace, "copy")
    if not files.exists(path):
        return
    with files.archive(path) as reader:
        for member in reader:
            below = member.path.partition("/")[2]
            if member.kind == FOLDER:
                with tree.folder(target_fd, below, create=True):
                    continue
            if member.kind == FILE and below and not tree.exists(target_fd, below):
                with open(temporary, "wb") as file:
                    file.writelines(reader.content())
                os.chmod(temporary, 0o777 if member.mode & 0o111 else 0o666)
                os.utime(temporary, ns=(member.mtime_ns, member.mtime_ns))
                tree.move_in(temporary, target_fd, below)
