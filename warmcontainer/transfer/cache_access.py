"""What export, import, push, pull and bake have in common."""

import contextlib
import errno
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import EngineError, Refused, StoreError
from warmcontainer.planner.container import is_within
from warmcontainer.planner.facts import Image, Machine
from warmcontainer.planner.keys import Part, split_reference
from warmcontainer.planner.kind import Scope
from warmcontainer.prepare import privacy
from warmcontainer.prepare.image_facts import python_of
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import merge
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import Store
from warmcontainer.text.reporter import Reporter
from warmcontainer.transfer import cache_image, unpack
from warmcontainer.transfer.build_bytecode import bytecode_names
from warmcontainer.transfer.cache_image import wanted_key
from warmcontainer.transfer.manifest import can_travel
from warmcontainer.transfer.read_cache import Outgoing, check_readable
from warmcontainer.transfer.withheld import Names, Withheld

_NO_GPU = {"arch": "", "gpu": ""}
ALL_STAYED = "add --include-private, or fill it by `warm` without mounts, secrets and stdin"


class Wanted(NamedTuple):
    """The cache of one image on one host."""

    name: str
    machine: Machine
    key: dict[str, str]
    current_key: Mapping[str, str] = {}
    """The Python ID and build digest that replace the tag and image ID, if the image is here."""

    def keys(self) -> list[dict[str, str]]:
        """Return the keys by which a registry may list this cache.

        The first is the one that `run` uses. The second is the key as format 1 wrote it.
        """
        return [self.key | {field: v for field, v in self.current_key.items() if v}, self.key]

    def tags_to_read(self, scope: Scope) -> list[str]:
        """Return `tags`, and then those of release 3cfa368, which saw no AMD GPU."""
        unseen = self._replace(key=self.key | _NO_GPU) if self.machine.amd_targets else self
        return list(dict.fromkeys([*self.tags(scope), *unseen.tags(scope)]))

    def with_current_key(self, part: Part) -> Part:
        """Return a part of an earlier release, such as one by image ID, under today's key."""
        for field in _NO_GPU if self.machine.amd_targets else ():
            part = cache_image.rekeyed(part, field, part.field(field) or self.key[field])
        if part.field("image") != self.key["image"]:
            return part
        return cache_image.rekeyed(part, "image", self.keys()[0]["image"])

    def tags(self, *scopes: Scope) -> list[str]:
        """Return the registry tags of these scopes, or of all, in the order to try them."""
        pairs = itertools.product(scopes or cache_image.SCOPES_HELD, self.keys())
        return list(dict.fromkeys(cache_image.tag_for(self.name, k, scope) for scope, k in pairs))

    @classmethod
    def of(cls, setup: Setup, reference: str, image: Image, machine: Machine) -> "Wanted":
        """Describe the cache of an image on a machine."""
        repository, tag = split_reference(reference, image)
        if chosen := setup.settings.name:
            return cls(chosen, machine, wanted_key(machine, "", image.id), {"image": image.build})
        current_key = {"tag": python_of(setup, image), "image": image.build}
        return cls(repository, machine, wanted_key(machine, tag, image.id), current_key)

    @classmethod
    def here(cls, setup: Setup, reference: str) -> "Wanted":
        """Describe the cache of an image on this host. The engine need not have the image yet."""
        require_local(setup)
        return cls.of(setup, reference, setup.engine.image(reference) or Image(), setup.machine())


def require_local(setup: Setup) -> None:
    """Raise EngineError if the caches are in a remote engine's volumes."""
    if not setup.engine.info(setup.store).local:
        raise EngineError(
            f"the engine at {setup.engine.endpoint.url} keeps its caches in volumes, which "
            "cannot be moved from here",
            fix="run this command on the engine's own host",
        )


@contextlib.contextmanager
def reading(
    setup: Setup,
    cache: CacheFolder,
    image: str,
    say: Reporter,
    *,
    repairable: bool = False,
    already_sent: Names = (),
) -> Iterator[Outgoing]:
    """Hold a cache and make all of it readable, to send it with `image`. Say what was left out."""
    store, engine = setup.store, setup.engine

    def make_ready() -> None:
        merge.finish(cache)
        check_readable(cache, filter(can_travel, filter(None, cache.parts().values())))
        privacy.retire_secrets(setup, cache)

    with cache.held():
        reclaiming(engine, store, cache.path, make_ready)
        names = bytecode_names(setup, cache, image, say)
        withheld = Withheld(cache, setup.settings.include_private, names, already_sent)
        outgoing = Outgoing(cache, withheld, repairable=repairable)
        try:
            yield outgoing
        except Refused as error:
            raise StoreError(
                f"the cache {cache.name} {error}",
                fix="try again when it is idle, or remove it with `warmcontainer cache rm` and "
                "warm it afresh",
            ) from error
        finally:
            if summary := withheld.summary():
                say(summary)
    for warning in outgoing.warnings():
        say.warn(warning)


def filled(outgoing: Outgoing, parts: Iterable[Part]) -> dict[Part, tuple[str, ...]]:
    """Return the parts that have anything to send, each with its kinds."""
    return {part: held for part in parts if (held := outgoing.kinds_in(part))}


@contextlib.contextmanager
def unpacking(store: Store) -> Iterator[unpack.Incoming]:
    """Yield a place for files on their way in. It is cleared unless they reach `merge`."""
    try:
        with scratch(store) as space, unpack.Incoming(space.path) as unpacked:
            if not is_within(space.path, store.root):
                raise OSError(errno.EACCES, "it is full or read-only")
            yield unpacked
    except OSError as error:
        raise store.failure(error) from error


def add_to(setup: Setup, unpacked: unpack.Incoming, cache: CacheFolder) -> None:
    """Merge unpacked parts into a cache."""
    store, engine = setup.store, setup.engine
    with cache.held():
        reclaiming(engine, store, cache.path, lambda: merge.hand_over(cache, unpacked.path))
        reclaiming(engine, store, cache.path, lambda: merge.finish(cache))
