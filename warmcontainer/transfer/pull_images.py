"""`cache pull`: find the cache images that fit this host, and merge in what the store lacks."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warmcontainer.binary.tar import FOLDER, NS
from warmcontainer.engine import temporary_images
from warmcontainer.engine.image_files import ImageFiles, files_of
from warmcontainer.errors import InputError, Refused
from warmcontainer.planner.keys import Part, differences
from warmcontainer.planner.kind import Scope
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.driver_cache import INDEX
from warmcontainer.transfer import cache_access, cache_image, holdings
from warmcontainer.transfer.holdings import Group, Holding
from warmcontainer.transfer.manifest import Manifest, Tally, misfits
from warmcontainer.transfer.registry import Missing, Timeouts
from warmcontainer.transfer.repository import Head, Repository
from warmcontainer.transfer.signing import Unsigned
from warmcontainer.transfer.unpack import Incoming, check_member

Adopt = Callable[[Part], Part | None]
"""Gives the part of this store that a fitting part goes into, or None to leave it."""

# For a host that is further behind, the whole image takes fewer requests.
_MAX_STEPS = 10
_MAX_LISTING_BYTES = 256 << 20


class Pulled(NamedTuple):
    """What a pull did."""

    said: str
    new_files: int


def pull(
    setup: Setup,
    wanted: cache_access.Wanted,
    source: str,
    timeouts: Timeouts = Timeouts(),  # noqa: B008
    adopt: Adopt = lambda part: part,
) -> Pulled:
    """Merge in the cache images that fit. `source` is a repository, or one image in it."""
    name, version = cache_image.parse_reference(source)
    repository = Repository(setup, name, timeouts)
    temporary_images.sweep(setup.engine, setup.store)
    puller = Puller(repository, wanted, adopt)
    if version:
        digest = version if ":" in version else repository.digest_of(version)
        if not digest:
            raise Missing(f"there is no image {source}", fix="check its tag or digest")
        puller.merge(Head(version, 0, digest))
    elif puller.merge_scope(Scope.TAG):
        for scope in (Scope.IMAGE, Scope.NATIVE, Scope.CPU) if wanted.key["image"] else [Scope.CPU]:
            puller.merge_scope(scope)
    else:
        puller.merge_scope(Scope.DRIVER)
    if not puller.has_met_a_fit:
        raise _nothing_fits(source, wanted, puller.unfit)
    said = f"{wanted.name} has all that {source} holds for it"
    if puller.tally.files:
        kinds = ", ".join(dict.fromkeys(puller.kinds))
        said = f"pulled {wanted.name} ({kinds}) from {source}: {puller.tally}"
    if not wanted.key["image"]:
        said += "; for the caches of one build or one Python, pull the image first"
    return Pulled(said, puller.tally.files)


class Puller:
    """Brings a cache up to date with the images of one repository."""

    def __init__(self, repository: Repository, wanted: cache_access.Wanted, adopt: Adopt) -> None:
        self._repository, self._setup = repository, repository.setup
        self._wanted, self._adopt = wanted, adopt
        self._cache = CacheFolder(self._setup.store, wanted.name)
        self.tally = Tally()
        self.kinds: list[str] = []
        self.unfit: list[str] = []
        self.has_met_a_fit = False

    def merge_scope(self, scope: Scope) -> bool:
        """Merge the first image that the registry has for a scope. Return whether there was one."""
        for head in map(self._repository.head, self._wanted.tags_to_read(scope)):
            if head.digest:
                self.merge(head)
                return True
        return False

    def merge(self, head: Head) -> Holding:
        """Merge an image's files, by the steps since the last one that we met if there are any."""
        known = holdings.recall(self._cache, self._repository, head.tag)
        if not self._has_all_of(known):
            known = Holding()
        with contextlib.suppress(InputError, Missing, Unsigned):
            for _ in range(_MAX_STEPS):
                if known.digest in ("", head.digest):
                    break
                known = self._take_step(known)
        if known.digest != head.digest:
            known = Holding(head.digest, self._merge_image(head.digest, after="")[1])
        holdings.remember(self._cache, self._repository, head.tag, known)
        return known

    def _take_step(self, known: Holding) -> Holding:
        """Merge what came after an image. Return no holding if the registry does not say."""
        step = self._repository.digest_of(cache_image.step_tag(known.digest))
        if not step:
            return Holding()
        manifest, groups = self._merge_image(step, after=known.digest)
        return Holding(manifest.step[1], known.groups + groups)

    def _has_all_of(self, holding: Holding) -> bool:
        """Return whether the cache still has each file of the image that it has a use for."""
        for group in holding.groups:
            if target := self._target_of(group.part):
                folders = [self._cache.data_path(p) for p in self._for_stored_users(target)]
                if not any(_has_files(folder, group) for folder in folders):
                    return False
                self.has_met_a_fit |= bool(group.files)
        return True

    def _for_stored_users(self, target: Part) -> list[Part]:
        """Return the parts that a group may be in. `cache pull` keeps the user of the pusher."""
        if target.field("user") != "":
            return [target]
        stored = filter(None, self._cache.parts().values())
        return [part for part in stored if holdings.for_any_user(part) == target]

    def _merge_image(self, digest: str, after: str) -> tuple[Manifest, tuple[Group, ...]]:
        """Pull one image, and merge the parts that fit. `after` is what a step must follow."""
        setup = self._setup
        try:
            with cache_access.unpacking(setup.store) as incoming:
                with self._repository.pulled(digest) as image:
                    manifest = self._checked_manifest(image.labels.get(cache_image.LABEL), after)
                    theirs, ours = image.architecture, setup.engine.version().get("Arch")
                    if theirs != ours:
                        self.unfit.append(f"{theirs} (this host is {ours})")
                        return manifest, ()
                    with files_of(setup.engine, setup.store, image.id) as files:
                        groups = self._unpack(files, manifest, incoming)
                if incoming.parts:
                    self.has_met_a_fit = True
                    cache_access.add_to(setup, incoming, self._cache)
        except Refused as error:
            raise InputError(
                f"nothing was pulled: {self._repository.reference(digest)} {error}",
                fix="name a repository that `warmcontainer cache push` has filled",
            ) from error
        return manifest, groups

    def _checked_manifest(self, label: str | None, after: str) -> Manifest:
        """Read an image's label. Anyone who can push can put a signed image under another tag."""
        if label is None:
            raise Refused("is not a cache image")
        manifest = Manifest.from_text(label)
        if self._repository.signer.trusted and manifest.name != self._wanted.name:
            raise Unsigned(
                f"the image was signed as a cache of {manifest.name}, not {self._wanted.name}",
                fix="push this image's own cache, or give the same --warm-name",
            )
        if after and (len(manifest.step) != 2 or manifest.step[0] != after):
            raise Refused("is not the step that its tag says")
        return manifest

    def _unpack(
        self, files: ImageFiles, manifest: Manifest, incoming: Incoming
    ) -> tuple[Group, ...]:
        """Copy out each part that fits this host, and return what each layer holds."""
        seen = []
        for part, held in manifest.parts.items():
            if held and (target := self._target_of(part)):
                times = dict(self._copy(files, cache_image.path_of(part), target, incoming))
                seen.append(Group(holdings.for_any_user(part), times))
                self.kinds += held
                if not manifest.has_private:
                    incoming.mark_public(target)
            elif held:  # A later pull that wants this part must not take it as merged.
                seen.append(Group(holdings.for_any_user(part), {"not pulled": 0}))
        # Earlier releases wrote one layer for each part, and no listings.
        return tuple(_listed_groups(files, manifest) if manifest.listings else seen)

    def _target_of(self, part: Part) -> Part | None:
        """Return the part of this store that a pulled part goes into, or None if it does not fit.

        Another tag's entries are harmless, and are met only in an image that the user named.
        """
        key = self._wanted.keys()[0]
        part = cache_image.rekeyed(self._wanted.with_current_key(part), "tag", key["tag"])
        self.unfit += misfits([part], self._wanted.machine)
        return None if differences(part, key) else self._adopt(part)

    def _copy(
        self, files: ImageFiles, path: str, part: Part, incoming: Incoming
    ) -> Iterator[tuple[str, int]]:
        """Unpack one part's folder of the image, checking each file. Yield its path and time."""
        if not files.exists(path):
            raise Refused(f"lacks {path}")
        with files.archive(path) as reader:
            for member in reader:
                check_member(member)
                below = member.path.partition("/")[2]
                if member.kind != FOLDER and not below:
                    raise Refused(f"has a file in place of the folder {path}")
                if member.kind != FOLDER and (below, part.scope) != (INDEX, Scope.DRIVER):
                    incoming.add(part, below, member, reader.content())
                    if not os.path.lexists(os.path.join(self._cache.data_path(part), below)):
                        self.tally.add(below, member.size_bytes)
                    yield below, member.mtime_ns // NS


