"""Compile an image's modules into its driver cache, on every core."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from warmcontainer.binary.fatbin import read_ptx
from warmcontainer.binary.region import FormatError
from warmcontainer.commands.planning import Setup
from warmcontainer.core import schedule
from warmcontainer.core.compatibility import jit_entry
from warmcontainer.core.facts import Machine
from warmcontainer.core.inventory import Library
from warmcontainer.core.keys import Part
from warmcontainer.core.kinds import DRIVER_MAX_BYTES
from warmcontainer.core.schedule import Job
from warmcontainer.host import driver_cache, image_scan, locks, resources, tree
from warmcontainer.host.cache_folder import CacheFolder
from warmcontainer.host.scratch import scratch
from warmcontainer.host.workers import Outcome, Pool


class Target(NamedTuple):
    setup: Setup
    machine: Machine
    image_id: str
    cache: CacheFolder
    part: Part


class Failure(NamedTuple):
    library: str
    offset: int
    reason: str


@contextlib.contextmanager
def precompiler(target: Target, workers: int, niceness: int = 0) -> Iterator["Precompiler"]:
    """The cache must be prepared and held."""
    with (
        scratch(target.setup.store) as space,
        tree.folder(target.cache.data_path(target.part)) as fd,
    ):
        compiler = Precompiler(target, fd, space.path, workers, niceness)
        try:
            yield compiler
        finally:
            compiler.rest()


class Precompiler:
    """Add libraries, then call `step` while there is `unfinished` work."""

    def __init__(
        self, target: Target, fd: int, workspace: str, workers: int, niceness: int
    ) -> None:
        self.workers = workers
        self.pool = Pool(target.machine, workspace, niceness)
        self.compiled: list[Job] = []
        self.cached: list[Job] = []
        self.failures: list[Failure] = []
        self.written: set[str] = set()
        """The paths of the entries that we added."""
        self._target, self._fd, self._workspace = target, fd, workspace
        self._part_path = target.cache.part_path(target.part)
        self._jobs: dict[str, list[Job]] = {}
        self._copies: dict[str, str] = {}
        self._ranks: dict[str, int] = {}
        self._pending: list[Job] = []
        self._lock_fd: int | None = None
        self._memory_bytes = self._room_bytes = 0

    @property
    def unfinished(self) -> list[Job]:
        return self.pool.running + self._pending

    def jobs_in(self, libraries: Collection[Library]) -> dict[str, list[Job]]:
        """Every module that needs JIT, by library. The first call for one copies it out."""
        new = [library for library in libraries if library.path not in self._jobs]
        if new:
            store, engine, _ = self._target.setup
            folder = os.path.join(self._workspace, f"libraries-{len(self._copies)}")
            os.mkdir(folder)
            paths = [library.path for library in new]
            self._copies |= image_scan.copy_out(engine, store, self._target.image_id, paths, folder)
            self._jobs |= {library.path: list(self._read_jobs(library)) for library in new}
        return {library.path: self._jobs[library.path] for library in libraries}

    def add(self, libraries: Collection[Library], rank: int = 0) -> None:
        """Lower ranks go first, and within a rank the largest, which decides when all is done."""
        before = len(self._pending)
        for jobs in self.jobs_in(libraries).values():
            for job in jobs:
                if job.id not in self._ranks:
                    self._pending.append(job)
                self._ranks[job.id] = min(rank, self._ranks.get(job.id, rank))
        self._pending.sort(key=lambda job: (self._ranks[job.id], -job.ptx_bytes))
        if len(self._pending) > before:
            self._skip_cached()

    def skip(self, module_ids: Collection[str]) -> None:
        self.cached += [job for job in self._pending if job.id in module_ids]
        self._pending = [job for job in self._pending if job.id not in module_ids]

    def step(self, timeout_s: float) -> None:
        if self._pending and self._has_turn():
            while len(self.pool.running) < self.workers and (
                job := schedule.next_job(self._pending, self.pool.running, self._memory_bytes)
            ):
                self._pending.remove(job)
                self.pool.start(job, self._copies[job.library])
        for outcome in self.pool.collect(timeout_s):
            self._install(outcome)

    def rest(self) -> None:
        """End the workers, list the new entries in the index, and give others their turn."""
        self.pool.stop()
        if self._lock_fd is not None:
            try:
                if self.written:
                    driver_cache.rebuild_index(self._fd, self._workspace)
            finally:
                os.close(self._lock_fd)
                self._lock_fd = None

    def _has_turn(self) -> bool:
        """One process compiles for a cache at a time, so that no module is compiled twice."""
        if self._lock_fd is None:
            self._lock_fd = locks.acquire(os.path.join(self._part_path, "compile.lock"), wait=False)
            if self._lock_fd is not None:
                self._memory_bytes = resources.free_memory_bytes() * 3 // 4
                self._skip_cached()
        return self._lock_fd is not None

    def _read_jobs(self, library: Library) -> Iterable[Job]:
        with open(self._copies[library.path], "rb") as file:
            for arch in self._target.machine.archs:
                for module in library.modules:
                    if entry := jit_entry(module, arch):
                        try:
                            ptx = read_ptx(
                                os.pread(file.fileno(), module.size, module.offset), entry
                            )
                        except FormatError as error:
                            self.failures.append(Failure(library.path, module.offset, str(error)))
                            continue
                        name = driver_cache.module_id(arch, ptx)
                        yield Job(name, arch, library.path, module.offset, module.size, entry.size)

    def _skip_cached(self) -> None:
        ledger = self._read_ledger()
        found, self._room_bytes = set(), DRIVER_MAX_BYTES
        for entry in driver_cache.entries(self._fd):
            self._room_bytes -= entry.disk_bytes
            if known := ledger.get((entry.path, str(entry.status.st_size))):
                found |= known
            elif source := driver_cache.read_source(entry):
                found.add(driver_cache.module_id(*source))
        self.skip(found)

    def _read_ledger(self) -> Mapping[tuple[str, str], set[str]]:
        """Which modules gave each entry. It holds whatever the layout of a driver's entries."""
        ledger: dict[tuple[str, str], set[str]] = {}
        path = os.path.join(self._part_path, "ledger")
        with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as file:
            for fields in map(str.split, file):
                if len(fields) == 3:
                    ledger.setdefault((fields[0], fields[1]), set()).add(fields[2])
        return ledger

    def _install(self, outcome: Outcome) -> None:
        job, folder, error = outcome
        with tree.folder(folder) as fd:
            entries = [(f.path, f.status.st_size) for f in driver_cache.entries(fd)]
        self._room_bytes -= 0 if error else sum(size_bytes for _, size_bytes in entries)
        if not error and not entries:
            error = "the driver stored nothing for it"
        elif not error and self._room_bytes < 0:
            error = "the cache would outgrow the driver's limit; choose fewer libraries"
        for path, size_bytes in entries:
            source = os.path.join(folder, path)
            if error:
                os.unlink(source)
                continue
            with open(os.path.join(self._part_path, "ledger"), "a") as ledger:
                ledger.write(f"{path} {size_bytes} {job.id}\n")
            os.chmod(source, 0o666)
            tree.move_in(source, self._fd, path)
            self.written.add(path)
        if error:
            self.failures.append(Failure(job.library, job.offset, error))
        else:
            self.compiled.append(job)
