"""What a scan found in an image or a folder. Nothing here depends on the GPU."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmcontainer.binary.fatbin import Entry, Module

# Raise this when a scan would find something else, so that remembered scans are made again.
FORMAT_VERSION = 6
_MAX_LINK_HOPS = 40


@dataclass(frozen=True)
class Library:
    """An ELF file. It is a CUDA library, or program, if it has modules of either kind."""

    path: str
    modules: tuple[Module, ...] = ()
    relocatable: tuple[Module, ...] = ()
    """Code built with `-rdc`, which the driver compiles and links at start."""
    soname: str = ""
    needed: tuple[str, ...] = ()
    search_path: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


class CompatDriver(NamedTuple):
    """A libcuda that the image carries, and that may take the place of the host's."""

    path: str
    version: str
    host_branches: list[int] | None = None


class UnreadableFile(NamedTuple):
    """A file that a scan had to leave out."""

    path: str
    reason: str


@dataclass(frozen=True)
class Inventory:
    """The CUDA code, frameworks and links of one image or folder."""

    libraries: tuple[Library, ...] = ()
    """Every file with CUDA code, by path."""
    dependents: tuple[Library, ...] = ()
    """Files with no CUDA code that need one of `libraries`, directly or not."""
    links: dict[str, str] = field(default_factory=dict)
    """The links that lead to those files or to their folders: path, then target."""
    frameworks: dict[str, str] = field(default_factory=dict)
    """Name, then version: the oldest if there are several, and empty if it is unknown."""
    cuda_version: str = ""
    cudnn_version: str = ""
    compat_drivers: tuple[CompatDriver, ...] = ()
    unreadable: tuple[UnreadableFile, ...] = ()
    miscomputing_libraries: str = ""
    """In words, the libraries that give wrong numbers on sm_80 and later."""
    uncompiled: dict[str, int] = field(default_factory=dict)
    """The folders of Python packages that lack much bytecode, and for how many modules."""
    lacks_bytecode: bool = False
    """Whether many modules lack it, in those folders or any others."""
    server_plugin: str = ""
    """An installed package that vLLM or SGLang would load as a plug-in, if there is one."""


def follow_links(path: str, links: Mapping[str, str], used: set[str] | None = None) -> str:
    """Resolve a path inside the image, as `realpath` does. A loop gives nothing.

    `used` gains the links that it passes.
    """
    pending = path.split("/")[::-1]
    resolved, hops = "", 0
    while pending:
        part = pending.pop()
        if part == "..":
            resolved = resolved.rpartition("/")[0]
        elif part not in ("", "."):
            step = f"{resolved}/{part}"
            target = links.get(step)
            if target is None:
                resolved = step
                continue
            hops += 1
            if hops > _MAX_LINK_HOPS:
                return ""
            if used is not None:
                used.add(step)
            if target.startswith("/"):
                resolved = ""
            pending += target.split("/")[::-1]
    return resolved or "/"


def to_json(inventory: Inventory) -> dict[str, Any]:
    return {
        **vars(inventory),
        "version": FORMAT_VERSION,
        "libraries": [vars(library) for library in inventory.libraries],
        "dependents": [vars(library) for library in inventory.dependents],
    }


def from_json(stored: Any) -> Inventory | None:
    """Read what `to_json` wrote. Return None for anything else, also from another version."""
    try:
        if stored["version"] != FORMAT_VERSION:
            return None
        return Inventory(
            libraries=tuple(map(_library_from_json, stored["libraries"])),
            dependents=tuple(map(_library_from_json, stored["dependents"])),
            links=dict(stored["links"]),
            frameworks=dict(stored["frameworks"]),
            server_plugin=stored["server_plugin"],
            lacks_bytecode=stored["lacks_bytecode"],
            cuda_version=stored["cuda_version"],
            cudnn_version=stored["cudnn_version"],
            compat_drivers=tuple(map(CompatDriver._make, stored["compat_drivers"])),
            unreadable=tuple(map(UnreadableFile._make, stored["unreadable"])),
            miscomputing_libraries=stored["miscomputing_libraries"],
            uncompiled=dict(stored["uncompiled"]),
        )
    except (KeyError, TypeError, ValueError):
        return None


def _library_from_json(stored: Any) -> Library:
    def modules(key: str) -> tuple[Module, ...]:
        return tuple(
            Module(offset, size, tuple(map(Entry._make, entries)), is_stub)
            for offset, size, entries, is_stub in stored[key]
        )

    return Library(
        path=stored["path"],
        modules=modules("modules"),
        relocatable=modules("relocatable"),
        soname=stored["soname"],
        needed=tuple(stored["needed"]),
        search_path=tuple(stored["search_path"]),
    )
