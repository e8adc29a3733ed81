"""Look at a few paths in an image, and copy folders out of it, without starting it."""

import contextlib
import os
import posixpath
import shutil
import tarfile
from collections.abc import Iterator, Mapping

from warmcontainer.engine.client import Engine
from warmcontainer.errors import EngineError
from warmcontainer.planner.facts import DRIVER_ENTRIES, FILES, NOT_A_CACHE
from warmcontainer.planner.kinds import DRIVER_MAX_BYTES
from warmcontainer.store import driver_cache
from warmcontainer.system import tree

_MAX_PASSWD_BYTES = 16 << 20


class ImageFiles:
    """`container` comes from `scratch.idle_container`."""

    def __init__(self, engine: Engine, container: str) -> None:
        self._engine = engine
        self._url = f"/containers/{container}/archive"
        self._exists = {"/": True}

    def exists(self, path: str) -> bool:
        """Asks about parents first: one missing parent answers for all the paths below it."""
        if path not in self._exists:
            self._exists[path] = self.exists(posixpath.dirname(path))
            if self._exists[path]:
                with self._engine.request("HEAD", self._url, {"path": path}) as reply:
                    self._exists[path] = reply.status == 200
        return self._exists[path]

    @contextlib.contextmanager
    def _archive(self, path: str) -> Iterator[tarfile.TarFile]:
        with self._engine.request("GET", self._url, {"path": path}, timeout_s=120) as reply:
            try:
                with tarfile.open(fileobj=reply.body, mode="r|", bufsize=1 << 16) as archive:
                    yield archive
            except tarfile.TarError as error:
                raise EngineError(
                    f"the engine could not read {path} from the image",
                    fix="check that the engine is running, then try again",
                ) from error

    def passwd(self) -> str:
        if self.exists("/etc/passwd"):
            with self._archive("/etc/passwd") as archive:
                member = archive.next()
                if member and member.isfile() and (file := archive.extractfile(member)):
                    return file.read(_MAX_PASSWD_BYTES).decode(errors="replace")
        return ""

    def survey(self, paths: Mapping[str, bool]) -> dict[str, str]:
        """`Facts.shipped` for the result of `plan.paths_to_probe`."""
        found = {p: self._classify(p, whole) for p, whole in paths.items() if self.exists(p)}
        return {path: holds for path, holds in found.items() if holds}

    def _classify(self, path: str, whole: bool) -> str:
        holds, total_bytes = "", 0
        with self._archive(path) as archive:
            for member in archive:
                below = member.name.partition("/")[2]
                total_bytes += member.size
                if member.isdir() or below == driver_cache.INDEX:
                    continue
                if not member.isfile() or not below or total_bytes > DRIVER_MAX_BYTES:
                    return NOT_A_CACHE
                is_entry = driver_cache.ENTRY_PATH.fullmatch(below)
                holds = DRIVER_ENTRIES if is_entry and holds != FILES else FILES
                if not whole:
                    break
        return holds

    def copy_folder(self, path: str, target_fd: int, workspace: str) -> None:
        """Add the folder's regular files, with their mtimes, where the target lacks them."""
        temporary = os.path.join(workspace, "copy")
        with self._archive(path) as archive:
            for member in archive:
                below = member.name.partition("/")[2]
                if member.isdir():
                    with tree.folder(target_fd, below, create=True):
                        continue
                source = archive.extractfile(member) if member.isfile() and below else None
                if source is None or tree.exists(target_fd, below):
                    continue
                with open(temporary, "wb") as file:
                    shutil.copyfileobj(source, file, 1 << 20)
                os.chmod(temporary, 0o777 if member.mode & 0o111 else 0o666)
                os.utime(temporary, (member.mtime, member.mtime))
                tree.move_in(temporary, target_fd, below)
