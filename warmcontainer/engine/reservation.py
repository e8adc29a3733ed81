"""A helper container that is created before the user's, for a background process to use later.

`docker ps --latest` names the container that was created last, and scripts rely on that. So a
background process creates none, and its reserved one goes as soon as the user's has gone.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warmcontainer.engine import cache_users, scratch
from warmcontainer.engine.client import Engine
from warmcontainer.engine.scratch import Scratch
from warmcontainer.errors import EngineError
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import processes
from warmcontainer.text.enums import TextEnum


class Lifetime(TextEnum):
    """When the user's container comes and goes."""

    UNTIL_REMOVED = "until-removed"
    UNTIL_EXIT = "until-exit"
    """It has `--rm`."""
    UNKNOWN = "unknown"
    """The caller of the Python API creates it, after the command has ended."""


class Reservation(NamedTuple):
    """A reserved container. It crosses to the background process as JSON."""

    token: str
    """Names the scratch space that it belongs to."""
    container: str
    lifetime: Lifetime


@contextlib.contextmanager
def reserving(
    engine: Engine, cache: CacheFolder, create: Callable[[Scratch], str], lifetime: Lifetime
) -> Iterator[tuple[Reservation, int]]:
    """Have `create` make a container. Yield it, and a descriptor to give the background process.

    Once nobody holds that descriptor, the next command removes the container.
    """
    space, lock_fd = scratch.for_another_process(cache.store)
    try:
        token = space.labels[scratch.LABEL]
        yield Reservation(token, create(space), lifetime), lock_fd
    finally:
        os.close(lock_fd)


@contextlib.contextmanager
def taken_over(
    engine: Engine, cache: CacheFolder, reservation: Reservation
) -> Iterator[threading.Event]:
    """In the background process, remove the container after the block, or when it is in the way.

    The event is set in the second case. An error of the engine's then ends the block quietly.
    """
    is_dropped = threading.Event()

    def drop() -> None:
        with contextlib.suppress(EngineError):
            _await_users_removal(engine, cache, reservation)
            is_dropped.set()
            engine.remove_container(reservation.container)

    threading.Thread(target=drop, daemon=True).start()
    try:
        yield is_dropped
    except EngineError:
        if not is_dropped.is_set():
            raise
    finally:
        scratch.clear(cache.store, engine, reservation.token)


def _await_users_removal(engine: Engine, cache: CacheFolder, reservation: Reservation) -> None:
    """Wait until the user has had a later container on the cache, and has none any more."""
    query = {"filters": json.dumps({"type": ["container"]})}
    with engine.request("GET", "/events", query, timeout_s=None) as events:
        has_had_one = False
        while True:
            if reservation.lifetime != Lifetime.UNKNOWN and processes.is_released():
                has_had_one = True  # Or else it never will.
            if _has_later_container(engine, cache, reservation):
                has_had_one = True
            elif has_had_one:
                return
            # Wait for the next event. Those of health checks are many, and change nothing.
            if not any(b'"exec_' not in line for line in events.body):
                return


def _has_later_container(engine: Engine, cache: CacheFolder, reservation: Reservation) -> bool:
    """Return whether a container of the user's is newer than the reserved one, and will stay."""
    gone = ["removing"]
    if reservation.lifetime == Lifetime.UNTIL_EXIT:
        gone += ["exited", "stopped"]
    for row in engine.containers(stopped_too=True):  # The newest comes first.
        if row["Id"] == reservation.container:
            break
        is_users = scratch.LABEL not in (row.get("Labels") or {})
        if is_users and row["State"] not in gone and cache_users.has_mounted(row, cache):
            return True
    return False
