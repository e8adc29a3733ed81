"""Boil the files that a scan passes down to an `Inventory`."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from warmcontainer.binary import elf, fatbin
from warmcontainer.binary.region import FormatError, Region
from warmcontainer.cuda import frameworks, miscomputing, toolkit
from warmcontainer.cuda.inventory import (
    CompatDriver,
    Inventory,
    Library,
    UnreadableFile,
    follow_links,
)

START_BYTES = 64
"""How much of a file `is_worth_reading` needs."""

OnLibrary = Callable[[Library], object]
"""Gets each binary as it is read, before the inventory is whole."""

_MANY_MODULES = 100
_ELSEWHERE = "outside the folders of packages"
_DRIVER = re.compile(r"/libcuda\.so\.(\d{3,}(?:\.\d+)+)$")


def is_worth_reading(start: bytes) -> bool:
    """Return whether a file that begins so can hold CUDA code."""
    return elf.is_host_code(start) or start.startswith(fatbin.MAGIC)


def ignore(_value: object) -> None:
    """Do nothing. This is the callback of a caller that does not watch a scan."""


class Survey:
    """Builds an inventory. It is told of each file in turn, by an absolute path with no links."""

    def __init__(self, on_library: OnLibrary = ignore) -> None:
        self._on_library = on_library
        self._files: list[Library] = []
        self._links: dict[str, str] = {}
        self._clues: set[frameworks.Clue] = set()
        self._drivers: list[CompatDriver] = []
        self._unreadable: list[UnreadableFile] = []
        self._miscomputing_libraries: list[str] = []
        self._uncompiled: Counter[str] = Counter()

    def add_name(self, path: str) -> None:
        """Note what a path alone shows: a framework, or Python source and bytecode."""
        if path.endswith((".py", ".pyc")) and ".opt-" not in path:
            folder, found, _ = path.partition("-packages/")
            top = f"{folder}-packages" if found else _ELSEWHERE
            self._uncompiled[top] += 1 if path.endswith(".py") else -1
        if clue := frameworks.clue_in(path):
            self._clues.add(clue)

    def add_link(self, path: str, target: str) -> None:
        self._links[path] = target

    def add_unreadable(self, path: str, reason: str) -> None:
        self._unreadable.append(UnreadableFile(path, reason))

    def add_binary(self, path: str, file: Region) -> None:
        """Read a binary's modules, and the libraries that it needs."""
        try:
            is_bare = file.read(0, len(fatbin.MAGIC), "the file") == fatbin.MAGIC
            parts = elf.Elf(fatbins=(file,)) if is_bare else elf.read_elf(file)
            modules = fatbin.read_modules(parts.fatbins)
            relocatable = fatbin.read_modules(parts.relocatable_fatbins)
        except FormatError as error:
            self.add_unreadable(path, str(error))
            return
        if all(module.is_stub for module in modules + relocatable):
            modules = relocatable = ()
        if outdated := miscomputing.found_in(path, file, modules):
            self._miscomputing_libraries.append(outdated)
        if driver := _DRIVER.search(path):
            # The driver's own kernels are not the workload's.
            self._drivers.append(CompatDriver(path, driver[1], toolkit.host_branches(file)))
        elif modules or relocatable or parts.needed:
            self._files.append(
                Library(path, modules, relocatable, parts.soname, parts.needed, parts.search_path)
            )
            self._on_library(self._files[-1])

    def inventory(self) -> Inventory:
        """Return all that has been found."""
        files = _with_cudnn_parts(sorted(self._files, key=lambda file: file.path))
        libraries = [file for file in files if file.modules or file.relocatable]
        destinations = {path: follow_links(path, self._links) for path in self._links}
        dependents = _dependents(libraries, files, destinations)
        versions = self._versions(libraries)
        uncompiled = {f: count for f, count in self._uncompiled.items() if count >= _MANY_MODULES}
        return Inventory(
            libraries=tuple(libraries),
            dependents=tuple(dependents),
            links=self._links_to(
                [f.path for f in (*libraries, *dependents)] + [d.path for d in self._drivers],
                destinations,
            ),
            cuda_version=versions.pop("cuda", ""),
            cudnn_version=versions.pop("cudnn", ""),
            frameworks=versions,
            compat_drivers=tuple(sorted(self._drivers)),
            unreadable=tuple(sorted(self._unreadable)),
            miscomputing_libraries=" and ".join(sorted(self._miscomputing_libraries)),
            uncompiled={f: count for f, count in uncompiled.items() if f != _ELSEWHERE},
            lacks_bytecode=bool(uncompiled),
        )

    def _versions(self, libraries: list[Library]) -> dict[str, str]:
        """Return the version of each framework, CUDA and cuDNN.

        With no CUDA or cuDNN installed, the version that the libraries ask for is next best.
        """
        names = {name for library in libraries for name in library.needed}
        asked_for = frameworks.detect_versions(filter(None, map(frameworks.clue_in, names)))
        fallback = {name: asked_for[name] for name in ("cuda", "cudnn") if name in asked_for}
        return fallback | frameworks.detect_versions(self._clues)

    def _links_to(self, paths: list[str], destinations: dict[str, str]) -> dict[str, str]:
        """Return only the links that lead to these files, or to their folders."""
        wanted = set()
        for path in paths:
            while path and path not in wanted:
                wanted.add(path)
                path = path.rpartition("/")[0]
        used: set[str] = set()
        for path, destination in destinations.items():
            if destination in wanted:
                follow_links(path, self._links, used)
        # A folder link matters too when it only leads to other links, as /bin often does.
        folders = {posixpath.dirname(path) for path in used}
        for path, destination in destinations.items():
            if destination in folders:
                follow_links(path, self._links, used)
        return {path: self._links[path] for path in sorted(used)}


def _with_cudnn_parts(files: list[Library]) -> list[Library]:
    """Make cuDNN need its kernels' libraries, which from version 8 on it opens by itself."""
    parts = tuple(sorted({file.name for file in files if file.name.startswith("libcudnn_")}))
    return [
        replace(file, needed=file.needed + parts) if file.name.startswith("libcudnn.so") else file
        for file in files
    ]


def _dependents(
    libraries: list[Library], files: list[Library], destinations: dict[str, str]
) -> list[Library]:
    """Return the files that need one of the CUDA libraries, directly or not."""
    aliases, needed_by = defaultdict(list), defaultdict(list)
    for path, destination in destinations.items():
        aliases[destination].append(posixpath.basename(path))
    for file in files:
        for name in file.needed:
            needed_by[posixpath.basename(name)].append(file)
    reached = {library.path for library in libraries}
    pending, found = list(libraries), []
    while pending:
        file = pending.pop()
        for name in (file.name, file.soname, *aliases[file.path]):
            for user in needed_by.pop(name, ()):
                if user.path not in reached:
                    reached.add(user.path)
                    pending.append(user)
                    found.append(user)
    return sorted(found, key=lambda file: file.path)
