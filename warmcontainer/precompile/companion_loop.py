"""The life of the process beside a container: wait for a sign, scan, then precompile."""

import contextlib
import functools
import os
import threading
import time

from warmcontainer.cuda import miscomputing, toolkit
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.engine import cache_users
from warmcontainer.engine.reservation import Reservation
from warmcontainer.gpu import detect
from warmcontainer.planner.keys import Part, digest
from warmcontainer.precompile import schedule, user_terminal
from warmcontainer.precompile.companion_request import CompanionRequest
from warmcontainer.precompile.early_watcher import EarlyWatcher
from warmcontainer.precompile.follow_workload import GIVE_UP_AFTER_S, TICK_S, Follower
from warmcontainer.precompile.index_lease import IndexLease
from warmcontainer.precompile.new_entries import NewEntries
from warmcontainer.precompile.precompiler import CompileTarget, Precompiler, precompiler
from warmcontainer.prepare.setup import Setup
from warmcontainer.scan.build_inventory import OnLibrary, ignore
from warmcontainer.scan.image_scan import OnRead, scan_image
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.ledger import LedgerState
from warmcontainer.system import locks, processes, tree

_ENGINE_POLL_S = 0.25
_GUESS_AFTER_S, _AWAIT_START_S = 2.5, 60
_WORKER_NICENESS = 19


def accompany(
    setup: Setup, cache: CacheFolder, request: CompanionRequest, is_dropped: threading.Event
) -> None:
    """Scan or precompile for a container, unless another companion does so already.

    `is_dropped` is set once the container that was reserved for this is gone.
    """
    # With automatic grouping, a session competes with others by this value alone.
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as file:
        file.write("19")
    companion, started = _Companion(setup, cache, request), request["started"]
    name = f"companion-{digest([request['image_id'], request['part']])}"
    with locks.holding(os.path.join(cache.path, name), wait=False) as first:
        last_awaited = started
        while first and request["later"] and not companion.is_running():
            if not processes.is_released():  # Compose may be waiting for another service.
                last_awaited = time.time()
            if time.time() - last_awaited > _AWAIT_START_S or is_dropped.wait(_ENGINE_POLL_S):
                return
        if first and request["part"]:
            companion.precompile(Part.from_json(request["part"]), started)
        elif first:
            if request["detached"]:
                processes.is_released(GIVE_UP_AFTER_S)
            if companion.is_needed():
                companion.scan()


class _Companion:
    """The work of one companion."""

    def __init__(self, setup: Setup, cache: CacheFolder, request: CompanionRequest) -> None:
        self._setup, self._cache, self._request = setup, cache, request
        self._reserved = Reservation(*request["reservation"]).container
        self._machine = detect.machine(setup.store)
        self._asked_at = -_ENGINE_POLL_S

    def is_needed(self) -> bool:
        """Return whether any container is still on the cache.

        The engine is asked only now and then.
        """
        if not processes.is_released() or time.monotonic() - self._asked_at < _ENGINE_POLL_S:
            return True
        return self.is_running()

    def is_running(self) -> bool:
        """Ask the engine whether a container is running on the cache."""
        self._asked_at = time.monotonic()
        return cache_users.of_engine(self._setup.engine).are_running_on(self._cache)

    def scan(self, on_read: OnRead = ignore, on_library: OnLibrary = ignore) -> Inventory:
        """Scan the image, and warn if it has libraries that give wrong numbers."""
        store, engine = self._setup.store, self._setup.engine
        image_id = self._request["image_id"]
        will_copy = bool(self._request["part"])
        found = scan_image(engine, store, image_id, on_read, on_library, self._reserved, will_copy)
        if self._request["warns"]:
            for text in miscomputing.warnings(
                found.miscomputing_libraries, self._machine.names_by_arch, found.frameworks
            ):
                user_terminal.say.warn(text)
        return found

    def precompile(self, part: Part, started: float) -> None:
        """Wait until the workload compiles, scan its image, and then compile ahead of it."""
        request, machine = self._request, self._machine
        target = CompileTarget(
            self._setup, machine, request["image_id"], self._cache, part, self._reserved
        )
        with (
            tree.folder(self._cache.data_path(part)) as fd,
            contextlib.closing(IndexLease(fd)) as lease,
            contextlib.ExitStack() as stack,
        ):

            @functools.cache
            def get_compiler() -> Precompiler:
                stack.enter_context(locks.holding(self._cache.lock_path, shared=True))
                return stack.enter_context(precompiler(target, _WORKER_NICENESS))

            entries = NewEntries(fd, started)
            watcher = EarlyWatcher(entries, lease, get_compiler, machine.archs, request["env"])
            # Scanning would slow a short workload that compiles little or nothing.
            has_guessed = target.ledger.state == LedgerState.GUESSED and self._cache.is_filled(part)
            wait_s = GIVE_UP_AFTER_S if has_guessed else _GUESS_AFTER_S
            while not watcher.expects_many_modules() and time.time() - started < wait_s:
                if not self.is_needed():
                    return
                time.sleep(TICK_S)
                watcher.poll()
            if not self.is_needed() or (has_guessed and not watcher.seen):
                return
            inventory = self.scan(lambda _: watcher.poll(), watcher.note_library)
            if not schedule.needing_jit(inventory.libraries, machine.archs):
                target.ledger.settle(LedgerState.NATIVE)
                return
            if toolkit.compat_in_use(inventory, request["env"], machine.driver, request["toolkit"]):
                target.ledger.settle(LedgerState.GUESSED)
                return
            compiler = get_compiler()
            follower = Follower(compiler, lease, inventory, machine.archs, request)
            for entry in watcher.seen:
                follower.observe(entry)
            for progress in follower.follow(entries, self.is_needed, target.ledger):
                if not self._setup.settings.quiet:
                    user_terminal.say(f"compiling on {compiler.budget.cores} cores: {progress}")
