"""Get a plan's folders or volumes ready for a container."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator

from warmcontainer.cuda import old_math
from warmcontainer.engine import cache_users, volumes
from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.engine.scratch import scratch
from warmcontainer.planner import warmth
from warmcontainer.planner.keys import Part, digest
from warmcontainer.planner.plan import Slot
from warmcontainer.planner.warmth import Warmth
from warmcontainer.prepare.plan_container import Planned
from warmcontainer.store import driver_cache, leftovers, mounts
from warmcontainer.store.cache_folder import RUNS, WAITING, CacheFolder
from warmcontainer.store.paths import has_room
from warmcontainer.store.root import read_json, write_json
from warmcontainer.system import locks, tree
from warmcontainer.text.reporter import Reporter


class Prepared:
    """A cache that is ready, and safe from `cache rm` and `prune` while `lock_fd` is open."""

    def __init__(self, planned: Planned) -> None:
        self.planned = planned
        self._volumes_existed = self.awaits_repair = False
        store, engine, _ = planned.setup
        try:
            self.lock_fd = reclaiming(engine, store, planned.cache.path, self._prepare)
        except OSError as error:
            raise store.failure(error) from error

    def __enter__(self) -> "Prepared":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.lock_fd)

    def _prepare(self) -> int:
        planned, cache, plan = self.planned, self.planned.cache, self.planned.plan
        if planned.info.local:
            if not has_room(cache.store.root):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.awaits_repair = not _repair(planned)
        lock_fd = cache.hold()
        try:
            if planned.info.local:
                for part in plan.mounts.values():
                    cache.prepare(part, [s.subfolder for s in plan.slots if s.part == part])
                _finish_a_killed_import(cache)
                _seed(planned)
            else:
                with locks.holding(os.path.join(cache.path, "volumes.lock")):
                    self._volumes_existed = volumes.prepare(
                        planned.setup.engine, cache, plan, planned.facts.image.id
                    )
            cache.mark_used(plan.mounts.values())
        except BaseException:
            os.close(lock_fd)
            raise
        return lock_fd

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
    store, _, settings = planned.setup
    found = [*settings.warnings, *planned.plan.warnings]
    filesystem = mounts.filesystem_of(store.root) if planned.info.local else ""
    if mounts.is_network_filesystem(filesystem):
        found.append(
            f"the store is on a network filesystem ({filesystem}), where hosts can corrupt each "
            "other's caches; set WARMCONTAINER_HOME to a local folder"
        )
    if planned.has_gpu and (problem := planned.facts.machine.gpu_problem):
        found.append(
            f"{problem}, so the GPU architecture may be unknown; see `warmcontainer doctor`"
        )
    if planned.has_gpu:
        facts = planned.facts
        found += old_math.warnings(facts.old_math, facts.machine.names_by_arch, facts.frameworks)
    for warning in found:
        say.warn(warning)
    for note in planned.plan.notes(every=every):
        say(note)


def _repair(planned: Planned) -> bool:
    """Remove what killed containers left. False if that must wait until the cache is idle."""
    cache, is_clean = planned.cache, True
    for slot in planned.plan.slots:
        find = leftovers.FINDERS.get(slot.kind.leftovers)
        if find is None:
            continue
        stamp_path = os.path.join(cache.part_path(slot.part), f"checked-{slot.kind.name}.json")
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            _opened(planned, slot) as fd,
        ):
            if not os.listdir(fd):
                continue
            stamp, started = read_json(stamp_path), time.time()
            since = stamp if isinstance(stamp, float) else 0
            if find(fd, since):
                with cache_users.exclusively(planned.setup.engine, cache) as idle:
                    if not idle:
                        is_clean = False
                        continue
                    for path in find(fd, since):
                        parent, _, name = path.rpartition("/")
                        with tree.folder(fd, parent) as parent_fd:
                            os.unlink(name, dir_fd=parent_fd)
            write_json(stamp_path, started - 0.05)  # File times lag the clock by a tick.
    return is_clean


def _finish_a_killed_import(cache: CacheFolder) -> None:
    if os.path.isdir(os.path.join(cache.path, WAITING)):
        from warmcontainer.store import merge

        merge.finish(cache)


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
