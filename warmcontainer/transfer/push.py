"""`cache push`, `warm --push` and `--warm-push`: add a cache to what a registry holds.

Other hosts may be doing the same, and a registry cannot compare and swap. So each image is merged
with the registry's, its tag is moved only if that is still the same, and we look again later.
"""

import contextlib
import os
import random
import time
from collections.abc import Callable

from warmcontainer.engine import temporary_images
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import InputError, UsageError
from warmcontainer.planner import kinds
from warmcontainer.planner.keys import Part, differences
from warmcontainer.planner.kind import Scope
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.text.reporter import Reporter
from warmcontainer.transfer import cache_access, cache_image, holdings, upload
from warmcontainer.transfer.holdings import Holding
from warmcontainer.transfer.image_layers import GroupLayer, write_layers
from warmcontainer.transfer.manifest import Manifest, can_travel
from warmcontainer.transfer.pull_images import Puller
from warmcontainer.transfer.read_cache import Outgoing
from warmcontainer.transfer.registry import Denied, RegistryError
from warmcontainer.transfer.repository import Head, Repository
from warmcontainer.transfer.signing import Unsigned

_ATTEMPTS, _SETTLE_S = 20, 1.0
_OTHER_TAG = "push to another tag or repository"
_QUIET = Reporter(lambda text: None)


class NothingToPush(UsageError):
    """The store holds no cache that fits this image and host."""


def push(
    setup: Setup,
    image: str,
    target: str,
    say: Reporter,
    is_whole: Callable[[], bool] = lambda: True,
) -> list[str]:
    """Push a cache, and return each image's reference. The main one is the last.

    `is_whole` is asked before each tag is moved, and ends the push if it says no.
    """
    name, chosen_tag = cache_image.parse_reference(target)
    if ":" in chosen_tag:
        raise UsageError("a digest cannot be pushed to", fix=f"give just {name}")
    repository = Repository(setup.open(), name)
    temporary_images.sweep(setup.engine, setup.store)
    for attempt in range(_ATTEMPTS):
        pusher = _Pusher(repository, image, chosen_tag, is_whole)
        with contextlib.suppress(upload.LostRace):
            heads = pusher.push_once(_QUIET if attempt else say)
            time.sleep(_SETTLE_S if pusher.has_moved else 0)
            if not pusher.has_moved or all(repository.head(h.tag) == h for h in heads):
                return list(map(repository.pinned, heads))
        if not is_whole():
            return []
        time.sleep(_SETTLE_S * attempt * random.random())
    raise RegistryError(f"other hosts kept replacing the cache in {name}", fix="try again")


