"""`cache import`: merge an archive into the store."""

import os
from typing import BinaryIO

from warmcontainer.errors import InputError, Refused, UsageError
from warmcontainer.gpu import detect
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.text.reporter import Reporter
from warmcontainer.transfer import archive, cache_access
from warmcontainer.transfer.manifest import Manifest, misfits


def import_archive(setup: Setup, path: str, say: Reporter) -> None:
    """Check a whole archive, and only then merge it into the store.

    `path` is `-` for standard input.
    """
    store = setup.open().store
    with _input(path) as file, cache_access.unpacking(store) as incoming:
        try:
            manifest = archive.read(file.fileno(), incoming)
            if not manifest.kinds and not incoming.parts:
                say.warn("the archive is empty, since all of its cache stayed on the other host")
                return
            if not incoming.parts:
                raise Refused("holds no cache entries")
            if not manifest.has_private:
                for part in incoming.parts:
                    incoming.mark_public(part)
            cache_access.add_to(setup, incoming, CacheFolder(store, manifest.name))
        except Refused as error:
            raise InputError(
                f"nothing was imported: {'the input' if path == '-' else path} {error}",
                fix="copy it again, or make it afresh with `warmcontainer cache export`",
            ) from error
    say(f"imported {manifest.name} ({', '.join(manifest.kinds)}): {incoming.tally}")
    _say_what_does_not_fit(setup, manifest, say)


def _say_what_does_not_fit(setup: Setup, manifest: Manifest, say: Reporter) -> None:
    """Warn of each kind for which the archive has no part that fits this host."""
    machine = detect.machine(setup.store)
    fitting = {part: held for part, held in manifest.parts.items() if not misfits([part], machine)}
    served = manifest._replace(parts=fitting).kinds
    if unserved := [kind for kind in manifest.kinds if kind not in served]:
        parts = [part for part, held in manifest.parts.items() if set(held) & set(unserved)]
        say.warn(
            f"the {', '.join(unserved)} cache does not fit this host and will not be "
            f"used here: it is for {', '.join(misfits(parts, machine))}"
        )


def _input(path: str) -> BinaryIO:
    """Open the archive's file or standard input."""
    if path == "-" and os.isatty(0):
        raise UsageError(
            "standard input is a terminal", fix="pipe the archive in, or name its file"
        )
    try:
        return open(os.dup(0) if path == "-" else path, "rb")
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}", fix="check the path and its permissions"
        ) from error
