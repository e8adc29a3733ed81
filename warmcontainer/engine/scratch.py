"""Temporary files and helper containers, which a later command clears if this one is killed."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warmcontainer.engine.client import Engine
from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.errors import EngineError, StoreError, WarmcontainerError
from warmcontainer.store.root import Store
from warmcontainer.system import locks, tree

LABEL = "io.warmcontainer.scratch"
_TOKEN = re.compile(r"[0-9a-f]{24}")


class ImageGone(EngineError):
    """The engine cannot make a container of an image, since it does not have it."""


class Scratch(NamedTuple):
    """One command's temporary folder and helper containers."""

    path: str
    """A private folder, on the store's filesystem if the store can be written."""
    labels: Mapping[str, str]
    """Put these on every helper container."""


@contextlib.contextmanager
def scratch(store: Store, engine: Engine | None = None) -> Iterator[Scratch]:
    """Yield a temporary folder, and remove it at the end.

    With an `engine`, containers that carry the labels are removed at the end too.
    """
    token = os.urandom(12).hex()
    with contextlib.ExitStack() as stack:
        try:
            if store.read_only:
                raise PermissionError
            path = os.path.join(store.open().scratch_path, token)
            # The lock comes first, so that a sweep never finds the folder without it.
            stack.enter_context(locks.holding(f"{path}.lock"))
            stack.callback(_clear, store, engine, token)
            os.mkdir(path, 0o700)
        except (OSError, StoreError):
            import tempfile

            path = stack.enter_context(tempfile.TemporaryDirectory(prefix="warmcontainer-"))
            stack.callback(_clear, store, engine, token)
        yield Scratch(path, {LABEL: token})


@contextlib.contextmanager
def idle_container(
    engine: Engine,
    store: Store,
    image: str,
    host_config: Mapping[str, Any] | None = None,
    *,
    has_own_command: bool = False,
) -> Iterator[str]:
    """Yield the ID of a container that is never started: the engine's way into an image's files.

    With `has_own_command` it keeps the image's command, and the engine refuses an image with none.
    """
    image, _, platform = image.partition("#")
    with scratch(store, engine) as space:
        request = {
            "Image": image,
            "Entrypoint": None if has_own_command else ["/warmcontainer-never-runs"],
            "Labels": space.labels,
            "HostConfig": {"NetworkMode": "none", **(host_config or {})},
        }
        query = {"platform": platform} if platform else {}
        created = engine.call("POST", "/containers/create", query, request, timeout_s=300)
        if created is None:
            raise ImageGone(f"the image {image} is gone", fix="pull or build it again")
        yield created["Id"]


def sweep(store: Store, engine: Engine | None) -> None:
    """Clear what killed commands left. Costs one folder listing when there is nothing."""
    if store.read_only:
        return
    with contextlib.suppress(OSError):
        for token in {name.removesuffix(".lock") for name in os.listdir(store.scratch_path)}:
            if _TOKEN.fullmatch(token):
                lock = os.path.join(store.scratch_path, f"{token}.lock")
                with contextlib.suppress(OSError), locks.holding(lock, wait=False) as abandoned:
                    if abandoned:
                        _clear(store, engine, token)


def _clear(store: Store, engine: Engine | None, token: str) -> None:
    """Remove a scratch folder and its containers.

    The lock file goes last, and only if all went well: while it is there, others try again.
    """
    path = os.path.join(store.scratch_path, token)
    with contextlib.suppress(OSError, WarmcontainerError):
        if engine is None:
            tree.remove(path)
        else:
            try:
                for container in engine.containers(f"{LABEL}={token}", stopped_too=True):
                    engine.remove_container(container["Id"])
            finally:
                reclaiming(engine, store, path, lambda: tree.remove(path))
        os.unlink(f"{path}.lock")
