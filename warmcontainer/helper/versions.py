"""Read a snapshot of any version as one of today's."""

import os
from collections.abc import Iterable

from warmcontainer.helper import codec, format_1
from warmcontainer.helper.format import (
    CONTENTS,
    PROOF,
    RECORD,
    VERSION,
    Contents,
    Proof,
    Record,
    read,
    read_json,
)


class Unreadable(ValueError):
    """A folder's record is damaged, or is of a newer version."""

    def __init__(self, is_newer: bool = False) -> None:
        super().__init__("a newer release made it" if is_newer else "its record is damaged")
        self.is_newer = is_newer


def read_record(folder: str) -> Record:
    """Return a snapshot's record. Raises OSError or Unreadable."""
    try:
        data = read_json(folder, RECORD)
        if data["format"] == 1:
            return format_1.record(data)
        if data["format"] <= VERSION:
            return codec.decode(Record, data)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Unreadable from error
    raise Unreadable(is_newer=True)


def read_for_restore(folder: str, own_folders: Iterable[str]) -> tuple[Contents, Proof]:
    """Return a snapshot's contents, and its proof if it has had that."""
    names = os.listdir(folder)
    if CONTENTS not in names:
        return format_1.contents(folder, own_folders)
    proof = read(folder, PROOF, Proof) if PROOF in names else Proof()
    return read(folder, CONTENTS, Contents), proof
