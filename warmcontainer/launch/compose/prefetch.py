"""Ask the engine about a project while Compose is still reading it.

The project's name is not known until then, so the name that the line had last time is used.
"""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmcontainer.engine.client import Engine
from warmcontainer.errors import StoreError
from warmcontainer.launch.compose.line import ComposeLine
from warmcontainer.planner.facts import Image
from warmcontainer.planner.keys import digest
from warmcontainer.store.root import Store

Row = Mapping[str, Any]
"""A container, as the engine lists it."""


class Prefetched(NamedTuple):
    """A project's containers, stopped ones too, and the images that they name."""

    project_name: str
    containers: list[Row]
    images: dict[str, Image | None]


def guess(line: ComposeLine, engine: Engine) -> Prefetched | None:
    """Fetch for the project that the line named last time, if it has run before."""
    with contextlib.suppress(StoreError):
        name = Store.locate().recall(_memo_key(line))
        if isinstance(name, str):
            return _fetch(engine, name)
    return None


def confirm(line: ComposeLine, engine: Engine, name: str, guessed: Prefetched | None) -> Prefetched:
    """Return what was fetched if the guess was right. Otherwise fetch for the real name."""
    if guessed and guessed.project_name == name:
        return guessed
    fetched = _fetch(engine, name)
    if fetched.containers:
        with contextlib.suppress(StoreError):
            store = Store.locate()
            if store.check():  # A project without caches must not create a store.
                store.remember(_memo_key(line), name)
    return fetched


def _fetch(engine: Engine, name: str) -> Prefetched:
    rows: list[Row] = [*engine.containers(f"com.docker.compose.project={name}", stopped_too=True)]
    references = {row["Image"] for row in rows}
    return Prefetched(name, rows, {reference: engine.image(reference) for reference in references})


def _memo_key(line: ComposeLine) -> str:
    return f"project-{digest([os.getcwd(), line.options])}"