class _Pusher:
    """One attempt at a push."""

    def __init__(
        self, repository: Repository, image: str, chosen_tag: str, is_whole: Callable[[], bool]
    ) -> None:
        self._repository, self._setup, self._is_whole = repository, repository.setup, is_whole
        self._image, self._chosen_tag = image, chosen_tag
        self._wanted = cache_access.Wanted.here(self._setup, image)
        self._cache = CacheFolder(self._setup.store, self._wanted.name)
        self.has_moved = False

    def push_once(self, say: Reporter) -> list[Head]:
        """Merge, then send what the registry lacks. Return the images that it has afterwards."""
        if not os.path.isdir(self._cache.path):
            raise _nothing_to_push(self._image)
        with cache_access.reading(self._setup, self._cache, self._image, say) as outgoing:
            parts = self._parts(outgoing)
            if not parts and outgoing.withheld.summary():
                say.warn(f"nothing was pushed; {cache_access.ALL_STAYED}")
                return []
            if not parts:
                raise _nothing_to_push(self._image)
        user = next(filter(None, (part.field("user") for part in parts)), None)
        scopes = [Scope.TAG] if self._chosen_tag else _scopes_to_push(parts)
        heads = {scope: self._head(self._tags(scope)[0]) for scope in scopes}
        bases: dict[Scope, Holding] = {
            s: self._merge(s, heads[s], user, say) for s in scopes if s != Scope.DRIVER
        }
        # The driver's image gets new entries whenever the main one does.
        if Scope.DRIVER in scopes and self._has_new_driver_entries(parts, bases[Scope.TAG], heads):
            bases[Scope.DRIVER] = self._merge(Scope.DRIVER, heads[Scope.DRIVER], user, say)
        sent = {name for base in bases.values() for name in base.names()}
        with scratch(self._setup.store) as space:
            for scope in (scope for scope in scopes if scope in bases):
                manifest, layers = self._write(scope, bases[scope], sent, space.path, say)
                heads[scope] = self._send(scope, heads[scope], bases[scope], manifest, layers)
            if self._wanted.key["image"] and not self._chosen_tag:
                tag = cache_image.build_tag(self._wanted.name, self._wanted.keys()[0])
                upload.mark(self._repository, tag, space.path)
        return list(heads.values())

    def _tags(self, scope: Scope) -> list[str]:
        return [self._chosen_tag] if self._chosen_tag else self._wanted.tags(scope)

    def _head(self, tag: str) -> Head:
        """A repository that does not exist yet may deny a look. The push then shows which it is."""
        with contextlib.suppress(Denied):
            return self._repository.head(tag)
        return Head(tag)

    def _parts(self, outgoing: Outgoing) -> dict[Part, tuple[str, ...]]:
        scopes = cache_image.SCOPES_HELD[Scope.TAG] if self._chosen_tag else kinds.SCOPES
        chosen = choose(outgoing, self._wanted)
        return {part: held for part, held in chosen.items() if part.scope in scopes}

    def _merge(self, scope: Scope, head: Head, user: str | None, say: Reporter) -> Holding:
        """Merge the registry's image of a scope into the store, and return what it holds."""

        def adopt(part: Part) -> Part:
            return cache_image.rekeyed(part, "user", user) if user else part

        earlier = (self._head(tag) for tag in self._tags(scope)[1:])
        source = head if head.digest else next((h for h in earlier if h.digest), None)
        try:
            return (
                Puller(self._repository, self._wanted, adopt).merge(source) if source else Holding()
            )
        except Unsigned as error:
            if not self._repository.signer.signs:
                raise
            say.warn(f"replacing it, and not merging it: {error.problem}")
            return Holding()
        except InputError as error:
            problem = error.problem.replace("nothing was pulled", "nothing was pushed")
            raise InputError(
                problem, fix=error.fix if "format" in problem else _OTHER_TAG
            ) from error

    def _has_new_driver_entries(
        self, parts: dict[Part, tuple[str, ...]], main: Holding, heads: dict[Scope, Head]
    ) -> bool:
        if not heads[Scope.DRIVER].digest:
            return True
        known = main.names()
        with cache_access.reading(self._setup, self._cache, self._image, _QUIET) as outgoing:
            drivers = (part for part in parts if part.scope == Scope.DRIVER)
            paths = (member.path for part in drivers for member, _ in outgoing.files(part))
            return any((Scope.DRIVER, path) not in known for path in paths)

    def _write(
        self, scope: Scope, base: Holding, sent: set[tuple[str, str]], folder: str, say: Reporter
    ) -> tuple[Manifest, list[GroupLayer]]:
        """Write the layers of a scope's image."""
        wanted, only_warnings = self._wanted, Reporter(_QUIET, say.warn)
        with cache_access.reading(
            self._setup, self._cache, self._image, only_warnings, already_sent=sent
        ) as out:
            # The main image always has the driver's folders, so that a copy of it is usable.
            driver_key = tuple((field, wanted.key[field]) for field in ("arch", "driver"))
            parts = {Part(Scope.DRIVER, driver_key, kinds.CUDA.name): ()} | self._parts(out)
            held = {p: k for p, k in parts.items() if p.scope in cache_image.SCOPES_HELD[scope]}
            shown = {part: wanted.with_current_key(part) for part in held}
            layers = write_layers(out, shown.items(), base.groups, folder)
            # The driver's image serves every tag, and must not change when the tag does.
            served = wanted.name if scope == Scope.DRIVER else self._image
            listed = {shown[part]: names for part, names in held.items()}
            return Manifest(wanted.name, served, listed, out.withheld.sends_private(held)), layers

    def _send(
        self, scope: Scope, head: Head, base: Holding, manifest: Manifest, layers: list[GroupLayer]
    ) -> Head:
        """Push a scope's image unless the registry has all of it. Return the tag's image then."""
        if head.digest and base.digest == head.digest and not any(x.is_new for x in layers):
            return head
        aliases = [] if scope in kinds.PER_BUILD else self._tags(scope)[1:]

        def may_move() -> bool:
            return self._is_whole() and self._head(head.tag) == head

        image = upload.Upload(self._repository, manifest, layers, base)
        moved = image.publish(head, aliases, may_move, is_chosen=bool(self._chosen_tag))
        holding = Holding(moved.digest, tuple(layer.group for layer in layers))
        holdings.remember(self._cache, self._repository, head.tag, holding)
        self.has_moved = True
        return moved


def choose(outgoing: Outgoing, wanted: cache_access.Wanted) -> dict[Part, tuple[str, ...]]:
    """Return the parts that fit this host and image.

    Caches are code, so two uids are never mixed.
    """
    cache = outgoing.cache
    stored = [part for part in cache.parts().values() if part and can_travel(part)]
    stored.sort(key=lambda part: os.path.getmtime(cache.description_path(part)))
    # One part for each path: the last used, of the first key which has any.
    by_place = {
        (part.scope, part.field("user"), part.field("path")): (part, held)
        for key in reversed(wanted.keys())
        for part, held in cache_access.filled(
            outgoing, (part for part in stored if not differences(part, key))
        ).items()
    }
    parts = dict(by_place.values())
    by_last_use = sorted(
        (part for part in parts if part.field("user")),
        key=lambda part: os.path.getmtime(cache.description_path(part)),
    )
    users = [None, *(part.field("user") for part in by_last_use[-1:])]
    return {part: held for part, held in parts.items() if part.field("user") in users}


def _scopes_to_push(parts: dict[Part, tuple[str, ...]]) -> list[Scope]:
    """Return the scopes that get an image.

    The main image goes last: a pull that finds it looks for the others.
    """
    filled = {part.scope for part in parts}
    return [*(s for s in (Scope.DRIVER, *kinds.PER_BUILD, Scope.CPU) if s in filled), Scope.TAG]


def _nothing_to_push(image: str) -> UsageError:
    return NothingToPush(
        f"the store holds no cache of {image} for this host, so there is nothing to push",
        fix="fill it with `warmcontainer warm`; see also `warmcontainer cache ls`",
    )
