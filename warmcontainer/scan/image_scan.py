"""Find the CUDA code in an image, and copy libraries out of it, without starting it."""

import contextlib
import functools
import os
import tarfile
from collections.abc import Callable, Iterator, Sequence

from warmcontainer.cuda import inventory as stored
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.engine.client import Engine
from warmcontainer.engine.scratch import idle_container, scratch
from warmcontainer.errors import EngineError, StoreError
from warmcontainer.scan import tar_scan
from warmcontainer.store.root import Store
from warmcontainer.text.printable import printable

_CHUNK_BYTES = 1 << 17
_SILENCE_TIMEOUT_S = 300


def remembered_scan(store: Store, image_id: str) -> Inventory | None:
    return stored.from_json(store.recall(f"inventory-{image_id}"))


def scan_image(
    engine: Engine,
    store: Store,
    image_id: str,
    on_progress: Callable[[int], None] | None = None,
) -> Inventory:
    """Each image ID is scanned once. `on_progress` gets the number of bytes read so far."""
    inventory = remembered_scan(store, image_id)
    if inventory is None:
        with (
            scratch(store) as space,
            idle_container(engine, store, image_id) as container,
            _download(engine, f"/containers/{container}/export", space.path) as chunks,
            open(os.path.join(space.path, "spool"), "w+b") as spool,
        ):
            inventory = tar_scan.scan_tar(chunks, spool, on_progress or (lambda _: None))
        store.remember(f"inventory-{image_id}", stored.to_json(inventory))
    # `run` reads this on every start, and has no time for the whole inventory.
    store.remember(f"summary-{image_id}", [inventory.frameworks, inventory.old_math])
    return inventory


def copy_out(
    engine: Engine, store: Store, image_id: str, paths: Sequence[str], folder: str
) -> dict[str, str]:
    """Copy libraries of the image's inventory into `folder`. Returns each one's local path."""
    # Numbered, so that a name in the image never chooses a place on the host.
    copies = {path: os.path.join(folder, f"library-{n}") for n, path in enumerate(paths)}
    if not copies:
        return copies
    with idle_container(engine, store, image_id) as container:
        for path, copy in copies.items():
            with _download(engine, f"/containers/{container}/archive", folder, path) as chunks:
                stream = tar_scan.Stream(chunks)
                member = next(tar_scan.members(stream), None)
                if member is None or not member.isreg():
                    raise tarfile.ReadError(f"{printable(path)} is not a file")
                with open(copy, "wb") as file:
                    file.writelines(stream.pieces(member.size))
    return copies


@contextlib.contextmanager
def _download(engine: Engine, url: str, folder: str, path: str = "") -> Iterator[Iterator[bytes]]:
    """A tar stream. Errors in reading it, or in writing it to `folder`, come out explained."""
    what = printable(path) or "the image's files"
    try:
        query = {"path": path} if path else None
        with engine.request("GET", url, query, timeout_s=_SILENCE_TIMEOUT_S) as reply:
            if reply.status != 200:
                raise tarfile.ReadError(printable(reply.body.read(300).decode(errors="replace")))
            yield iter(functools.partial(reply.body.read, _CHUNK_BYTES), b"")
    except tarfile.TarError as error:
        raise EngineError(
            f"the container engine could not send {what}: {error}",
            fix="check that it is running and has disk space, then try again",
        ) from error
    except OSError as error:
        raise StoreError(
            f"cannot hold a library of the image in {folder}: {error.strerror}",
            fix="free as much space as its largest library takes, or move WARMCONTAINER_HOME",
        ) from error
