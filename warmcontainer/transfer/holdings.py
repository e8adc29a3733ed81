"""What a cache image holds, layer by layer, and our memory of the last one under each tag.

From that memory a pull knows which image it has merged already, and a push can write the same
layers again, so that only the new ones are uploaded.
"""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmcontainer.planner.keys import Part, digest
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system.small_files import read_json, write_json
from warmcontainer.transfer.cache_image import rekeyed
from warmcontainer.transfer.repository import Repository


class Group(NamedTuple):
    """The files of one layer."""

    part: Part
    """Without its user, since a pulled cache serves any."""
    files: Mapping[str, int]
    """Each path below the part's folder, with its time in the layer, in seconds."""

    @property
    def name(self) -> str:
        return digest(self.listing())

    def listing(self) -> dict[str, Any]:
        """Return the group as JSON, as its own layer lists it."""
        return {"part": self.part.to_json(), "files": dict(self.files)}

    @classmethod
    def from_listing(cls, data: Any) -> "Group":
        """Read what `listing` gave. Raise ValueError for anything else."""
        match data:
            case {"part": part, "files": dict(files)}:
                if all(isinstance(seconds, int) for seconds in files.values()):
                    return cls(Part.from_json(part), files)
        raise ValueError("a damaged listing")


class Holding(NamedTuple):
    """One image of a repository. With no digest, it stands for none."""

    digest: str = ""
    groups: tuple[Group, ...] = ()

    def names(self) -> set[tuple[str, str]]:
        """Return the scope and path of each file."""
        return {(group.part.scope, path) for group in self.groups for path in group.files}


def for_any_user(part: Part) -> Part:
    return rekeyed(part, "user", "")


def recall(cache: CacheFolder, repository: Repository, tag: str) -> Holding:
    """Return the image under this tag that the cache last merged or pushed."""
    with contextlib.suppress(TypeError, ValueError):
        image_digest, listings = read_json(_path(cache, repository, tag))
        return Holding(str(image_digest), tuple(map(Group.from_listing, listings)))
    return Holding()


def remember(cache: CacheFolder, repository: Repository, tag: str, holding: Holding) -> None:
    with contextlib.suppress(OSError):  # The next transfer is then only larger.
        listings = [group.listing() for group in holding.groups]
        write_json(_path(cache, repository, tag), [holding.digest, listings])


def _path(cache: CacheFolder, repository: Repository, tag: str) -> str:
    """What was merged under another key, or none, must be checked again."""
    name = digest([repository.name, tag, repository.signer.trusted])
    return os.path.join(cache.path, f"registry-{name}.json")
