"""What export, import, push, pull and bake have in common."""

import contextlib
import errno
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warmcontainer.commands.planning import Say, Setup
from warmcontainer.core.cache_image import wanted_key
from warmcontainer.core.container import is_within
from warmcontainer.core.facts import Image, Machine
from warmcontainer.core.keys import Part, split_reference
from warmcontainer.core.manifest import Refused, can_travel
from warmcontainer.errors import EngineError, StoreError
from warmcontainer.host import incoming
from warmcontainer.host.cache_folder import CacheFolder
from warmcontainer.host.outgoing import Outgoing, check_readable
from warmcontainer.host.reclaim import reclaiming
from warmcontainer.host.scratch import scratch
from warmcontainer.host.store import Store


class Wanted(NamedTuple):
    """The cache of one image on one host."""

    name: str
    machine: Machine
    key: dict[str, str]

    @classmethod
    def of(cls, setup: Setup, reference: str, image: Image, machine: Machine) -> "Wanted":
        repository, tag = split_reference(reference, image)
        chosen = setup.settings.get("name")
        return cls(
            chosen or repository, machine, wanted_key(machine, "" if chosen else tag, image.id)
        )

    @classmethod
    def here(cls, setup: Setup, reference: str) -> "Wanted":
        """The engine need not have the image yet."""
        require_local(setup)
        return cls.of(setup, reference, setup.engine.image(reference) or Image(), setup.machine())


def require_local(setup: Setup) -> None:
    if not setup.engine.info(setup.store).local:
        raise EngineError(
            f"the engine at {setup.engine.endpoint.url} keeps its caches in volumes, which "
            "cannot be moved from here",
            fix="run this command on the engine's own host",
        )


@contextlib.contextmanager
def reading(
    setup: Setup, cache: CacheFolder, say: Say, *, repairable: bool = False
) -> Iterator[Outgoing]:
    """Hold a cache and make all of it readable. Says at the end what was left out."""
    store, engine, _ = setup

    def make_ready() -> None:
        incoming.finish(cache)
        check_readable(cache, filter(can_travel, filter(None, cache.parts().values())))

    with cache.held():
        reclaiming(engine, store, cache.path, make_ready)
        outgoing = Outgoing(cache, repairable=repairable)
        try:
            yield outgoing
        except Refused as error:
            raise StoreError(
                f"the cache {cache.name} {error}",
                fix="try again when it is idle, or remove it with `warmcontainer cache rm` and "
                "warm it afresh",
            ) from error
    for warning in outgoing.warnings():
        say(warning)


def filled(outgoing: Outgoing, parts: Iterable[Part]) -> dict[Part, tuple[str, ...]]:
    return {part: held for part in parts if (held := outgoing.kinds_in(part))}


@contextlib.contextmanager
def unpacking(store: Store) -> Iterator[incoming.Incoming]:
    """A place for files on their way in, which is cleared unless they reach `merge`."""
    try:
        with scratch(store) as space, incoming.Incoming(space.path) as unpacked:
            if not is_within(space.path, store.root):
                raise OSError(errno.EACCES, "it is full or read-only")
            yield unpacked
    except OSError as error:
        raise store.failure(error) from error


def merge(setup: Setup, unpacked: incoming.Incoming, cache: CacheFolder) -> None:
    store, engine, _ = setup
    with cache.held():
        reclaiming(engine, store, cache.path, lambda: unpacked.hand_over(cache))
        reclaiming(engine, store, cache.path, lambda: incoming.finish(cache))
