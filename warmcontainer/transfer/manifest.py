"""What an archive or a cache image says of itself. docs/transfer-formats.md has the format."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from warmcontainer.errors import InputError, Refused
from warmcontainer.planner.container import clean_path
from warmcontainer.planner.facts import Machine
from warmcontainer.planner.keys import Part, differences, machine_key
from warmcontainer.planner.kind import Scope
from warmcontainer.text.units import format_size

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 4 << 20
MAX_BYTES = 64 << 30
MAX_FILES = 1_000_000

_HOST_FIELDS = {"driver": "driver", "arch": "GPU architecture", "gpu": "GPU", "cpu": "CPU"}


class Manifest(NamedTuple):
    """The name of a cache, and the parts that an archive or image holds of it."""

    name: str
    image: str
    parts: Mapping[Part, tuple[str, ...]]
    """In their stored order, each with the kinds of cache that it holds."""
    has_private: bool = False
    """Whether it holds private entries. That is assumed of one which does not say."""
    listings: tuple[str, ...] = ()
    """The name of each layer's listing, in a cache image that has them."""
    step: tuple[str, ...] = ()
    """For an image with only new layers: the digests of the whole images before and after."""

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(kind for held in self.parts.values() for kind in held))

    def to_text(self) -> str:
        document = {
            "format": FORMAT_VERSION,
            "name": self.name,
            "image": self.image,
            "private": self.has_private,
            "drivers": sorted({part.field("driver") or "" for part in self.parts} - {""}),
            "archs": sorted({part.field("arch") or "" for part in self.parts} - {""}),
            "parts": [part.to_json() | {"kinds": held} for part, held in self.parts.items()],
        }
        document |= {name: v for name, v in (("listings", self.listings), ("step", self.step)) if v}
        return json.dumps(document, sort_keys=True)

    @classmethod
    def from_text(cls, text: str | bytes) -> "Manifest":
        """Read a manifest. Raise Refused for a damaged one, and InputError for a later format."""
        try:
            document = json.loads(text)
            version = document["format"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"this cache was written in format {version}, and this warmcontainer reads "
                    f"up to format {FORMAT_VERSION}",
                    fix="upgrade warmcontainer",
                )
            parts = {_part(row): tuple(map(_line, row["kinds"])) for row in document["parts"]}
            has_private = document.get("private") is not False
            listings, step = (tuple(map(_line, document.get(k, ()))) for k in ("listings", "step"))
            name, image = _line(document["name"]), _line(document["image"])
            manifest = cls(name, image, parts, has_private, listings, step)
            if version != FORMAT_VERSION or not manifest.name or not parts:
                raise ValueError
            if len(parts) != len(document["parts"]):
                raise ValueError
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise Refused("has a damaged manifest") from error
        return manifest


def _line(value: Any) -> str:
    """Return the value if it is one printable line. Raise ValueError if not."""
    if not isinstance(value, str) or len(value) > 4096 or not value.isprintable():
        raise ValueError
    return value


def _part(row: Any) -> Part:
    """Read one part of a manifest. Raise ValueError for one that may not travel."""
    part = Part.from_json(row)
    path = part.field("path")
    if not can_travel(part) or (path is not None and path != clean_path(path)):
        raise ValueError
    return part


def can_travel(part: Part) -> bool:
    """Return whether a part may be sent to another host.

    Downloads may be licensed or private, and a remote engine's volumes are out of reach.

    A part for one command line is of no use elsewhere.
    """
    return part.scope != Scope.DOWNLOADS and not part.field("engine") and not part.field("line")


def misfits(parts: Iterable[Part], machine: Machine) -> list[str]:
    """Return one phrase for each way in which these parts are for another host."""
    found = (
        f"{_HOST_FIELDS[field]} {theirs or 'none'} (this host has {ours or 'none'})"
        for part in parts
        for field, (theirs, ours) in differences(part, machine_key(machine)).items()
        if field in _HOST_FIELDS
    )
    return list(dict.fromkeys(found))


class Tally:
    """Counts what is being moved, and stops it at the limits."""

    def __init__(self) -> None:
        self.files = 0
        self.size_bytes = 0
        self._folders: set[int] = set()

    def add(self, path: str, size_bytes: int) -> None:
        """Count a file, and the folders that lead to it. Raise Refused beyond the limits."""
        self.files += 1
        self.size_bytes += size_bytes
        while (path := path.rpartition("/")[0]) and hash(path) not in self._folders:
            self._folders.add(hash(path))
        if self.size_bytes > MAX_BYTES:
            raise Refused(f"holds more than the limit of {format_size(MAX_BYTES)}")
        if self.files + len(self._folders) > MAX_FILES:
            raise Refused(f"holds more than the limit of {MAX_FILES:,} files and folders")

    def __str__(self) -> str:
        return (
            f"{self.files:,} file{'' if self.files == 1 else 's'}, {format_size(self.size_bytes)}"
        )
