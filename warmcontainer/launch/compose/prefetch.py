"""Ask the engine about a project while Compose is still reading it.

The project's name is not known until then, so the name that the line had last time is used.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from warmcontainer.engine.client import Engine
from warmcontainer.errors import EngineError, StoreError
from warmcontainer.launch.compose.line import ComposeLine
from warmcontainer.planner.facts import Image
from warmcontainer.planner.keys import digest
from warmcontainer.store.root import Store

Row = Mapping[str, Any]
"""A container, as the engine lists it."""


class Prefetched(NamedTuple):
    """A project's containers, stopped ones too, and some of the images that they name."""

    containers: list[Row]
    images: dict[str, Image | None]


class Prefetch:
    """Fetches the containers and the images that the line had last time, side by side."""

    def __init__(self, line: ComposeLine, engine: Engine) -> None:
        self._engine = engine
        self._memo_key = f"project-{digest([os.getcwd(), line.options])}"
        self._containers: dict[str, list[Row]] = {}
        self._images: dict[str, Image | None] = {}
        self._threads: list[threading.Thread] = []
        self._last_time: object = None
        with contextlib.suppress(StoreError):
            self._last_time = Store.locate().recall(self._memo_key)
        match self._last_time:
            case {"name": str(name), "images": list(references)}:
                self._start(self._fetch_containers, [name])
                self._start(self._fetch_image, references)

    def result(self, name: str) -> Prefetched:
        """Return the project's containers and images. What was not foreseen is fetched now."""
        for thread in self._threads:
            thread.join()
        if name not in self._containers:
            self._fetch_containers(name)
        rows = self._containers[name]
        this_time = {"name": name, "images": sorted({row["Image"] for row in rows})}
        if rows and this_time != self._last_time:
            with contextlib.suppress(StoreError):
                store = Store.locate()
                if store.check():  # A project without caches must not create a store.
                    store.remember(self._memo_key, this_time)
        return Prefetched(rows, self._images)

    def _start(self, fetch: Callable[[str], None], names: list[str]) -> None:
        def fetch_all() -> None:
            # What is missing is asked for again, and the error is reported then.
            with contextlib.suppress(EngineError, OSError):
                for name in names:
                    fetch(name)

        self._threads.append(threading.Thread(target=fetch_all, daemon=True))
        self._threads[-1].start()

    def _fetch_containers(self, name: str) -> None:
        label = f"com.docker.compose.project={name}"
        self._containers[name] = [*self._engine.containers(label, stopped_too=True)]

    def _fetch_image(self, reference: str) -> None:
        self._images[reference] = self._engine.image(reference)
