"""How a background process learns of the user's container."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from warmcontainer.engine import cache_users
from warmcontainer.engine.client import Engine
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import processes

_POLL_S = 0.25
_AWAIT_START_S = 60
_T = TypeVar("_T")


def await_start(
    find: Callable[[], _T], is_dropped: threading.Event | None = None, poll_s: float = _POLL_S
) -> _T | None:
    """Return the first true answer of `find`. Give up a minute after the command has ended."""
    awaited_at, is_dropped = time.monotonic(), is_dropped or threading.Event()
    while not (found := find()):
        if not processes.is_released():  # Compose may be waiting for another service.
            awaited_at = time.monotonic()
        if time.monotonic() - awaited_at > _AWAIT_START_S or is_dropped.wait(poll_s):
            return None
    return found


class Containers:
    """Those that run on one cache."""

    def __init__(self, engine: Engine, cache: CacheFolder) -> None:
        self._engine, self._cache, self._asked_at = engine, cache, -_POLL_S

    def are_running(self) -> bool:
        self._asked_at = time.monotonic()
        return cache_users.of_engine(self._engine).are_running_on(self._cache)

    def have_ended(self) -> bool:
        """Return whether they and the command have. The engine is asked only now and then."""
        if not processes.is_released() or time.monotonic() - self._asked_at < _POLL_S:
            return False
        return not self.are_running()
