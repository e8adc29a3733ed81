"""Find the CUDA code in an image, and copy libraries out of it, without starting it."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from warmcontainer.binary import tar
from warmcontainer.binary.region import Region
from warmcontainer.cuda import inventory as stored
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.engine.client import Engine
from warmcontainer.engine.image_files import ImageFiles, files_of
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import StoreError
from warmcontainer.planner.container import clean_path
from warmcontainer.scan.build_inventory import (
    START_BYTES,
    OnLibrary,
    Survey,
    ignore,
    is_worth_reading,
)
from warmcontainer.store.root import Store
from warmcontainer.store.scan_summary import ScanSummary, memo_key
from warmcontainer.system import locks

_IN_MEMORY_BYTES = 16 << 20
# The servers list plug-ins of their own, in a wheel's `vllm-1.0.dist-info` or in `vllm.egg-info`.
_ENTRY_POINTS = re.compile(
    r"/(?!(?:vllm|sglang)(?:-\d|\.egg))([^/.-]+)[^/]*-info/entry_points\.txt$"
)
_PLUGIN_GROUP = re.compile(
    rb"(?m)^\[\s*(vllm\.(general|platform)_plugins|sglang\.[\w.]*(plugins|platforms))\s*\]"
)
OnRead = Callable[[int], object]
"""Gets the number of bytes read so far."""


def scan_image(
    engine: Engine,
    store: Store,
    image_id: str,
    on_read: OnRead = ignore,
    on_library: OnLibrary = ignore,
    reserved: str = "",
    keeps_reserved: bool = False,
) -> Inventory:
    """Return an image's inventory. `reserved` is as for `files_of`, and goes unless it is kept.

    Each build is scanned once, also by containers that start together.
    """
    build = image.build if (image := engine.image(image_id)) else image_id
    key = f"inventory-{build}"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, StoreError):
            if not store.read_only:
                stack.enter_context(locks.holding(f"{store.open().memo_path(key)}.lock"))
        if (inventory := stored.from_json(store.recall(key))) is None:
            # Podman does not answer this while an export is open.
            can_let_go = engine.info(store).exports_outlive_containers and not keeps_reserved
            with (
                scratch(store) as space,
                _needing_room(space.path),
                files_of(engine, store, image_id, reserved=reserved) as files,
                files.archive() as reader,
                open(os.path.join(space.path, "spool"), "w+b") as spool,
            ):
                if can_let_go:
                    files.let_go()
                inventory = scan_tar(reader, spool, on_read, on_library)
            store.remember(key, stored.to_json(inventory))
    store.remember(memo_key(build), summary_of(inventory))
    return inventory


def summary_of(found: Inventory) -> ScanSummary:
    """Return the few facts of a scan that a plan depends on."""
    return ScanSummary(
        found.frameworks, found.miscomputing_libraries, found.server_plugin, found.lacks_bytecode
    )


def scan_tar(
    reader: tar.Reader, spool: IO[bytes], on_read: OnRead, on_library: OnLibrary = ignore
) -> Inventory:
    """Return the inventory of a filesystem's tar.

    ELF keeps its table of sections last, so a large binary waits in `spool` for its end.
    """
    survey, total_bytes, plugin = Survey(on_library), 0, ""
    for member in reader:
        path = clean_path(member.path)
        if member.kind == tar.SYMBOLIC_LINK:
            survey.add_link(path, member.link)
            continue
        survey.add_name(path)
        if member.kind == tar.HARD_LINK:
            survey.add_link(path, clean_path(member.link))
        elif path.endswith("/entry_points.txt") and (package := _ENTRY_POINTS.search(path)):
            if _PLUGIN_GROUP.search(reader.read(1 << 16)):
                plugin = package[1]
        elif member.kind == tar.FILE and is_worth_reading(start := reader.read(START_BYTES)):
            if member.size_bytes <= _IN_MEMORY_BYTES:
                survey.add_binary(path, Region.of_bytes(b"".join([start, *reader.content()])))
            else:
                spool.seek(0)
                spool.write(start)
                for piece in reader.content():
                    spool.write(piece)
                    on_read(total_bytes + spool.tell())
                spool.flush()
                held = Region(functools.partial(os.pread, spool.fileno()), 0, member.size_bytes)
                survey.add_binary(path, held)
                # The engine syncs the disk as an export ends, and would wait for these bytes.
                spool.truncate(0)
        elif member.size_bytes > _IN_MEMORY_BYTES:  # A model's weights can take a minute to pass.
            for passed_bytes in itertools.accumulate(map(len, reader.content())):
                on_read(total_bytes + passed_bytes)
        total_bytes += member.size_bytes
        on_read(total_bytes)
    return dataclasses.replace(survey.inventory(), server_plugin=plugin)


def copy_out(
    files: ImageFiles, paths: Sequence[str], folder: str, on_read: OnRead = ignore
) -> dict[str, str]:
    """Copy libraries of the image's inventory into `folder`. Returns each one's local path."""
    # Numbered, so that a name in the image never chooses a place on the host.
    copies = {path: os.path.join(folder, f"library-{n}") for n, path in enumerate(paths)}
    with _needing_room(folder):
        for path, copy in copies.items():
            with files.archive(path) as reader, open(copy, "wb") as file:
                if next(iter(reader), tar.Member("", kind=tar.FOLDER)).kind != tar.FILE:
                    raise tar.Unreadable("is not a file")
                for piece in reader.content():
                    file.write(piece)
                    on_read(file.tell())
    return copies


@contextlib.contextmanager
def _needing_room(folder: str) -> Iterator[None]:
    """Turn a failed write in the block into an error that says how much space is needed."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot hold a library of the image in {folder}: {error.strerror}",
            fix="free as much space as its largest library takes, or move WARMCONTAINER_HOME",
        ) from error
