"""Put one cache image in a registry, whose tags may or may not be able to move."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from warmcontainer.planner.keys import digest
from warmcontainer.transfer import cache_image, load_image, registry
from warmcontainer.transfer.holdings import Holding, for_any_user
from warmcontainer.transfer.image_layers import GroupLayer, empty_layer
from warmcontainer.transfer.layer_writer import Layer
from warmcontainer.transfer.manifest import Manifest
from warmcontainer.transfer.registry import RegistryError, Transient
from warmcontainer.transfer.repository import Head, Repository

PushAs = Callable[[str], str]
"""Pushes the loaded image under a tag, and returns its digest."""


class LostRace(Exception):
    """Another host has moved the tag, or the cache has changed, since we looked."""


class Upload(NamedTuple):
    """A whole image, which adds to the image `base`."""

    repository: Repository
    manifest: Manifest
    layers: Sequence[GroupLayer]
    base: Holding

    def publish(
        self, head: Head, aliases: Sequence[str], may_move: Callable[[], bool], *, is_chosen: bool
    ) -> Head:
        """Push and sign the image under a tag of its own, and only then make it the latest.

        `aliases` are the tags that the first release looks under.
        """
        repository, layers = self.repository, [each.layer for each in self.layers]
        labels = _labels(self.manifest, self.layers)
        own_tag = f"image-{digest([labels, [layer.digest for layer in layers]])}"
        with repository.borrowing() as borrow:
            push_as = _load(repository, borrow, own_tag, layers, labels)
            pushed = _push_once(repository, push_as, own_tag)
            repository.signer.sign(repository.reference(pushed))
            if not may_move():
                raise LostRace
            self._push_step(borrow, pushed)
            moved = _move(repository, push_as, head, is_chosen)
            for alias in aliases:
                with contextlib.suppress(RegistryError):
                    push_as(alias)
        return moved

    def _push_step(self, borrow: Callable[[str], None], pushed: str) -> None:
        """Push the new layers alone too, for the hosts that have merged the base."""
        new = [each for each in self.layers if each.is_new]
        kept = [each.group.name for each in self.layers if not each.is_new]
        if not (new and kept and kept == [group.name for group in self.base.groups]):
            return
        changed = {each.group.part for each in new}
        parts = {p: held for p, held in self.manifest.parts.items() if for_any_user(p) in changed}
        labels = _labels(self.manifest._replace(parts=parts, step=(self.base.digest, pushed)), new)
        tag = cache_image.step_tag(self.base.digest)
        with contextlib.suppress(RegistryError):  # Those hosts then pull the whole image.
            step = _load(self.repository, borrow, tag, [each.layer for each in new], labels)(tag)
            self.repository.signer.sign(self.repository.reference(step))


def mark(repository: Repository, tag: str, folder: str) -> None:
    """Make sure that a tag exists, by an empty image. Only `stats` depends on it."""
    with contextlib.suppress(RegistryError):
        if not repository.digest_of(tag):
            with repository.borrowing() as borrow:
                _load(repository, borrow, tag, [empty_layer(folder)], {})(tag)


def _labels(manifest: Manifest, layers: Sequence[GroupLayer]) -> dict[str, str]:
    listings = tuple(each.group.name for each in layers)
    return {cache_image.LABEL: manifest._replace(listings=listings).to_text()}


def _load(
    repository: Repository,
    borrow: Callable[[str], None],
    first_tag: str,
    layers: Sequence[Layer],
    labels: Mapping[str, str],
) -> PushAs:
    """Load an image into the engine, and return the way to push it."""
    engine, reference = repository.setup.engine, repository.reference(first_tag)
    borrow(reference)
    load_image.load_new(repository.setup, reference, layers, labels)

    def push_as(tag: str) -> str:
        if tag != first_tag:
            borrow(repository.reference(tag))
            engine.tag_image(reference, repository.name, tag)
        pushed = registry.push(engine, repository.name, tag, repository.timeouts)
        return pushed or repository.digest_of(tag)

    return push_as


def _push_once(repository: Repository, push_as: PushAs, tag: str) -> str:
    """Push under a tag that is named after the content. It is no fault if that is there already."""
    try:
        return push_as(tag)
    except RegistryError:
        # A signer cannot take on trust what somebody else has put there.
        with contextlib.suppress(RegistryError):
            if not repository.signer.signs and (found := repository.digest_of(tag)):
                return found
        raise


def _move(repository: Repository, push_as: PushAs, head: Head, is_chosen: bool) -> Head:
    """Make the loaded image the latest under a tag.

    Each registry has other words for a tag that cannot move, and some engines drop them. But the
    same image has just gone through under another tag, so a lasting refusal can mean nothing else.
    """
    if head.generation == 0:
        try:
            return head._replace(digest=push_as(head.tag))
        except RegistryError as error:
            if isinstance(error, Transient) or is_chosen:
                raise
            if not head.digest:
                raise _lost_or(error, repository, head.tag) from error
    following = head._replace(generation=head.generation + 1)
    try:
        return following._replace(digest=push_as(following.full_tag))
    except RegistryError as error:
        raise _lost_or(error, repository, following.full_tag) from error


def _lost_or(error: RegistryError, repository: Repository, tag: str) -> Exception:
    """Return LostRace if another host has taken the tag that we were refused, or else the error."""
    return LostRace() if repository.digest_of(tag) else error
