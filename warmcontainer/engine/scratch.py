"""Temporary files and helper containers, which a later command clears if this one is killed."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warmcontainer.engine.calls import Calls
from warmcontainer.engine.reclaim import WANTED_PREFIX, reclaim, reclaiming
from warmcontainer.errors import StoreError, WarmcontainerError
from warmcontainer.store.root import Store
from warmcontainer.system import locks, processes, tree

LABEL = "io.warmcontainer.scratch"
_TOKEN = re.compile(r"[0-9a-f]{24}")


class Scratch(NamedTuple):
    """One command's temporary folder and helper containers."""

    path: str
    """A private folder, on the store's filesystem if the store can be written."""
    labels: Mapping[str, str]
    """Put these on every helper container."""


@contextlib.contextmanager
def scratch(store: Store, engine: Calls | None = None) -> Iterator[Scratch]:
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
            stack.callback(clear, store, engine, token)
            os.mkdir(path, 0o700)
        except (OSError, StoreError):
            import tempfile

            path = stack.enter_context(tempfile.TemporaryDirectory(prefix="warmcontainer-"))
            stack.callback(clear, store, engine, token)
        yield Scratch(path, {LABEL: token})


@contextlib.contextmanager
def idle_container(
    engine: Calls,
    store: Store,
    image: str,
    host_config: Mapping[str, Any] | None = None,
    *,
    has_own_command: bool = False,
) -> Iterator[str]:
    """Yield the ID of a container that is never started: the engine's way into an image's files.

    With `has_own_command` it keeps the image's command, and the engine refuses an image with none.
    """
    with scratch(store, engine) as space:
        config = {"Entrypoint": None} if has_own_command else {}
        yield create_helper(engine, space, image, config, host_config)


def create_helper(
    engine: Calls,
    space: Scratch,
    image: str,
    config: Mapping[str, Any] | None = None,
    host_config: Mapping[str, Any] | None = None,
) -> str:
    """Create a container with no network, which is removed with `space`. Return its ID."""
    image, _, platform = image.partition("#")
    request = {
        "Image": image,
        "Entrypoint": ["/warmcontainer-never-runs"],
        "Labels": space.labels,
        **(config or {}),
        "HostConfig": {"NetworkMode": "none", **(host_config or {})},
    }
    return engine.create(request, platform)


def for_another_process(store: Store) -> tuple[Scratch, int]:
    """Make a scratch space that lasts while any process holds the descriptor that is returned.

    That process calls `clear` when it is done.
    """
    token = os.urandom(12).hex()
    path = os.path.join(store.scratch_path, token)
    lock_fd = locks.wait_for(f"{path}.lock")
    try:
        os.mkdir(path, 0o700)
        return Scratch(path, {LABEL: token}), processes.duplicate_to_give(lock_fd)
    finally:
        os.close(lock_fd)


def sweep(store: Store, engine: Calls | None) -> None:
    """Clear what killed commands left. Costs one folder listing when there is nothing."""
    if store.read_only:
        return
    with contextlib.suppress(OSError):
        for token in {name.removesuffix(".lock") for name in os.listdir(store.scratch_path)}:
            if _TOKEN.fullmatch(token):
                lock = os.path.join(store.scratch_path, f"{token}.lock")
                with contextlib.suppress(OSError), locks.holding(lock, wait=False) as abandoned:
                    if abandoned:
                        clear(store, engine, token)
            elif token.startswith(WANTED_PREFIX) and engine and not engine.is_in_background:
                _reclaim_wanted(store, engine, os.path.join(store.scratch_path, token))


def _reclaim_wanted(store: Store, engine: Calls, link: str) -> None:
    with contextlib.suppress(OSError, WarmcontainerError):
        path = os.readlink(link)
        os.unlink(link)
        if os.path.isdir(path):
            reclaim(engine, store, path)


def clear(store: Store, engine: Calls | None, token: str) -> None:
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
