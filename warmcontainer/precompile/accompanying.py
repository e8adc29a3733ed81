"""The life of the process beside a container: wait for a sign, scan, then precompile."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from warmcontainer.config.settings import Layer, Settings
from warmcontainer.cuda import old_math, toolkit
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.engine import cache_users
from warmcontainer.engine.client import Engine
from warmcontainer.engine.endpoint import Endpoint
from warmcontainer.gpu import detect
from warmcontainer.planner.keys import Part, digest
from warmcontainer.precompile import schedule, user_terminal
from warmcontainer.precompile.follow_workload import GIVE_UP_AFTER_S, TICK_S, Follower, Sighting
from warmcontainer.precompile.index_lease import IndexLease
from warmcontainer.precompile.new_entries import NewEntries
from warmcontainer.precompile.precompiler import CompileTarget, precompiler
from warmcontainer.prepare.setup import Setup
from warmcontainer.scan.image_scan import scan_image
from warmcontainer.store import ledger
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import Store
from warmcontainer.system import locks, tree

_ENGINE_POLL_S = 0.25
_GUESS_AFTER_S, _AWAIT_START_S = 2.5, 60
_WORKER_NICENESS = 19
_MANY_MODULES = 3


def accompany(request: Mapping[str, Any], started: float) -> None:
    """`request` is a `companion_request`."""
    # With automatic grouping, a session competes with others by this value alone.
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as file:
        file.write("19")
    url, cli = request["endpoint"]
    settings = Settings([Layer("run", request["settings"])])
    setup = Setup(Store(request["store"]), Engine(Endpoint(url, tuple(cli))), settings)
    cache = CacheFolder(setup.store, request["cache"])
    companion = _Companion(setup, cache, request)
    name = f"companion-{digest([request['image_id'], request['part']])}"
    with (
        setup.store.noting_failure(f"precompiling for {cache.name}"),
        locks.holding(os.path.join(cache.path, name), wait=False) as first,
    ):
        while first and request["later"] and not companion.is_running():
            if time.time() - started > _AWAIT_START_S:
                return
            time.sleep(_ENGINE_POLL_S)
        if first and request["part"]:
            companion.precompile(Part.from_json(request["part"]), started)
        elif first:
            if request["detached"]:
                user_terminal.is_released(GIVE_UP_AFTER_S)
            if companion.is_needed():
                companion.scan(lambda: None)


class _Companion:
    def __init__(self, setup: Setup, cache: CacheFolder, request: Mapping[str, Any]) -> None:
        self._setup, self._cache, self._request = setup, cache, request
        self._machine = detect.machine(setup.store)
        self._asked_at = -_ENGINE_POLL_S

    def is_needed(self) -> bool:
        """Whether any container is still on the cache."""
        if not user_terminal.is_released() or time.monotonic() - self._asked_at < _ENGINE_POLL_S:
            return True
        return self.is_running()

    def is_running(self) -> bool:
        self._asked_at = time.monotonic()
        return cache_users.of_engine(self._setup.engine).are_running_on(self._cache)

    def scan(self, meanwhile: Callable[[], None]) -> Inventory:
        found = scan_image(
            self._setup.engine, self._setup.store, self._request["image_id"], lambda _: meanwhile()
        )
        if self._request["warns"]:
            for text in old_math.warnings(
                found.old_math, self._machine.names_by_arch, found.frameworks
            ):
                user_terminal.say.warn(text)
        return found

    def precompile(self, part: Part, started: float) -> None:
        request, machine = self._request, self._machine
        target = CompileTarget(self._setup, machine, request["image_id"], self._cache, part)
        with (
            tree.folder(self._cache.data_path(part)) as fd,
            contextlib.closing(IndexLease(fd)) as lease,
        ):
            start = _Start(NewEntries(fd, started), lease)
            # Scanning would slow a short workload that compiles little or nothing.
            has_guessed = target.ledger.state == ledger.GUESSED and self._cache.is_filled(part)
            patience_s = GIVE_UP_AFTER_S if has_guessed else _GUESS_AFTER_S
            while not start.shows_much_to_come() and time.time() - started < patience_s:
                if not self.is_needed():
                    return
                time.sleep(TICK_S)
                start.look()
            if not self.is_needed() or (has_guessed and not start.seen):
                return
            inventory = self.scan(start.look)
            if not schedule.needing_jit(inventory.libraries, machine.archs):
                target.ledger.settle(ledger.NATIVE)
                return
            if toolkit.compat_in_use(inventory, request["env"], machine.driver, request["toolkit"]):
                target.ledger.settle(ledger.GUESSED)
                return
            quiet = self._setup.settings.quiet
            with (
                locks.holding(self._cache.lock_path, shared=True),
                precompiler(target, _WORKER_NICENESS) as compiler,
            ):
                follower = Follower(compiler, lease, inventory, machine.archs, request)
                for sighting in start.seen:
                    follower.observe(sighting)
                for progress in follower.follow(start.entries, self.is_needed, target.ledger):
                    if not quiet:
                        user_terminal.say(f"compiling on {compiler.budget.cores} cores: {progress}")


class _Start:
    """What the workload compiles before the image's libraries are known."""

    def __init__(self, entries: NewEntries, lease: IndexLease) -> None:
        self.entries, self._lease = entries, lease
        self.seen: list[Sighting] = []
        self._looked_at, self._is_held = 0.0, False

    def look(self) -> None:
        """An old framework is stopped at once: its next module could take minutes alone."""
        if time.monotonic() - self._looked_at >= TICK_S:
            self._looked_at = time.monotonic()
            for source in self.entries.take(()):
                self.seen.append(source)
                if source and schedule.predates_lazy_loading(source.ptx):
                    self._is_held = self._is_held or schedule.is_a_frameworks(source.ptx)
            self._lease.set(self._is_held and len(os.sched_getaffinity(0)) > 1)

    def shows_much_to_come(self) -> bool:
        return len(self.seen) >= _MANY_MODULES or any(
            source is None or schedule.predates_lazy_loading(source.ptx) for source in self.seen
        )
