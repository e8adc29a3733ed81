"""`cache pull`: find the cache images that fit this host, and merge them into the store."""

import time
from collections.abc import Callable

from warmcontainer.binary.tar import FOLDER
from warmcontainer.engine import temporary_images
from warmcontainer.engine.image_files import ImageFiles, files_of
from warmcontainer.errors import EngineError, InputError, Refused
from warmcontainer.planner.keys import Part, differences
from warmcontainer.planner.kind import Scope
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.transfer import cache_access, cache_image, registry
from warmcontainer.transfer.manifest import Manifest, misfits
from warmcontainer.transfer.registry import Missing, Timeouts
from warmcontainer.transfer.unpack import Incoming, check_member

Adopt = Callable[[Part], Part | None]
"""Gives the part of this store that a fitting part goes into, or None to leave it."""


def pull(
    setup: Setup,
    wanted: cache_access.Wanted,
    source: str,
    timeouts: Timeouts = Timeouts(),  # noqa: B008
    adopt: Adopt = lambda part: part,
    names: set[tuple[str, str]] | None = None,
) -> str:
    """Merge in the cache images that fit, and return what was pulled, in words.

    `source` is a repository, or one image in it. `names` gains the scope and path of each file.
    """
    store, engine = setup.store, setup.engine
    repository, version = cache_image.parse_reference(source)
    temporary_images.sweep(engine, store)
    with cache_access.unpacking(store) as incoming:
        incoming.names = names
        puller = _Puller(setup, wanted, repository, timeouts, adopt, incoming)
        if version:
            if not puller.fetch(version):
                raise Missing(f"there is no image {source}", fix="check its tag or digest")
        elif puller.fetch_scope(Scope.TAG):
            if wanted.key["image"]:
                puller.fetch_scope(Scope.IMAGE)
                puller.fetch_scope(Scope.NATIVE)
            puller.fetch_scope(Scope.CPU)
        else:
            puller.fetch_scope(Scope.DRIVER)
        if not incoming.parts:
            raise _nothing_fits(source, wanted, puller.unfit)
        cache_access.add_to(setup, incoming, CacheFolder(store, wanted.name))
    said = f"pulled {wanted.name} ({', '.join(puller.kinds)}) from {source}: {incoming.tally}"
    if not wanted.key["image"]:
        said += "; for the caches of one build or one Python, pull the image first"
    return said


class _Puller:
    """Fetches cache images from one repository, and unpacks the parts that fit."""

    def __init__(
        self,
        setup: Setup,
        wanted: cache_access.Wanted,
        repository: str,
        timeouts: Timeouts,
        adopt: Adopt,
        incoming: Incoming,
    ) -> None:
        self._store, self._engine = setup.store, setup.engine
        self._wanted = wanted
        self._repository = repository
        self._timeouts = timeouts
        self._deadline = time.monotonic() + timeouts.total_s
        self._adopt = adopt
        self._incoming = incoming
        self.kinds: list[str] = []
        self.unfit: list[str] = []

    def fetch_scope(self, scope: Scope) -> bool:
        """Fetch the first image that the registry has for a scope. Return whether there was one."""
        return any(map(self.fetch, self._wanted.tags(scope)))

    def fetch(self, version: str) -> bool:
        """Unpack what fits of one image. False if the registry does not have it."""
        engine, store = self._engine, self._store
        reference = cache_image.join_reference(self._repository, version)
        timeouts = self._timeouts._replace(total_s=max(self._deadline - time.monotonic(), 1))
        with temporary_images.borrowed(engine, store, reference, timeouts.silence_s):
            try:
                registry.pull(engine, self._repository, version, timeouts)
            except Missing:
                return False
            try:
                self._unpack(reference)
            except Refused as error:
                raise InputError(
                    f"nothing was pulled: {reference} {error}",
                    fix="name a repository that `warmcontainer cache push` has filled",
                ) from error
        return True

    def _unpack(self, reference: str) -> None:
        """Copy out each part of a pulled image that fits this host."""
        if (image := self._engine.image(reference)) is None:
            raise EngineError(f"{reference} was removed as it arrived", fix="try again")
        if cache_image.LABEL not in image.labels:
            raise Refused("is not a cache image")
        manifest = Manifest.from_text(image.labels[cache_image.LABEL])
        theirs, ours = image.architecture, self._engine.version().get("Arch")
        if theirs != ours:
            self.unfit.append(f"{theirs} (this host is {ours})")
            return
        with files_of(self._engine, self._store, image.id) as files:
            for part, held in manifest.parts.items():
                if held and (target := self._target_of(part)):
                    self._copy(files, cache_image.path_of(part), target)
                    self.kinds += held
                    if manifest.has_private:
                        self._incoming.mark_private(target)

    def _target_of(self, part: Part) -> Part | None:
        """Return the part of this store that a pulled part goes into, or None if it does not fit.

        Another tag's entries are harmless, and are met only in an image that the user named.
        """
        key = self._wanted.keys()[0]
        part = cache_image.rekeyed(self._wanted.with_current_key(part), "tag", key["tag"])
        self.unfit += misfits([part], self._wanted.machine)
        return None if differences(part, key) else self._adopt(part)

    def _copy(self, files: ImageFiles, path: str, part: Part) -> None:
        """Unpack one part's folder of the image, checking each file."""
        if not files.exists(path):
            raise Refused(f"lacks {path}")
        with files.archive(path) as reader:
            for member in reader:
                check_member(member)
                below = member.path.partition("/")[2]
                if member.kind != FOLDER and not below:
                    raise Refused(f"has a file in place of the folder {path}")
                if member.kind != FOLDER:
                    self._incoming.add(part, below, member, reader.content())


def _nothing_fits(source: str, wanted: cache_access.Wanted, unfit: list[str]) -> Missing:
    """Return the error for a repository with no cache for this host."""
    machine = wanted.machine
    host = f"driver {machine.driver} on {machine.arch_names}" if machine.gpus else "no GPU"
    return Missing(
        f"{source} does not fit this host: it is for {', '.join(dict.fromkeys(unfit))}"
        if unfit
        else f"{source} has no cache of {wanted.name} for this host ({host})",
        fix="push one from a host like this, with `warmcontainer warm --push`",
    )
