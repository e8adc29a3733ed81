"""What an image has on the way to, and at, the place where a cache is to be added."""

import base64
import contextlib
import json
import posixpath
from collections.abc import Iterator

from warmcontainer.binary.tar import FILE, FOLDER, Member, Reader, chunks_of
from warmcontainer.engine.client import Engine
from warmcontainer.errors import EngineError, InputError, Refused
from warmcontainer.planner.container import clean_path
from warmcontainer.transfer.layer_writer import Place

_MAX_LINKS = 40
_TIMEOUT_S = 120


@contextlib.contextmanager
def folder_stream(engine: Engine, container: str, path: str) -> Iterator[Reader | None]:
    """`path` and all below it, named from its last step down. None if it does not exist."""
    url = f"/containers/{container}/archive"
    with engine.request("GET", url, {"path": path}, timeout_s=_TIMEOUT_S) as reply:
        if reply.status not in (200, 404):
            raise _unreadable(path)
        yield Reader(chunks_of(reply.body)) if reply.status == 200 else None


def survey(engine: Engine, container: str, path: str) -> Place:
    """Links are resolved, because a layer would put a folder in their place."""
    try:
        real, parents = _resolve(engine, container, path)
        with folder_stream(engine, container, real) as reader:
            files = {m.path.partition("/")[2]: m for m in reader or () if m.kind == FILE}
    except Refused as error:
        raise _unreadable(path) from error
    return Place(real, parents, files)


def _resolve(engine: Engine, container: str, path: str) -> tuple[str, dict[str, Member]]:
    real, steps, links = "/", path.split("/"), 0
    folders: dict[str, Member] = {}
    while steps:
        step = clean_path(steps.pop(0), real)
        if step == "/" or step in folders:
            real = step
            continue
        if links < _MAX_LINKS and (target := _link_target(engine, container, step)):
            real, steps, links = "/", [*target.split("/"), *steps], links + 1
            continue
        with folder_stream(engine, container, step) as reader:
            member = next(iter(reader), None) if reader else None
        if member is None:
            return clean_path(posixpath.join(step, *steps)), folders
        if member.kind != FOLDER:
            raise InputError(
                f"the cache belongs at {path}, but {step} is not a folder in the image",
                fix="remove it from the image, or point the cache's variable elsewhere",
            )
        real, folders[step] = step, member._replace(mode=member.mode & 0o7777)
    return real, folders


def _link_target(engine: Engine, container: str, path: str) -> str:
    """Empty if `path` is no link. An archive need not show one: an engine may follow it."""
    with engine.request("HEAD", f"/containers/{container}/archive", {"path": path}) as reply:
        described = reply.headers.get("x-docker-container-path-stat")
    status = json.loads(base64.urlsafe_b64decode(described)) if described else {}
    target = clean_path(status.get("linkTarget") or path, posixpath.dirname(path))
    return "" if target == path else target


def _unreadable(path: str) -> EngineError:
    return EngineError(
        f"the engine could not read {path} from the image",
        fix="check that the engine is running, then try again",
    )
