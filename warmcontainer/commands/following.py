"""Precompile beside a running container, guided by what it is seen to compile.

Each entry that the workload adds holds the PTX it came from, which names the library it is in.
"""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from warmcontainer.commands import background
from warmcontainer.commands.companion import is_released
from warmcontainer.commands.planning import Setup
from warmcontainer.commands.precompile import Precompiler, Target, precompiler
from warmcontainer.commands.scanning import inventory_of
from warmcontainer.core import schedule
from warmcontainer.core.inventory import Inventory, Library
from warmcontainer.core.keys import Part, digest
from warmcontainer.core.library_choice import likely_libraries, related_libraries
from warmcontainer.core.schedule import Job
from warmcontainer.core.settings import Settings
from warmcontainer.errors import WarmcontainerError
from warmcontainer.host import cache_users, driver_cache, gpu, locks, resources, tree
from warmcontainer.host.cache_folder import CacheFolder
from warmcontainer.host.endpoint import Endpoint
from warmcontainer.host.engine import Engine
from warmcontainer.host.index_lease import IndexLease
from warmcontainer.host.new_entries import NewEntries
from warmcontainer.host.store import Store, write_json

_TICK_S = 0.03
_ENGINE_POLL_S = 0.25
_GUESS_AFTER_S = 2.5
_GIVE_UP_AFTER_S = 300
_WORKER_NICENESS = 19
# A lazily loaded library is worth compiling whole only once the workload keeps coming back to it.
_LAZY_MODULES_BEFORE_ALL = 3
_EMPTY_MODULE_BYTES = 200
_SEEN, _GUESSED = 0, 1


def accompany(request: Mapping[str, Any], started: float) -> None:
    """`request` is a `background.companion_request`. Nobody hears of a failure here."""
    # With automatic grouping, a session competes with others by this value alone.
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as file:
        file.write("19")
    url, cli = request["endpoint"]
    setup = Setup(Store(request["store"]), Engine(Endpoint(url, tuple(cli))), Settings())
    cache = CacheFolder(setup.store, request["cache"])
    presence = _Presence(setup.engine, cache)
    lock_path = os.path.join(
        cache.path, f"companion-{digest([request['image_id'], request['part']])}"
    )
    with (
        contextlib.suppress(WarmcontainerError, OSError),
        locks.holding(lock_path, wait=False) as first,
    ):
        if not first:
            return
        if request["part"] is None:
            if request["detached"]:
                is_released(_GIVE_UP_AFTER_S)
            if presence.check():
                inventory_of(setup, request["image_id"])
            return
        part = Part.from_json(request["part"])
        target = Target(setup, gpu.machine(setup.store), request["image_id"], cache, part)
        with tree.folder(cache.data_path(part)) as fd:
            _precompile(target, request, NewEntries(fd, started), presence)


class _Presence:
    """Whether any container is still on the cache."""

    def __init__(self, engine: Engine, cache: CacheFolder) -> None:
        self._engine, self._cache = engine, cache
        self._asked_at = -_ENGINE_POLL_S

    def check(self) -> bool:
        if not is_released() or time.monotonic() - self._asked_at < _ENGINE_POLL_S:
            return True
        self._asked_at = time.monotonic()
        return cache_users.of_engine(self._engine).are_running_on(self._cache)


def _precompile(
    target: Target, request: Mapping[str, Any], entries: NewEntries, presence: _Presence
) -> None:
    # Scanning would slow a short workload that compiles little or nothing.
    seen: list[tuple[int, bytes] | None] = []
    while not _shows_much_to_come(seen) and time.time() - entries.since < _GUESS_AFTER_S:
        if not presence.check():
            return
        time.sleep(_TICK_S)
        seen += entries.take(())
    if not presence.check():
        return
    inventory = inventory_of(target.setup, target.image_id)
    marker = background.marker_path(target.cache, target.part, target.image_id)
    compat = schedule.active_compat_driver(inventory, request["env"], target.machine.driver)
    if compat or not schedule.needing_jit(inventory.libraries, target.machine.archs):
        write_json(marker, background.NATIVE)
        return
    # One core is the workload's.
    workers = schedule.worker_limit(target.machine, resources.usable_cores() - 1, request["jobs"])
    with (
        locks.holding(target.cache.lock_path, shared=True),
        precompiler(target, workers, _WORKER_NICENESS) as compiler,
    ):
        follower = _Follower(compiler, inventory, target.machine.archs, request)
        for source in seen:
            follower.observe(source)
        follower.follow(entries, presence)
        if not compiler.unfinished and (compiler.compiled or compiler.cached):
            write_json(marker, background.DONE)


def _shows_much_to_come(seen: list[tuple[int, bytes] | None]) -> bool:
    return len(seen) >= _LAZY_MODULES_BEFORE_ALL or any(
        source is None or schedule.predates_lazy_loading(source[1]) for source in seen
    )


