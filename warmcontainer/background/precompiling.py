"""Wait for a sign that a container compiles, scan its image, and then compile ahead of it."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable

from warmcontainer.background import user_terminal
from warmcontainer.background.companion_request import CompanionRequest, Precompiling
from warmcontainer.background.container import Containers, await_start
from warmcontainer.cuda import miscomputing, toolkit
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.engine.reservation import Reservation
from warmcontainer.gpu import detect
from warmcontainer.planner.keys import Part, digest
from warmcontainer.precompile import schedule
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

_GUESS_AFTER_S = 2.5
_WORKER_NICENESS = 19


def accompany(
    setup: Setup,
    cache: CacheFolder,
    request: CompanionRequest,
    job: Precompiling,
    is_dropped: threading.Event,
) -> None:
    """Scan or precompile for a container, unless another companion does so already.

    `is_dropped` is set once the container that was reserved for this is gone.
    """
    # With automatic grouping, a session competes with others by this value alone.
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as file:
        file.write("19")
    containers, image_id = Containers(setup.engine, cache), request["image_id"]
    work, name = _Work(setup, cache, image_id, job), f"companion-{digest([image_id, job['part']])}"
    with locks.holding(os.path.join(cache.path, name), wait=False) as first:
        if not first or (request["later"] and not await_start(containers.are_running, is_dropped)):
            return
        if job["part"]:
            work.precompile(Part.from_json(job["part"]), lambda: not containers.have_ended())
            return
        if request["detached"]:
            processes.is_released(GIVE_UP_AFTER_S)
        if not containers.have_ended():
            work.scan()


class _Work:
    def __init__(self, setup: Setup, cache: CacheFolder, image_id: str, job: Precompiling) -> None:
        self._setup, self._cache, self._image_id, self._job = setup, cache, image_id, job
        self._reserved = Reservation(*job["reservation"]).container
        self._machine = detect.machine(setup.store)

    def scan(self, on_read: OnRead = ignore, on_library: OnLibrary = ignore) -> Inventory:
        """Scan the image, and warn if it has libraries that give wrong numbers."""
        store, engine = self._setup.store, self._setup.engine
        image_id = self._image_id
        will_copy = bool(self._job["part"])
        found = scan_image(engine, store, image_id, on_read, on_library, self._reserved, will_copy)
        if self._job["warns"]:
            for text in miscomputing.warnings(
                found.miscomputing_libraries, self._machine.names_by_arch, found.frameworks
            ):
                user_terminal.say.warn(text)
        return found

    def precompile(self, part: Part, is_needed: Callable[[], bool]) -> None:
        """Wait until the workload compiles, scan its image, and then compile ahead of it."""
        job, machine, started = self._job, self._machine, self._job["started"]
        target = CompileTarget(
            self._setup, machine, self._image_id, self._cache, part, self._reserved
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
            watcher = EarlyWatcher(entries, lease, get_compiler, machine.archs, job["env"])
            # Scanning would slow a short workload that compiles little or nothing.
            has_guessed = target.ledger.state == LedgerState.GUESSED and self._cache.is_filled(part)
            wait_s = GIVE_UP_AFTER_S if has_guessed else _GUESS_AFTER_S
            while not watcher.expects_many_modules() and time.time() - started < wait_s:
                if not is_needed():
                    return
                time.sleep(TICK_S)
                watcher.poll()
            if not is_needed() or (has_guessed and not watcher.seen):
                return
            inventory = self.scan(lambda _: watcher.poll(), watcher.note_library)
            if not schedule.needing_jit(inventory.libraries, machine.archs):
                target.ledger.settle(LedgerState.NATIVE)
                return
            if toolkit.compat_in_use(inventory, job["env"], machine.driver, job["toolkit"]):
                target.ledger.settle(LedgerState.GUESSED)
                return
            compiler = get_compiler()
            command = (job["argv"], job["env"], job["workdir"])
            follower = Follower(compiler, lease, inventory, machine.archs, command)
            for entry in watcher.seen:
                follower.observe(entry)
            for progress in follower.follow(entries, is_needed, target.ledger):
                if not self._setup.settings.quiet:
                    user_terminal.say(f"compiling on {compiler.budget.cores} cores: {progress}")
