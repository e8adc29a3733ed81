"""`cache export`: write a cache to an archive."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from warmcontainer.errors import EngineError, UsageError, WarmcontainerError
from warmcontainer.planner.keys import Part, differences, split_reference
from warmcontainer.prepare.image_facts import python_of
from warmcontainer.prepare.setup import Setup, find_cache
from warmcontainer.system import locks
from warmcontainer.text.reporter import Reporter
from warmcontainer.transfer import archive, cache_access
from warmcontainer.transfer.manifest import Manifest, can_travel


def export(setup: Setup, image: str, path: str, say: Reporter) -> None:
    """Write what may leave of a cache to an archive. `path` is `-` for standard output."""
    if path == "-" and os.isatty(1):
        raise UsageError("an archive is not text for a terminal", fix="pipe it, or give -o FILE")
    cache = find_cache(setup.open(), image)
    with cache_access.reading(setup, cache, image, say, repairable=True) as outgoing:
        stored = list(filter(None, cache.parts().values()))
        chosen = _choose(setup, image, cache.name, stored)
        parts = cache_access.filled(outgoing, chosen)
        if not parts and outgoing.withheld.summary():
            say.warn(f"the archive is empty; {cache_access.ALL_STAYED}")
            parts = {chosen[0]: ()}
        if not parts:
            fix = "fill it with `warmcontainer warm` or `run`"
            if any(part.field("engine") for part in stored):
                fix = "a remote engine's volumes cannot be exported; use the engine's own host"
            raise UsageError(f"the cache {cache.name} holds nothing to export for {image}", fix=fix)
        manifest = Manifest(cache.name, image, parts, outgoing.withheld.sends_private(parts))
        with _output(path) as output:
            archive.write(output, manifest, outgoing)
    say(f"exported {cache.name} ({', '.join(manifest.kinds)}): {outgoing.tally}")


def _choose(setup: Setup, image: str, name: str, stored: list[Part]) -> list[Part]:
    """Return the parts to export.

    A tag narrows the export to what that image can use, on whichever host.
    """
    repository, tag = split_reference(image)
    wanted: dict[str, str] = {}
    found = None
    if image != name and image.endswith(tag):
        wanted = {"tag": tag} if name == repository else {}
        with contextlib.suppress(EngineError):
            found = setup.engine.image(image)
    if found:
        wanted["image"] = found.id.removeprefix("sha256:")
    current_keys = [python_of(setup, found), found.build] if found else []

    def fits(value: str) -> bool:
        """Return whether a key's value may be this image's.

        If the image is missing, any Python may.
        """
        return not value or value in current_keys or (not found and value.startswith("python"))

    return [
        part
        for part in filter(can_travel, stored)
        if all(fits(value) for value, _ in differences(part, wanted).values())
    ]


@contextlib.contextmanager
def _output(path: str) -> Iterator[BinaryIO]:
    """Open the archive's file, pipe or standard output."""
    try:
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            with open(os.dup(1) if path == "-" else path, "wb") as stream:
                yield stream
        else:
            with _replacing(os.path.realpath(path)) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WarmcontainerError(
            f"cannot write the archive to {'standard output' if path == '-' else path}: "
            f"{error.strerror}",
            fix="check the path, its permissions and the free space",
        ) from error


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once the block succeeds.

    The temporary name is always the same, so the next export takes over a killed one's file.
    """
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name[:200]}.partial")
    fd = locks.wait_for(partial)
    with open(fd, "wb") as file:
        try:
            if not os.path.samestat(os.fstat(fd), os.lstat(partial)):
                raise OSError(0, f"{partial} is a link")
            file.truncate()
            yield file
            umask = os.umask(0)
            os.umask(umask)
            os.fchmod(fd, 0o666 & ~umask)
            os.replace(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise
