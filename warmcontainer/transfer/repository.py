"""A repository of cache images: which image is the latest under a tag, and moving images."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.engine import temporary_images
from warmcontainer.errors import EngineError
from warmcontainer.planner.facts import Image
from warmcontainer.prepare.setup import Setup
from warmcontainer.transfer import registry
from warmcontainer.transfer.cache_image import join_reference, with_generation
from warmcontainer.transfer.registry import Missing, Timeouts
from warmcontainer.transfer.signing import Signer


class Head(NamedTuple):
    """The latest image under a tag.

    A registry whose tags cannot move gets each later image under a numbered tag instead.
    """

    tag: str
    generation: int = 0
    digest: str = ""
    """Empty if there is no image."""

    @property
    def full_tag(self) -> str:
        return with_generation(self.tag, self.generation)


class Repository:
    """One repository, reached through the engine."""

    def __init__(self, setup: Setup, name: str, timeouts: Timeouts = Timeouts()) -> None:  # noqa: B008
        self.setup, self.name, self.timeouts = setup, name, timeouts
        self.signer = Signer(setup.settings)
        engine, store = setup.engine, setup.store
        self._borrower = temporary_images.Borrower(engine, store, name, timeouts.silence_s)

    def reference(self, version: str) -> str:
        return join_reference(self.name, version)

    def pinned(self, head: Head) -> str:
        """Return an image's name with its tag and its digest."""
        return f"{self.reference(head.full_tag)}@{head.digest}"

    def head(self, tag: str) -> Head:
        """Find the latest generation, by doubling and then halving."""
        latest, missing = Head(tag, 0, self.digest_of(tag)), 0
        while latest.digest and missing != latest.generation + 1:
            number = (latest.generation + missing) // 2 if missing else 2 * latest.generation or 1
            if found := self.digest_of(with_generation(tag, number)):
                latest = Head(tag, number, found)
            else:
                missing = number
        return latest

    def digest_of(self, tag: str) -> str:
        """Return a tag's digest, or nothing if the registry lacks it."""
        try:
            if self.setup.engine.info(self.setup.store).is_podman:
                return self._digest_by_pulling(tag)
            return registry.digest_of(self.setup.engine, self.name, tag, self.timeouts)
        except Missing:
            return ""

    def _digest_by_pulling(self, tag: str) -> str:
        """Return a tag's digest on Podman, which has no call that asks the registry for it."""
        reference = self.reference(tag)
        with self.borrowing() as borrow:
            borrow(reference)
            registry.pull(self.setup.engine, self.name, tag, self.timeouts)
            # Docker's `RepoDigests` would also list digests that the image has only on this host.
            details = self.setup.engine.call("GET", f"/libpod/images/{reference}/json")
        if not details:
            raise _removed(reference)
        return str(details["Digest"])

    @contextlib.contextmanager
    def pulled(self, digest: str) -> Iterator[Image]:
        """Check an image's signature, and have it in the engine for the block."""
        reference = self.reference(digest)
        self.signer.verify(reference)
        with self.borrowing() as borrow:
            borrow(reference)
            registry.pull(self.setup.engine, self.name, digest, self.timeouts)
            if (image := self.setup.engine.image(reference)) is None:
                raise _removed(reference)
            yield image

    def borrowing(self) -> contextlib.AbstractContextManager[temporary_images.Borrow]:
        return self._borrower.borrowing()


def _removed(reference: str) -> EngineError:
    return EngineError(f"{reference} was removed as it arrived", fix="try again")
