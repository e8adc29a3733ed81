"""Read an image's files without starting it."""

import base64
import contextlib
import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from warmcontainer.binary.tar import Reader, Unreadable, chunks_of
from warmcontainer.engine.client import Engine
from warmcontainer.engine.scratch import idle_container
from warmcontainer.errors import EngineError
from warmcontainer.planner.container import clean_path
from warmcontainer.store.root import Store
from warmcontainer.text.printable import printable

_SILENCE_TIMEOUT_S = 300
_TYPE_BITS = 0x8F280000  # Go's ModeType
_MAX_LINKS, _IS_FOLDER = 40, 1 << 31


@contextlib.contextmanager
def files_of(
    engine: Engine,
    store: Store,
    image_id: str,
    host_config: Mapping[str, Any] | None = None,
    *,
    reserved: str = "",
) -> Iterator["ImageFiles"]:
    """Open an image's files, through a container that never starts: `reserved`, or a new one."""
    with contextlib.ExitStack() as stack:
        new = idle_container(engine, store, image_id, host_config)
        yield ImageFiles(engine, reserved or stack.enter_context(new))


class ImageFiles:
    """Reads the files of one container."""

    def __init__(self, engine: Engine, container: str) -> None:
        self._engine, self._url = engine, f"/containers/{container}"
        self._found: dict[str, dict[str, Any] | None] = {"/": {}}

    def _status(self, path: str) -> dict[str, Any] | None:
        """Return the engine's description of a path, or None if it is missing.

        Asks about parents first: one missing parent answers for all the paths below it.
        """
        if path not in self._found:
            self._found[path] = None
            if self.exists(posixpath.dirname(path)):
                with self._engine.request("HEAD", f"{self._url}/archive", {"path": path}) as reply:
                    if reply.status == 200:
                        described = reply.headers.get("x-docker-container-path-stat", "")
                        self._found[path] = json.loads(base64.urlsafe_b64decode(described) or "{}")
        return self._found[path]

    def exists(self, path: str) -> bool:
        return self._status(path) is not None

    def size_bytes(self, path: str) -> int:
        return int((self._status(self.real_path(path) or "/") or {}).get("size", 0))

    def is_filled_file(self, path: str) -> bool:
        """Return whether `path` is a regular file that is not empty."""
        status = self._status(path) or {}
        return bool(status.get("size")) and not status.get("mode", 0) & _TYPE_BITS

    def link_target(self, path: str) -> str:
        """Return where a link leads, or nothing if `path` is no link."""
        target = (self._status(path) or {}).get("linkTarget") or path
        return "" if (target := clean_path(target, posixpath.dirname(path))) == path else target

    def real_path(self, path: str) -> str:
        """Return the path with its links followed, or nothing if it lies below a file."""
        real, steps, links = "/", path.split("/"), 0
        while steps:
            step = clean_path(steps.pop(0), real)
            if not self.exists(step):
                return clean_path(posixpath.join(step, *steps))
            if links < _MAX_LINKS and (target := self.link_target(step)):
                real, steps, links = "/", [*target.split("/"), *steps], links + 1
            elif steps and not (self._status(step) or {}).get("mode", _IS_FOLDER) & _IS_FOLDER:
                return ""
            else:
                real = step
        return real

    def let_go(self) -> None:
        """Remove the container, which keeps `docker rmi` off its image. An open export goes on."""
        self._engine.remove_container(self._url.rpartition("/")[2])

    @contextlib.contextmanager
    def archive(self, path: str = "") -> Iterator[Reader]:
        """Yield a tar of `path`, named from its last step down.

        By default it is the whole image.
        """
        url, query = ("archive", {"path": path}) if path else ("export", None)
        with self._engine.request(
            "GET", f"{self._url}/{url}", query, None, _SILENCE_TIMEOUT_S
        ) as reply:
            try:
                if reply.status != 200:
                    raise Unreadable(
                        f"was refused: {reply.body.read(300).decode(errors='replace')}"
                    )
                yield Reader(chunks_of(reply.body))
            except Unreadable as error:
                raise EngineError(
                    printable(
                        f"the engine could not send {path or 'the image'}: it {error}".strip()
                    ),
                    fix="check that it is running and has disk space, then try again",
                ) from error
