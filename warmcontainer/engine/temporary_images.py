"""Images that are in the engine only on their way to or from a registry.

A label would mark them as ours, but would also change their digest. So each has a note in the
store, by which a later command removes what a killed one left.
"""

import contextlib
import glob
import os
import socket
import time
from collections.abc import Callable, Iterator

from warmcontainer.engine.client import Engine
from warmcontainer.errors import StoreError, WarmcontainerError
from warmcontainer.planner.keys import digest
from warmcontainer.store.root import Store
from warmcontainer.system.small_files import read_json, write_json

_FOLDER = "passing-images"


Borrow = Callable[[str], None]
"""Call it with an image's name before that comes into the engine."""


class Borrower:
    """Brings the images of one repository into the engine for a while."""

    def __init__(self, engine: Engine, store: Store, repository: str, wait_s: float) -> None:
        self._engine, self._store = engine, store
        self._repository, self._wait_s = repository, wait_s
        self._open_blocks: list[set[str]] = []

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[Borrow]:
        """Have the repository's names to ourselves, and remove what was borrowed after the block.

        An image that the user had before stays. Blocks may nest, and then an image stays until the
        block that first borrowed it ends.
        """
        borrowed: set[str] = set()

        def borrow(reference: str) -> None:
            if not any(reference in block for block in self._open_blocks):
                borrowed.add(reference)
                stack.callback(_clear, self._engine, self._write_note(reference))

        with contextlib.ExitStack() as stack:
            if not self._open_blocks:
                stack.enter_context(_turn(self._engine, self._repository, self._wait_s))
            self._open_blocks.append(borrowed)
            stack.callback(self._open_blocks.pop)
            yield borrow

    def _write_note(self, reference: str) -> str:
        """Note an image for removal unless the engine has it already. Return the note's path."""
        note = [self._engine.endpoint.url, reference, self._repository]
        path = os.path.join(self._store.root, _FOLDER, digest(note[:2]))
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        if self._engine.image(reference) is None:
            write_json(path, note)
        return path


def sweep(engine: Engine, store: Store) -> None:
    """Remove the images that killed commands left."""
    if store.read_only:
        return
    for path in glob.glob(os.path.join(glob.escape(store.root), _FOLDER, "[0-9a-f]" * 16)):
        note = read_json(path)
        repository = str(note[-1]) if isinstance(note, list) and note else ""
        with contextlib.suppress(StoreError), _turn(engine, repository, 0):
            _clear(engine, path)


@contextlib.contextmanager
def _turn(engine: Engine, repository: str, wait_s: float) -> Iterator[None]:
    """Keep every other store and user of this host off the repository's names in the engine.

    The lock is the name of an abstract socket, since stores have no folder in common.
    """
    deadline = time.monotonic() + wait_s
    engine_name = os.path.realpath(engine.endpoint.socket_path or "/")
    with socket.socket(socket.AF_UNIX) as lock:
        while True:
            try:
                lock.bind(f"\0warmcontainer-{digest([engine_name, repository])}")
                break
            except OSError as error:
                if time.monotonic() >= deadline:
                    problem = f"another command is moving images of {repository}"
                    raise StoreError(problem, fix="try again when it has ended") from error
                time.sleep(0.05)
        yield


def _clear(engine: Engine, path: str) -> None:
    """Remove the image that a note names, and then the note."""
    with contextlib.suppress(OSError, WarmcontainerError):
        match read_json(path):
            case [url, *_] if url != engine.endpoint.url:
                return
            case [_, str(reference), *_]:
                engine.call("DELETE", f"/images/{reference}", timeout_s=300)
        os.unlink(path)
