"""Images that are in the engine only on their way to or from a registry.

A label would mark them as ours, but would also change their digest. So each has a note in the
store, locked while it is in use, by which a later command removes what a killed one left.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator

from warmcontainer.engine.client import Engine
from warmcontainer.errors import StoreError, WarmcontainerError
from warmcontainer.planner.keys import digest
from warmcontainer.store.root import Store, read_json
from warmcontainer.system import locks

_FOLDER = "passing-images"


@contextlib.contextmanager
def borrowed(engine: Engine, store: Store, reference: str, wait_s: float) -> Iterator[None]:
    """Remove the image afterwards, unless the user had one of that name before."""
    note = [engine.endpoint.url, reference]
    path = os.path.join(store.root, _FOLDER, digest(note))
    fd = _lock(path, reference, wait_s)
    try:
        if read_json(path) is None and engine.image(reference) is None:
            os.write(fd, json.dumps(note).encode())
        yield
    finally:
        _clear(engine, path)
        os.close(fd)


def sweep(engine: Engine, store: Store) -> None:
    """Remove the images that killed commands left."""
    if store.read_only:
        return
    folder = os.path.join(store.root, _FOLDER)
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError), locks.holding(path, wait=False) as abandoned:
                if abandoned:
                    _clear(engine, path)


def _lock(path: str, reference: str, wait_s: float) -> int:
    """Take an image's note, waiting at most `wait_s` for another command to finish with it."""
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline:
        if (fd := locks.acquire(path, wait=False, make_folder=True)) is not None:
            return fd
        time.sleep(0.05)
    raise StoreError(f"another command is moving {reference}", fix="try again when it has ended")


def _clear(engine: Engine, path: str) -> None:
    """Remove the image that a note names, and then the note."""
    with contextlib.suppress(OSError, WarmcontainerError):
        match read_json(path):
            case [url, _] if url != engine.endpoint.url:
                return
            case [_, str(reference)]:
                engine.call("DELETE", f"/images/{reference}", timeout_s=300)
        os.unlink(path)
