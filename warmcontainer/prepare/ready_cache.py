"""Get a plan's folders or volumes ready for a container."""

import contextlib
import errno
import os
from collections.abc import Iterator

from warmcontainer.cuda import old_math
from warmcontainer.engine import cache_users, volumes
from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.engine.scratch import scratch
from warmcontainer.planner import warmth
from warmcontainer.planner.container import is_within
from warmcontainer.planner.keys import Part, digest
from warmcontainer.planner.records import Slot
from warmcontainer.planner.warmth import Warmth
from warmcontainer.prepare import container_mounts, privacy, repairs
from warmcontainer.prepare.plan_container import Planned
from warmcontainer.store import driver_cache, merge
from warmcontainer.store.cache_folder import RUNS
from warmcontainer.store.paths import has_room
from warmcontainer.store.root import read_json, write_json
from warmcontainer.system import locks, tree
from warmcontainer.text.reporter import Reporter

_KEPT_VARIANTS = 32


class Prepared:
    """A cache that is ready, and safe from `cache rm` and `prune` while `lock_fds` are open.

    Start the container from `planned`, which may have given up a damaged kind.
    """

    def __init__(self, planned: Planned) -> None:
        self.planned = planned
        self.lock_fds: list[int] = []
        self._volumes_existed = self.awaits_repair = False
        store, engine, _ = planned.setup
        try:
            reclaiming(engine, store, planned.cache.path, self._prepare)
        except OSError as error:
            raise store.failure(error) from error

    def __enter__(self) -> "Prepared":
        return self

    def __exit__(self, *_: object) -> None:
        while self.lock_fds:
            os.close(self.lock_fds.pop())

    def _prepare(self) -> None:
        planned, cache = self.planned, self.planned.cache
        if planned.info.local:
            if not has_room(cache.store.root):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.awaits_repair, damaged = repairs.clear_leftovers(planned)
            if damaged:
                planned = self.planned = planned.with_facts(planned.facts._replace(damaged=damaged))
        plan = planned.plan
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.lock_fds.append(cache.hold())
            if planned.info.local:
                _drop_old_variants(planned)
                inherited = privacy.close_periods(planned)
                self.lock_fds.extend(map(cache.hold_part, plan.mounts.values()))
                _make_folders(planned)
                take_in_former_parts(planned)
                _seed(planned)
                repairs.open_roots_files(planned)
                privacy.record_inputs(planned, inherited)
            else:
                with locks.holding(os.path.join(cache.path, "volumes.lock")):
                    self._volumes_existed = volumes.prepare(
                        planned.setup.engine, cache, plan, planned.facts.image.id
                    )
            cache.mark_used(plan.mounts.values())
            undo.pop_all()

    def warmth(self) -> Warmth:
        planned = self.planned
        if planned.info.local:
            return local_warmth(planned)
        filled = ["volumes on the remote engine, not looked into"] if self._volumes_existed else []
        return warmth.judge(planned.plan, planned.facts.env, filled, (), False, planned.has_gpu)


def local_warmth(planned: Planned) -> Warmth:
    cache, plan = planned.cache, planned.plan

    def filled_elsewhere() -> Iterator[Part]:
        for part in filter(None, cache.parts().values()):
            if part not in plan.mounts.values() and cache.is_filled(part):
                yield part

    filled = cache.filled_kinds(plan.slots)
    record = read_json(image_record_path(planned))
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


def image_record_path(planned: Planned) -> str:
    return os.path.join(planned.cache.path, f"used-{digest(planned.facts.container.image)}.json")


def report(planned: Planned, say: Reporter, *, every: bool = False) -> None:
    """With `every`, also name the caches whose absence costs nothing."""
    found = [*planned.setup.settings.warnings, *planned.plan.warnings]
    if planned.has_gpu and (problem := planned.facts.machine.gpu_problem):
        found.append(
            f"{problem}, so the GPU architecture may be unknown; see `warmcontainer doctor`"
        )
    if planned.has_gpu:
        facts = planned.facts
        found += old_math.warnings(facts.old_math, facts.machine.names_by_arch, facts.frameworks)
    for warning in found:
        say.warn(warning)
    is_verbose = planned.setup.settings.verbose
    for note in planned.decisions() if is_verbose else planned.plan.notes(every=every):
        say(note)


def _drop_old_variants(planned: Planned) -> None:
    """Each edit of mounted sources adds a part, as does each API call. The latest are kept."""
    cache = planned.cache
    if all(os.path.isdir(cache.part_path(part)) for part in planned.plan.mounts.values()):
        return
    parts = filter(None, cache.parts().values())
    variants = [part for part in parts if part.field("sources") or part.field("line")]
    if len(variants) > 2 * _KEPT_VARIANTS:
        with contextlib.suppress(OSError):
            users = cache_users.find(planned.setup.engine, cache.store)
            variants.sort(key=lambda part: os.path.getmtime(cache.description_path(part)))
            for part in variants[:-_KEPT_VARIANTS] if users.stopped is not None else ():
                with locks.holding(cache.part_lock_path(part), wait=False) as free:
                    if free and cache.data_path(part) not in {
                        *users.running,
                        *(users.stopped or ()),
                    }:
                        cache.forget(part)


def _make_folders(planned: Planned) -> None:
    """The engine would make the points of nested mounts too, but as root's."""
    plan = planned.plan
    paths = [*(slot.path for slot in plan.slots), *plan.throwaway]
    for target, part in plan.mounts.items():
        planned.cache.prepare(part, [p[len(target) :] for p in paths if is_within(p, target)])
    if planned.mounts_through_links:
        container_mounts.make_links(planned.direct_mounts(), planned.cache)


def take_in_former_parts(planned: Planned) -> None:
    """Also what a killed import had still to merge."""
    cache = planned.cache
    merge.finish(cache)
    for slot in planned.plan.slots:
        for part in slot.former:
            merge.take_in(cache, part, slot)


def _seed(planned: Planned) -> None:
    """Copy in what the image holds at each mounted path, once an image."""
    store, engine, _ = planned.setup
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
    return tree.folder(planned.cache.data_path(slot.part), slot.subfolder)
