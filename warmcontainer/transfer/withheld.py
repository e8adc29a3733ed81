"""Decide which of a cache's files stay on this host, and say so in one line."""

import contextlib
import re
import time
from collections.abc import Collection
from typing import NamedTuple

from warmcontainer.planner import kinds
from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.secrets import holds_program
from warmcontainer.store import driver_cache, origins
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.secret_search import SecretSearch
from warmcontainer.system import tree

Names = Collection[tuple[str, str]]
"""The scope and path of files."""

_CLOCK_SLACK_S = 0.02  # File times lag the clock by a tick.
_PRIVATE = "that no `warm` or `bake` wrote without a mount, a secret and stdin"


class _Review(NamedTuple):
    """What one look through a part found."""

    made: float
    public: dict[str, origins.Mark]
    entries: dict[str, str]
    """For each entry that stays, the name of the secret in it, or nothing if it is private."""
    has_private: bool
    """Whether private files are among those that leave."""


class Withheld:
    """Judges the files of one cache on their way out."""

    def __init__(
        self,
        cache: CacheFolder,
        include_private: bool,
        bytecode: Collection[str],
        already_sent: Names = (),
    ) -> None:
        """Of bytecode only the entries in `bytecode` leave, which are those of one build's files.

        Files that are `already_sent` to the same place are not private there.
        """
        self._cache, self._include_private = cache, include_private
        self._bytecode, self._already_sent = bytecode, already_sent
        self._secrets = SecretSearch(cache)
        self._reviews: dict[Part, _Review] = {}
        self._kinds_asked: set[tuple[Part, str]] = set()

    def stays(self, part: Part, file: tree.File) -> bool:
        """Return whether a file must not leave. Its path is below the part's data."""
        if self._never_leaves(part, file.path):
            return True
        review = self._review(part)
        self._kinds_asked.add((part, _split(part, file.path)[0]))
        if review.entries and _entry_of(part, file.path) in review.entries:
            return True
        if file.status.st_ctime < review.made:
            return False
        # It may have been written since the review, by a container that has started since.
        with contextlib.suppress(OSError):
            is_kept = _is_private(part, file, review.public) and not self._is_allowed(part, file)
            return is_kept or bool(SecretSearch(self._cache).secret_in(part, file))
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
        made, public = time.time() - _CLOCK_SLACK_S, origins.read(self._cache.part_path(part))
        entries: dict[str, str] = {}
        has_private = False
        with contextlib.suppress(FileNotFoundError), tree.folder(self._cache.data_path(part)) as fd:
            for file in tree.walk(fd):
                if self._never_leaves(part, file.path):
                    continue
                # A file that cannot be opened now cannot be sent either.
                with contextlib.suppress(OSError):
                    is_private = _is_private(part, file, public)
                    if is_private and not self._is_allowed(part, file):
                        entries.setdefault(_entry_of(part, file.path), "")
                    elif name := self._secrets.secret_in(part, file):
                        entries[_entry_of(part, file.path)] = name
                    else:
                        has_private |= is_private
        return _Review(made, public, entries, has_private)

    def _is_allowed(self, part: Part, file: tree.File) -> bool:
        """Return whether the file may leave even if it is private."""
        return self._include_private or (part.scope, file.path) in self._already_sent

    def _never_leaves(self, part: Part, path: str) -> bool:
        """Return whether the file is of a sort that stays whatever its origin."""
        if part.scope == Scope.DRIVER:
            return path == driver_cache.INDEX
        name, below = _split(part, path)
        if name == kinds.BYTECODE.name:
            # Older releases let any container write its own code to the folder in a shared part.
            is_known = (part.scope, path) in self._already_sent or path in self._bytecode
            return not (part.kind and is_known)
        kind = kinds.BY_NAME.get(name)
        return bool(kind and kind.no_export_pattern and re.match(kind.no_export_pattern, below))


def _is_private(part: Part, file: tree.File, public: dict[str, origins.Mark]) -> bool:
    is_programs = holds_program(part, _split(part, file.path)[0])
    return is_programs and not origins.fits(public.get(file.path), file)


def _split(part: Part, path: str) -> tuple[str, str]:
    """Return the name of a file's kind, and its path in that kind's folder."""
    name, _, below = f"{part.kind}/{path}".lstrip("/").partition("/")
    return name, below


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
