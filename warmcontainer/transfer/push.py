"""`cache push` and `warm --push`: put a cache in a registry, as images."""

import os
from collections.abc import Callable, Iterator, Mapping

from warmcontainer.engine import temporary_images
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import UsageError
from warmcontainer.planner import kinds
from warmcontainer.planner.keys import Part, differences
from warmcontainer.planner.kind import Scope
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.text.reporter import Reporter
from warmcontainer.transfer import cache_access, cache_image, load_image, registry
from warmcontainer.transfer.layer_writer import Layer, LayerWriter, Place
from warmcontainer.transfer.manifest import Manifest, can_travel
from warmcontainer.transfer.read_cache import Outgoing
from warmcontainer.transfer.withheld import Names

_STAGING_TAG = "staging"


def push(setup: Setup, image: str, repository: str, say: Reporter) -> None:
    """Push a cache, and name each image as it arrives."""
    for reference in push_each(setup, image, repository, say):
        say(f"pushed {reference}")


def push_each(
    setup: Setup,
    image: str,
    target: str,
    say: Reporter,
    may_move: Callable[[str], bool] | None = None,
    already_sent: Names = (),
) -> Iterator[str]:
    """Push a cache, and yield each image's reference once it is there. The main one is the last.

    `may_move` is asked about each tag at the last moment, and ends the push if it says no.
    """
    repository, chosen_tag = cache_image.parse_reference(target)
    if ":" in chosen_tag:
        raise UsageError("a digest cannot be pushed to", fix=f"give just {repository}")
    setup.open()
    store, engine = setup.store, setup.engine
    wanted = cache_access.Wanted.here(setup, image)
    temporary_images.sweep(engine, store)
    cache, timeouts = CacheFolder(store, wanted.name), registry.Timeouts()
    if not os.path.isdir(cache.path):
        raise _nothing_to_push(image)
    with scratch(store) as space:
        with cache_access.reading(setup, cache, say, already_sent=already_sent) as outgoing:
            parts = choose(outgoing, wanted)
            if chosen_tag:
                main = cache_image.SCOPES_HELD[Scope.TAG]
                parts = {part: held for part, held in parts.items() if part.scope in main}
            if not parts and outgoing.withheld.summary():
                say.warn(f"nothing was pushed; {cache_access.ALL_STAYED}")
                return
            if not parts:
                raise _nothing_to_push(image)
            scopes = [Scope.TAG] if chosen_tag else _scopes_to_push(parts)
            # The main image always has the driver's folders, so that a copy of it is usable.
            driver_key = tuple((field, wanted.key[field]) for field in ("arch", "driver"))
            parts = {Part(Scope.DRIVER, driver_key, kinds.CUDA.name): ()} | parts
            layers = {part: _layer(outgoing, part, space.path) for part in parts}
        for scope in scopes:
            held = {p: k for p, k in parts.items() if p.scope in cache_image.SCOPES_HELD[scope]}
            # The driver's image serves every tag, and must not change when the tag does.
            listed = {wanted.with_current_key(part): names for part, names in held.items()}
            served = wanted.name if scope == Scope.DRIVER else image
            manifest = Manifest(wanted.name, served, listed, outgoing.withheld.sends_private(held))
            tags = [chosen_tag] if chosen_tag else wanted.tags(scope)
            tags = tags[:1] if scope in kinds.PER_BUILD else tags
            labels = {cache_image.LABEL: manifest.to_text()}
            for tag in [_STAGING_TAG, *tags] if may_move else tags:
                reference = cache_image.join_reference(repository, tag)
                with temporary_images.borrowed(engine, store, reference, timeouts.total_s):
                    load_image.load_new(setup, reference, [layers[p] for p in held], labels)
                    if may_move and tag != _STAGING_TAG and not may_move(tag):
                        return
                    pushed = registry.push(engine, repository, tag, timeouts)
            yield pushed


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


def _scopes_to_push(parts: Mapping[Part, object]) -> list[Scope]:
    """Return the scopes that get an image.

    The main image goes last: a pull that finds it looks for the others.
    """
    filled = {part.scope for part in parts}
    return [*(s for s in (Scope.DRIVER, *kinds.PER_BUILD, Scope.CPU) if s in filled), Scope.TAG]


def _layer(outgoing: Outgoing, part: Part, workspace: str) -> Layer:
    """Write one part as a layer."""
    is_driver = part.scope == Scope.DRIVER
    with open(os.path.join(workspace, part.folder_name), "wb") as file:
        writer = LayerWriter(file)
        writer.add_cache(
            Place(cache_image.path_of(part)), outgoing.files(part), is_driver=is_driver
        )
        return writer.finish()


def _nothing_to_push(image: str) -> UsageError:
    return UsageError(
        f"the store holds no cache of {image} for this host, so there is nothing to push",
        fix="fill it with `warmcontainer warm`; see also `warmcontainer cache ls`",
    )