class _Follower:
    def __init__(
        self,
        compiler: Precompiler,
        inventory: Inventory,
        archs: list[int],
        request: Mapping[str, Any],
    ) -> None:
        self._compiler, self._inventory = compiler, inventory
        self._libraries = schedule.needing_jit(inventory.libraries, archs)
        likely = likely_libraries(inventory, request["argv"], request["env"], request["workdir"])
        self._likely = schedule.needing_jit(likely, archs)
        self._eager = {
            library.path
            for library in self._libraries
            if schedule.loads_eagerly(library, archs, request["env"])
        }
        self._modules_seen: Counter[str] = Counter()
        self._awaited: set[str] = set()
        self._pace = (time.monotonic(), 0.0, True)

    def follow(self, entries: NewEntries, presence: _Presence) -> None:
        compiler, lease = self._compiler, IndexLease(entries.fd)
        guessed, active_at = False, time.monotonic()
        try:
            while presence.check() and time.monotonic() - active_at < _GIVE_UP_AFTER_S:
                for source in entries.take(compiler.written):
                    self.observe(source)
                    active_at = time.monotonic()
                waited_for = any(job.id in self._awaited for job in compiler.unfinished)
                lease.set(waited_for and self._workers_keep_pace())
                if compiler.unfinished:
                    compiler.step(_TICK_S)
                    active_at = time.monotonic()
                else:
                    compiler.rest()
                    time.sleep(_TICK_S * 5 if guessed else 0)
                if not guessed:
                    compiler.add([lib for lib in self._likely if lib.path in self._eager], _GUESSED)
                    guessed = True
        finally:
            lease.set(False)

    def observe(self, source: tuple[int, bytes] | None) -> None:
        compiler = self._compiler
        if source is None:
            compiler.add(self._likely, _GUESSED)
            return
        module = driver_cache.module_id(*source)
        suspects = self._holding(module, *source)
        self._modules_seen.update(library.path for library in suspects)
        eager = [library for library in suspects if library.path in self._eager]
        lazy = [
            library
            for library in suspects
            if library not in eager and self._modules_seen[library.path] >= _LAZY_MODULES_BEFORE_ALL
        ]
        compiler.add(lazy, _GUESSED)
        if eager:
            # One module alone may have been loaded by hand, but nobody loads an empty one by hand.
            is_sure = len(source[1]) < _EMPTY_MODULE_BYTES or self._modules_seen[eager[0].path] > 1
            awaited = self._put_first(eager)
            self._awaited |= {job.id for job in awaited if is_sure}
        compiler.skip([module])

    def _holding(self, module: str, arch: int, ptx: bytes) -> list[Library]:
        """The libraries that hold this module. Sizes narrow down which are worth copying out."""
        # A library pads its PTX with up to a few words of zeros.
        fitting = [
            library
            for library in self._libraries
            if any(0 <= e.size - len(ptx) <= 16 for e in schedule.jit_entries(library, [arch]))
        ]
        likely = [library for library in fitting if library in self._likely]
        for libraries in (likely, fitting):
            jobs = self._compiler.jobs_in(libraries)
            if found := [lib for lib in libraries if any(j.id == module for j in jobs[lib.path])]:
                return found
        return []

    def _put_first(self, suspects: list[Library]) -> Collection[Job]:
        """The workload is loading all of one of `suspects`. Returns what it should wait for."""
        compiler = self._compiler
        related = [
            other
            for library in suspects
            for other in related_libraries(self._inventory, library)
            if other in self._libraries
            and other.path in self._eager
            and (other in self._likely or not self._likely)
        ]
        compiler.add([*suspects, *related], _GUESSED)
        unfinished = {job.id for job in compiler.unfinished}

        def left_of(libraries: list[Library]) -> list[Job]:
            jobs = {job.id: job for found in compiler.jobs_in(libraries).values() for job in found}
            return [job for job in jobs.values() if job.id in unfinished]

        awaited = schedule.worth_waiting_for(
            [left_of([*suspects, *related]), left_of(suspects)],
            [left_of([library]) for library in suspects],
            compiler.workers,
        )
        first = {job.library for job in awaited} or {
            lib.path for lib in suspects[: len(suspects) == 1]
        }
        compiler.add([library for library in self._libraries if library.path in first], _SEEN)
        return awaited

    def _workers_keep_pace(self) -> bool:
        """On a busy host our low priority may starve the workers; then waiting would be a loss."""
        measured_at, cpu_before_s, verdict = self._pace
        if (elapsed_s := time.monotonic() - measured_at) > 2:
            pool = self._compiler.pool
            cpu_s = pool.cpu_seconds()
            verdict = not 0 <= cpu_s - cpu_before_s < elapsed_s * min(1.5, 0.6 * len(pool.running))
            self._pace = (time.monotonic(), cpu_s, verdict and bool(pool.running))
        return self._pace[2]
