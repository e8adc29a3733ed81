"""Compile an image's modules into its driver cache, on every core."""

import contextlib
import os
import time
from collections.abc import Collection, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from warmcontainer.binary.fatbin import read_ptx
from warmcontainer.binary.region import FormatError
from warmcontainer.cuda.inventory import Library
from warmcontainer.engine.image_files import files_of
from warmcontainer.engine.scratch import scratch
from warmcontainer.planner.facts import Machine
from warmcontainer.planner.keys import Part
from warmcontainer.planner.kinds import DRIVER_MAX_BYTES
from warmcontainer.precompile import schedule, split_compile
from warmcontainer.precompile.budget import Budget, Start, is_worth_splitting
from warmcontainer.precompile.host_pool import JobResult, Pool
from warmcontainer.precompile.schedule import Job
from warmcontainer.prepare.setup import Setup
from warmcontainer.scan import image_scan
from warmcontainer.store import driver_cache
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.ledger import Ledger
from warmcontainer.system import locks, resources, tree
from warmcontainer.text.units import format_duration

_TRUST_ESTIMATES_FOR_S = 30
_FEED_EVERY_S = 0.03


class Rank(IntEnum):
    """How sure it is that the workload needs a module. Lower ranks are compiled first."""

    NEEDED = 0
    """It was asked for, or the workload was seen to load its library."""
    EXPECTED = 1
    """It is in a framework's own library."""
    GUESSED = 2


class CompileTarget(NamedTuple):
    """The image to compile for, and the driver part to compile into."""

    setup: Setup
    machine: Machine
    image_id: str
    cache: CacheFolder
    part: Part
    reserved: str = ""
    """A container of the image to read its files through. By default one is created."""

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.cache, self.part, self.image_id)


class Progress(NamedTuple):
    """How far the needed modules are."""

    done_modules: int
    total_modules: int
    done_share: float
    left_s: float

    def __str__(self) -> str:
        left = f", about {format_duration(self.left_s)} left"
        return (
            f"{self.done_modules}/{self.total_modules} modules{left if self.done_share < 1 else ''}"
        )


class Failure(NamedTuple):
    """A module that could not be compiled."""

    library: str
    offset: int
    reason: str


@contextlib.contextmanager
def precompiler(target: CompileTarget, niceness: int = 0) -> Iterator["Precompiler"]:
    """Yield a precompiler, and end its workers afterwards. The cache must be prepared and held."""
    with (
        scratch(target.setup.store) as space,
        tree.folder(target.cache.data_path(target.part)) as fd,
    ):
        compiler = Precompiler(target, fd, space.path, niceness)
        try:
            yield compiler
        finally:
            compiler.rest()