def _has_files(folder: str, group: Group) -> bool:
    return all(os.path.lexists(f"{folder}/{path}") for path in group.files)


def _listed_groups(files: ImageFiles, manifest: Manifest) -> list[Group]:
    """Read each layer's listing, in the order of the layers."""
    found, left_bytes = {}, _MAX_LISTING_BYTES
    try:
        if files.exists(cache_image.LISTINGS):
            with files.archive(cache_image.LISTINGS) as reader:
                for member in (member for member in reader if member.kind != FOLDER):
                    if (left_bytes := left_bytes - member.size_bytes) < 0:
                        raise ValueError
                    group = Group.from_listing(json.loads(b"".join(map(bytes, reader.content()))))
                    found[group.name] = group
        return [found[name] for name in manifest.listings]
    except (ValueError, KeyError, RecursionError) as error:
        raise Refused("has a damaged listing") from error


def _nothing_fits(source: str, wanted: cache_access.Wanted, unfit: list[str]) -> Missing:
    """Return the error for a repository with no cache for this host."""
    machine = wanted.machine
    host = (
        f"driver {machine.driver} on {machine.arch_names}"
        if machine.gpus
        else machine.arch_names or "no GPU"
    )
    return Missing(
        f"{source} does not fit this host: it is for {', '.join(dict.fromkeys(unfit))}"
        if unfit
        else f"{source} has no cache of {wanted.name} for this host ({host})",
        fix="push one from a host like this, with `warmcontainer warm --push`",
    )
