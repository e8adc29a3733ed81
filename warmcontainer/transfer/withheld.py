"""Decide which of a cache's files stay on this host, and say so in one line."""

import contextlib
import os
import re
import time
from collections.abc import Collection
from typing import NamedTuple

from warmcontainer.binary import unpacked
from warmcontainer.planner import kinds
from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import Scope
from warmcontainer.store import driver_cache, fingerprints, origins
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import tree

Names = Collection[tuple[str, str]]
"""The scope and path of files."""

_CLOCK_SLACK_S = 0.02  # File times lag the clock by a tick.
_PRIVATE = "written with a mount, a secret or stdin present, or by an older release"


class _Review(NamedTuple):
    """What one look through a part found."""

    made: float
    entries: dict[str, str]
    """For each entry that stays, the name of the secret in it, or nothing if it is private."""
    has_private: bool = False
    """Whether private files are among those that leave."""


class Withheld:
    """Judges the files of one cache on their way out."""

    def __init__(self, cache: CacheFolder, include_private: bool, already_sent: Names = ()) -> None:
        """Files that are `already_sent` to the same place are not private there."""
        self._cache, self._include_private = cache, include_private
        self._already_sent = already_sent
        self._secrets = fingerprints.Finder(cache)
        self._reviews: dict[Part, _Review] = {}
        self._kinds_asked: set[tuple[Part, str]] = set()

    def stays(self, part: Part, path: str, status: os.stat_result) -> bool:
        """Return whether a file must not leave. `path` is below the part's data."""
        if _never_leaves(part, path):
            return True
        review, entry = self._review(part), _entry_of(part, path)
        self._kinds_asked.add((part, _split(part, path)[0]))
        if entry in review.entries:
            return True
        if status.st_ctime < review.made:
            return False
        # It may have been written since the review, by a container that has started since.
        with contextlib.suppress(OSError), tree.folder(self._cache.data_path(part)) as fd:
            parent, _, name = path.rpartition("/")
            self._secrets = fingerprints.Finder(self._cache)
            with tree.folder(fd, parent) as parent_fd:
                if self._secret_in(parent_fd, name):
                    return True
            known = origins.read(self._cache, part)
            return self._keeps_private(part, path) and known.is_private(path, status)
        return True

    def sends_private(self, parts: Collection[Part]) -> bool:
        """Return whether private files are among those that leave, by `--include-private`."""
        return any(self._review(part).has_private for part in parts)

    def summary(self) -> str:
        """Say what stayed, of each kind that was asked about."""
        stayed: dict[str, set[tuple[str, str]]] = {}
        for part, review in self._reviews.items():
            for entry, secret in review.entries.items():
                kind = _split(part, entry)[0]
                if (part, kind) in self._kinds_asked:
                    stayed.setdefault(secret, set()).add((kind, entry))
        phrases = []
        if secrets := sorted(name for name in stayed if name):
            entries = set().union(*(stayed[name] for name in secrets))
            phrases.append(f"{_counted(entries)} with the value of {', '.join(secrets)}")
        if private := stayed.get(""):
            phrases.append(f"{_counted(private)} {_PRIVATE}; --include-private sends those")
        return f"kept on this host: {', and '.join(phrases)}" if phrases else ""

    def _review(self, part: Part) -> _Review:
        """Return the part's review, making it on the first call."""
        if part not in self._reviews:
            self._reviews[part] = self._look_through(part)
        return self._reviews[part]

    def _look_through(self, part: Part) -> _Review:
        """Find each entry of a part that is private or holds a secret."""
        made, known = time.time() - _CLOCK_SLACK_S, origins.read(self._cache, part)
        entries: dict[str, str] = {}
        has_private = False
        if not self._secrets.fingerprints and not (
            known.has_private and part.scope != Scope.DRIVER
        ):
            return _Review(made, entries)
        with contextlib.suppress(FileNotFoundError), tree.folder(self._cache.data_path(part)) as fd:
            for file in tree.walk(fd):
                entry = _entry_of(part, file.path)
                if entry in entries or _never_leaves(part, file.path):
                    continue
                is_private = known.is_private(file.path, file.status)
                if is_private and self._keeps_private(part, file.path):
                    entries[entry] = ""
                elif name := self._secret_in(file.folder_fd, file.name):
                    entries[entry] = name
                elif is_private and _holds_program(part, file.path):
                    has_private = True
        return _Review(made, entries, has_private)

    def _keeps_private(self, part: Part, path: str) -> bool:
        """Return whether the file would have to stay if it were private."""
        is_allowed = self._include_private or (part.scope, path) in self._already_sent
        return not is_allowed and _holds_program(part, path)

    def _secret_in(self, folder_fd: int, name: str) -> str:
        """Return the name of a secret whose value is in the file or its name, or nothing."""
        if not self._secrets.fingerprints:
            return ""
        # A file that cannot be opened now cannot be sent either.
        with contextlib.suppress(OSError), tree.open_file(folder_fd, name) as file:
            return self._secrets.find([os.fsencode(name)]) or self._secrets.find(
                unpacked.contents(file)
            )
        return ""


def _split(part: Part, path: str) -> tuple[str, str]:
    """Return the name of a file's kind, and its path in that kind's folder."""
    name, _, below = f"{part.kind}/{path}".lstrip("/").partition("/")
    return name, below


def _never_leaves(part: Part, path: str) -> bool:
    """Return whether the file is of a sort that stays whatever its origin."""
    if part.scope == Scope.DRIVER:
        return path == driver_cache.INDEX
    name, below = _split(part, path)
    if name == kinds.BYTECODE.name and not part.kind:
        return True  # Older releases let any container write its own code to this folder.
    kind = kinds.BY_NAME.get(name)
    return bool(kind and kind.no_export_pattern and re.match(kind.no_export_pattern, below))


def _holds_program(part: Part, path: str) -> bool:
    """Return whether the file's kind can hold constants, data or source of the user's program."""
    kind = kinds.BY_NAME.get(_split(part, path)[0])
    if kind is None or kind.holds_program or part.field("sources"):
        return True
    # Older releases kept vLLM's cache in another scope, whatever code had gone into it.
    return kind == kinds.VLLM and part.scope != kind.scope


def _entry_of(part: Part, path: str) -> str:
    """Return the path of the entry that a file belongs to.

    A library fails on an entry that lacks some of its files, so these stay together.
    """
    name, below = _split(part, path)
    kind = kinds.BY_NAME.get(name)
    folder = re.match(kind.entry_folder, below) if kind and kind.entry_folder else None
    return path.removesuffix(below) + folder[0] if folder else path


def _counted(entries: set[tuple[str, str]]) -> str:
    """Return a phrase such as `3 entries (jax, triton)`."""
    names = ", ".join(sorted({name for name, _ in entries if name.isprintable()})[:10])
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'} ({names})"