class Precompiler:
    """Queues the modules of libraries, and compiles them.

    Add libraries, then call `step` while there is `unfinished` work.
    """

    def __init__(self, target: CompileTarget, fd: int, workspace: str, niceness: int) -> None:
        self.pool = Pool(target.machine, workspace, niceness)
        self.compiled: list[Job] = []
        self.cached: list[Job] = []
        self.failures: list[Failure] = []
        self.written: set[str] = set()
        """The paths of the entries that we added."""
        self.spare_cores = 0
        """To leave to the workload."""
        self._target, self._fd, self._workspace = target, fd, workspace
        self._jobs: dict[str, list[Job]] = {}
        self._copies: dict[str, str] = {}
        self._ranks: dict[str, Rank] = {}
        self._pending: list[Job] = []
        self._trials: dict[int, split_compile.Trial] = {}
        self._lock_fd: int | None = None
        self._cores = resources.usable_cores()
        self._memory_bytes = self._room_bytes = 0
        self._spent_s = self._foreseen_s = float(_TRUST_ESTIMATES_FOR_S)
        self._fed_at = 0.0

    @property
    def unfinished(self) -> list[Job]:
        """The jobs that are running or waiting."""
        return [start.job for start in self.pool.running] + self._pending

    @property
    def budget(self) -> Budget:
        """The cores and memory that may be used now."""
        jobs = self._target.setup.settings.jobs
        cores = schedule.worker_limit(self._target.machine, self._cores - self.spare_cores, jobs)
        archs = [arch for arch, trial in self._trials.items() if not trial.has_failed]
        return Budget(cores, self._memory_bytes, archs)

    def progress(self) -> Progress:
        """Return the progress of the needed modules.

        The pace of finished ones corrects the estimate.
        """
        pending = [job for job in self._pending if self._ranks[job.id] == Rank.NEEDED]
        running = [r for r in self.pool.measure() if self._ranks[r.start.job.id] == Rank.NEEDED]
        done = [job for job in self.compiled if self._ranks[job.id] == Rank.NEEDED]
        left = [*pending, *(other.start.job for other in running)]
        share = 1 - sum(j.cost_s for j in left) / (sum(j.cost_s for j in (*done, *left)) or 1)
        left_s = self.budget.estimate_s(pending, running) * self._spent_s / self._foreseen_s
        return Progress(len(done), len(done) + len(left), share, left_s)

    def jobs_in(self, libraries: Collection[Library]) -> dict[str, list[Job]]:
        """Return every module that needs JIT, by library. The first call for one copies it out."""
        new = [library for library in libraries if library.path not in self._jobs]
        if new:
            target = self._target
            store, engine = target.setup.store, target.setup.engine
            folder = os.path.join(self._workspace, f"libraries-{len(self._copies)}")
            os.mkdir(folder)
            paths = [library.path for library in new]
            with files_of(engine, store, target.image_id, reserved=target.reserved) as files:
                self._copies |= image_scan.copy_out(
                    files, paths, folder, lambda _: self._feed_workers()
                )
            self._jobs |= {library.path: list(self._read_jobs(library)) for library in new}
        return {library.path: self._jobs[library.path] for library in libraries}

    def add(self, libraries: Collection[Library], rank: Rank = Rank.NEEDED) -> None:
        """Queue the libraries' modules that the cache lacks.

        Lower ranks go first, and within a rank the largest, which decides when all is done.
        """
        found = self.jobs_in(libraries)
        before = len(self._pending)
        for jobs in found.values():
            for job in jobs:
                if job.id not in self._ranks:
                    self._pending.append(job)
                self._ranks[job.id] = min(rank, self._ranks.get(job.id, rank))
        self._pending.sort(key=lambda job: (self._ranks[job.id], -job.cost_s))
        if len(self._pending) > before:
            self._skip_cached()
        for job in filter(is_worth_splitting, self._pending):
            store, settings = self._target.setup.store, self._target.setup.settings
            if settings.split and job.arch not in self._trials:
                self._trials[job.arch] = split_compile.Trial(store, self._target.machine, job.arch)
        self._note_shortfall()

    def skip(self, module_ids: Collection[str]) -> None:
        """Take modules off the queue, and count them as cached."""
        self.cached += [job for job in self._pending if job.id in module_ids]
        self._pending = [job for job in self._pending if job.id not in module_ids]

    def keep_only(self, libraries: Collection[Library]) -> None:
        """Take back the jobs of other libraries that have not started. `add` brings them again."""
        paths = {library.path for library in libraries}
        for job in [job for job in self._pending if job.library not in paths]:
            self._pending.remove(job)
            del self._ranks[job.id]

    def step(self, timeout_s: float) -> None:
        """Start the jobs that fit, and install those that end within `timeout_s`."""
        if self._pending and self._has_turn():
            while start := self._next_start():
                self._pending.remove(start.job)
                self.pool.start(start, self._copies[start.job.library])
        for outcome in self.pool.collect(timeout_s):
            self._install(outcome)

    def rest(self) -> None:
        """End the workers, list the new entries in the index, and give others their turn."""
        if self._lock_fd is not None:
            self._note_shortfall()
        self.pool.stop()
        if self._lock_fd is not None:
            try:
                if self.written:
                    driver_cache.rebuild_index(self._fd, self._workspace)
            finally:
                os.close(self._lock_fd)
                self._lock_fd = None

    def _feed_workers(self) -> None:
        """Keep the workers busy during the seconds that reading a library takes."""
        if self._pending and time.monotonic() - self._fed_at > _FEED_EVERY_S:
            self.step(0)
            self._fed_at = time.monotonic()

    def _next_start(self) -> Start | None:
        """Return the next job to start.

        The jobs of the best rank are planned to end together, since they are waited for.
        """
        best = [j for j in self._pending if self._ranks[j.id] == self._ranks[self._pending[0].id]]
        return self.budget.next_start(best, self.pool.measure())

    def _note_shortfall(self) -> None:
        """Record how many needed modules are left, for the status line of other starts."""
        total = sum(rank < Rank.GUESSED for rank in self._ranks.values())
        if total:
            left = sum(self._ranks[job.id] < Rank.GUESSED for job in self.unfinished)
            self._target.ledger.note_shortfall(left, total)

    def _has_turn(self) -> bool:
        """Take the cache's compile lock if it is free, and return whether we have it.

        One process compiles for a cache at a time, so that no module is compiled twice.
        """
        if self._lock_fd is None:
            folder = self._target.cache.part_path(self._target.part)
            self._lock_fd = locks.acquire(os.path.join(folder, "compile.lock"), wait=False)
            if self._lock_fd is not None:
                self._memory_bytes = resources.free_memory_bytes() * 3 // 4
                self._skip_cached()
        return self._lock_fd is not None

    def _read_jobs(self, library: Library) -> Iterable[Job]:
        """Yield a job for each module of a copied library, on each of this host's architectures."""
        with open(self._copies[library.path], "rb") as file:
            for arch in self._target.machine.archs:
                for module, entry, is_relocatable in schedule.jit_modules(library, arch):
                    self._feed_workers()
                    try:
                        ptx = read_ptx(os.pread(file.fileno(), module.size, module.offset), entry)
                    except FormatError as error:
                        self.failures.append(Failure(library.path, module.offset, str(error)))
                        continue
                    options = (b"-c" if is_relocatable else b"") + entry.options.encode("latin-1")
                    name = driver_cache.Source(arch, ptx, options).id
                    place = (library.path, module.offset, module.size)
                    kernels = max(1, ptx.count(b".entry "))
                    yield Job(name, arch, *place, entry.size, kernels, is_relocatable)

    def _skip_cached(self) -> None:
        """Take the modules that the cache has off the queue, and work out the room left."""
        ledger = self._target.ledger.modules()
        found, self._room_bytes = set(), DRIVER_MAX_BYTES
        for entry in driver_cache.entries(self._fd):
            self._room_bytes -= entry.disk_bytes
            if known := ledger.get((entry.path, entry.status.st_size)):
                found |= known
            elif source := driver_cache.read_source(entry):
                found.add(source.id)
        self.skip(found)

    def _install(self, outcome: JobResult) -> None:
        """Move a finished job's entries into the cache, or record its failure."""
        (job, threads), folder, error, cpu_s = outcome
        if threads > 1 and not error:
            try:
                self._trials[job.arch].must_pass()
                for path in _entries_in(folder):
                    split_compile.refile(folder, path, threads)
            except ValueError as fault:
                error = str(fault)
        entries = _entries_in(folder)
        if not error:
            self._room_bytes -= sum(entries.values())
            if not entries:
                error = "the driver stored nothing for it"
            elif self._room_bytes < 0:
                error = "the cache would outgrow the driver's limit; choose fewer libraries"
        for path, size_bytes in entries.items():
            source = os.path.join(folder, path)
            if error:
                os.unlink(source)
                continue
            self._target.ledger.add(path, size_bytes, job.id, cpu_s / len(entries))
            os.chmod(source, 0o666)
            tree.move_in(source, self._fd, path)
            self.written.add(path)
        if not error:
            self.compiled.append(job)
            self._spent_s, self._foreseen_s = self._spent_s + cpu_s, self._foreseen_s + job.cost_s
        elif threads > 1:
            self._pending.insert(0, job._replace(kernels=1))  # Once more, plainly.
        else:
            self.failures.append(Failure(job.library, job.offset, error))
            where = f"{self._target.cache.name}: {job.library} at {job.offset:#x}"
            self._target.setup.store.note_failure(f"precompiling for {where}: {error}")


def _entries_in(folder: str) -> dict[str, int]:
    """Return the size of each entry in a worker's folder, by path."""
    with tree.folder(folder) as fd:
        return {entry.path: entry.status.st_size for entry in driver_cache.entries(fd)}
