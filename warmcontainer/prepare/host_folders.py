"""Keep a cache's parts in folders of the store, which containers mount."""

import contextlib
import errno
import os
from collections.abc import Iterator

from warmcontainer.engine import cache_users
from warmcontainer.engine.reclaim import give_to
from warmcontainer.engine.scratch import scratch
from warmcontainer.planner import warmth
from warmcontainer.planner.container import is_within
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import Part, cache_name, digest
from warmcontainer.planner.records import Slot
from warmcontainer.planner.warmth import Warmth
from warmcontainer.prepare import (
    container_mounts,
    image_facts,
    mounted_files,
    privacy,
    repairs,
    store_facts,
)
from warmcontainer.prepare.keeper import Keeper
from warmcontainer.prepare.planned import Planned
from warmcontainer.store import driver_cache, merge
from warmcontainer.store.bytecode_part import BuildView
from warmcontainer.store.cache_folder import RUNS, CacheFolder
from warmcontainer.store.paths import has_room
from warmcontainer.system import locks, tree
from warmcontainer.system.small_files import read_json, write_json

_KEPT_VARIANTS = 32


class HostFolders(Keeper):
    """The storage of an engine that runs on this host."""

    is_on_host = True

    def complete(self, facts: Facts) -> Facts:
        setup = self.setup
        places = image_facts.places_on_host(facts, setup.settings.selected_kinds())
        filled = [place for place, path in places.items() if image_facts.may_be_filled(path)]
        facts = facts._replace(
            filled_by_user=filled, holds_library=mounted_files.holds_library(facts)
        )
        if mounted_files.are_part_of_a_key(setup, facts):
            facts = facts._replace(sources=mounted_files.sources_digest(setup, facts))
        return self.refresh(facts)

    def refresh(self, facts: Facts) -> Facts:
        chosen = self.setup.settings.name
        cache = CacheFolder(self.setup.store, cache_name(facts, chosen))
        return store_facts.with_store(facts, cache, bool(chosen))

    def source_of(self, cache: CacheFolder, part: Part) -> str:
        return cache.data_path(part)

    def repair(self, planned: Planned) -> tuple[Planned, bool]:
        if not has_room(self.setup.store.root):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        are_pending, damaged = repairs.clear_leftovers(planned)
        if damaged:
            planned = planned.with_facts(planned.facts._replace(damaged=damaged))
        return planned, are_pending

    def make_ready(self, planned: Planned, lock_fds: list[int]) -> None:
        _drop_old_variants(planned)
        lock_fds.extend(map(planned.cache.hold_part, planned.plan.mounts.values()))
        _make_folders(planned)
        take_in_former_parts(planned)
        _seed(planned)
        repairs.open_roots_files(planned)
        lock_fds.extend(privacy.record_secrets(planned))

    def may_hold_entries(self, cache: CacheFolder, part: Part) -> bool:
        return cache.is_filled(part)

    def warmth(self, planned: Planned) -> Warmth:
        cache, plan = planned.cache, planned.plan

        def filled_elsewhere() -> Iterator[Part]:
            for part in filter(None, cache.parts().values()):
                if part not in plan.mounts.values() and cache.is_filled(part):
                    yield part

        filled = cache.filled_kinds(plan.slots)
        record = read_json(planned.image_record_path)
        # Another build may compile what the last one did not.
        is_known = isinstance(record, dict) and record.get("id") == planned.facts.image.id
        return warmth.judge(
            plan,
            planned.facts.env,
            filled,
            filled_elsewhere(),
            is_known and cache.count(RUNS) > 0,
            planned.has_gpu,
            planned.ledger.shortfall() if planned.ledger else None,
        )


def _drop_old_variants(planned: Planned) -> None:
    """Remove all but the latest parts of edited sources and of `plan` calls, if they pile up."""
    cache = planned.cache
    if all(os.path.isdir(cache.part_path(part)) for part in planned.plan.mounts.values()):
        return
    parts = filter(None, cache.parts().values())
    variants = [part for part in parts if part.field("sources") or part.field("line")]
    if len(variants) <= 2 * _KEPT_VARIANTS:
        return
    from warmcontainer.store import snapshots  # Slow to import, and seldom needed.

    with contextlib.suppress(OSError):
        users = cache_users.find(planned.setup.engine, cache.store)
        if users.stopped is None:
            return
        kept = snapshots.all_in(cache.store, cache.name)
        mapped = {f"{cache.path}/{part}/data" for each in kept for part in each.record.parts}
        mounted = users.running | users.stopped | mapped
        variants.sort(key=lambda part: os.path.getmtime(cache.description_path(part)))
        for part in variants[:-_KEPT_VARIANTS]:
            with locks.holding(cache.part_lock_path(part), wait=False) as is_free:
                if is_free and cache.data_path(part) not in mounted:
                    cache.forget(part)


def _make_folders(planned: Planned) -> None:
    """Create each part, and the points of nested mounts, which the engine would make as root's."""
    plan = planned.plan
    paths = [*(slot.path for slot in plan.slots), *plan.throwaway]
    for target, part in plan.mounts.items():
        planned.cache.prepare(part, [p[len(target) :] for p in paths if is_within(p, target)])
    if view := planned.bytecode_view:
        view.prepare()
        _prepare_hook(planned, view)
    if planned.mounts_through_links:
        container_mounts.make_links(planned.direct_mounts(), planned.cache)


def _prepare_hook(planned: Planned, view: BuildView) -> None:
    """Make the hook's folder the user's own, as the Python around it may be. Root needs no such."""
    uid = planned.facts.account.uid
    folder, has_written = view.hook_folder(uid), view.prepare_hook(uid)
    if uid == "0" or not uid.isdigit():
        return
    if planned.info.rootless or os.geteuid() not in (0, int(uid)):
        if has_written or os.stat(folder).st_uid == os.geteuid():
            give_to(planned.setup.engine, planned.setup.store, folder, int(uid))
        return
    for path in (folder, *(os.path.join(folder, name) for name in os.listdir(folder))):
        if os.lstat(path).st_uid != int(uid):
            os.lchown(path, int(uid), -1)


def take_in_former_parts(planned: Planned) -> None:
    """Move in the entries of an earlier release's parts, and of an import that was killed."""
    cache = planned.cache
    merge.finish(cache)
    for slot in planned.plan.slots:
        for part in slot.former:
            merge.take_in(cache, part, slot)


def _seed(planned: Planned) -> None:
    """Copy in what the image holds at each mounted path, once an image."""
    store, engine = planned.setup.store, planned.setup.engine
    cache, image_id = planned.cache, planned.facts.image.id
    markers = {
        os.path.join(cache.part_path(slot.part), f"seeded-{digest([image_id, slot.seed])}"): slot
        for slot in planned.plan.slots
        if slot.seed
    }
    if all(map(os.path.exists, markers)):
        return
    from warmcontainer.engine.image_files import files_of
    from warmcontainer.scan.shipped import copy_folder

    with (
        locks.holding(os.path.join(cache.path, "seed.lock")),
        scratch(store) as space,
        files_of(engine, store, image_id) as files,
    ):
        for marker, slot in markers.items():
            if not os.path.exists(marker):
                with _opened(planned, slot) as fd:
                    copy_folder(files, slot.seed, fd, space.path)
                    if slot == planned.plan.driver_slot:
                        driver_cache.rebuild_index(fd, space.path)
                write_json(marker, slot.seed)


def _opened(planned: Planned, slot: Slot) -> contextlib.AbstractContextManager[int]:
    """Open the slot's folder in the store."""
    return tree.folder(planned.cache.data_path(slot.part), slot.subfolder)
