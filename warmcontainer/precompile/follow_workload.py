"""Precompile beside a running container, guided by what it is seen to compile.

Each entry that the workload adds holds the PTX it came from, which names the library it is in.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from warmcontainer.cuda import library_choice
from warmcontainer.cuda.inventory import Inventory, Library
from warmcontainer.precompile import schedule
from warmcontainer.precompile.index_lease import IndexLease
from warmcontainer.precompile.new_entries import NewEntries
from warmcontainer.precompile.precompiler import Precompiler, Progress, Rank
from warmcontainer.precompile.schedule import Job
from warmcontainer.store import ledger
from warmcontainer.store.driver_cache import Source
from warmcontainer.store.ledger import LedgerState

NewEntry = Source | None
TICK_S, GIVE_UP_AFTER_S = 0.03, 300
_FIRST_REPORT_S, _REPORT_EVERY_S = 3, 15
# A lazily loaded library is worth compiling whole only once the workload keeps coming back to it.
_LAZY_MODULES_BEFORE_ALL = 3
_EMPTY_MODULE_BYTES = 200


class _Pace(NamedTuple):
    """The last measurement of whether the workers get enough CPU time to be worth waiting for."""

    measured_at: float
    cpu_s: float
    is_enough: bool


class Follower:
    """Orders the compiles by what the workload loads, and makes it wait where that is faster."""

    def __init__(
        self,
        compiler: Precompiler,
        lease: IndexLease,
        inventory: Inventory,
        archs: list[int],
        command: tuple[Sequence[str], Mapping[str, str], str],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._compiler, self._lease = compiler, lease
        self._inventory, self._clock = inventory, clock
        self._libraries = schedule.needing_jit(inventory.libraries, archs)
        _, env, _ = command
        likely = library_choice.likely_libraries(inventory, *command)
        self._likely = schedule.needing_jit(likely, archs)
        self._eager = {
            library.path
            for library in self._libraries
            if schedule.loads_eagerly(library, archs, env)
        }
        self._expected = [lib for lib in self._likely if self._is_expected(lib)]
        compiler.keep_only(self._expected)
        self._modules_seen: Counter[str] = Counter()
        self._awaited: set[str] = set()
        self._pace = _Pace(clock(), 0.0, True)

    def follow(
        self, entries: NewEntries, is_needed: Callable[[], bool], record: ledger.Ledger
    ) -> Iterator[Progress]:
        """Compile until the workload is gone or idle. Yield the progress now and then."""
        compiler, active_at = self._compiler, self._clock()
        self._restart_pace()
        report_at, is_settled = active_at + _FIRST_REPORT_S, False
        guesses = sorted(self._expected, key=library_choice.is_a_frameworks_own)
        while is_needed() and self._clock() - active_at < GIVE_UP_AFTER_S:
            for entry in entries.take(compiler.written):
                self.observe(entry)
                active_at = self._clock()
            waited_for = any(job.id in self._awaited for job in compiler.unfinished)
            self._lease.set(waited_for and self._workers_keep_pace())
            compiler.spare_cores = 0 if self._lease.is_awaited else 1
            if compiler.unfinished:
                compiler.step(TICK_S)
                active_at, is_settled = self._clock(), False
            elif not guesses:
                if not is_settled:
                    compiler.rest()
                    self._settle(record)
                    is_settled = True
                time.sleep(TICK_S)
            if guesses:  # One at a time, so that workers start while the next is copied out.
                is_own = library_choice.is_a_frameworks_own(guesses[-1])
                compiler.add([guesses.pop()], Rank.EXPECTED if is_own else Rank.GUESSED)
                self._restart_pace()
            if self._clock() >= report_at and (progress := compiler.progress()).done_share < 1:
                report_at = self._clock() + _REPORT_EVERY_S
                yield progress

    def observe(self, source: NewEntry) -> None:
        """Note an entry that the workload has added, and queue the library that it is from."""
        compiler = self._compiler
        if source is None:
            compiler.add(self._likely, Rank.GUESSED)
            return
        suspects = self._holding(source)
        self._modules_seen.update(library.path for library in suspects)
        eager = [library for library in suspects if library.path in self._eager]
        lazy = [
            library
            for library in suspects
            if library not in eager and self._modules_seen[library.path] >= _LAZY_MODULES_BEFORE_ALL
        ]
        compiler.add(lazy, Rank.GUESSED)
        if eager:
            # One module alone may have been loaded by hand, but nobody loads an empty one by hand.
            is_sure = len(source.ptx) < _EMPTY_MODULE_BYTES or self._modules_seen[eager[0].path] > 1
            is_sure = is_sure or schedule.is_a_frameworks(source.ptx)
            awaited = self._put_first(eager)
            ids = {job.id for job in awaited}
            if is_sure and ids - self._awaited:
                self._awaited |= ids
                self._restart_pace(hopeful=True)
        compiler.skip([source.id])

    def _is_expected(self, library: Library) -> bool:
        """Return whether to compile a library before the workload is seen to load it."""
        is_optional = self._inventory.frameworks and library_choice.is_seldom_called(library)
        return library.path in self._eager and not is_optional

    def _settle(self, record: ledger.Ledger) -> None:
        """Record in the ledger how far precompiling has got."""
        if self._compiler.compiled or self._compiler.cached or self._compiler.failures:
            left_out = {lib.path for lib in self._likely if lib not in self._expected} & self._eager
            record.settle(
                LedgerState.GUESSED if left_out else LedgerState.DONE, self._compiler.failures
            )

    def _holding(self, source: Source) -> list[Library]:
        """Return the libraries that hold this module.

        Sizes narrow down which are worth copying out.
        """
        # A library pads its PTX with up to a few words of zeros.
        fitting = [
            library
            for library in self._libraries
            if any(
                0 <= entry.size - len(source.ptx) <= 16
                for entry in schedule.jit_entries(library, [source.arch])
            )
        ]
        ptx_id = source.id.partition("+")[0]
        for choice in (self._expected, self._likely, fitting):
            libraries = [library for library in fitting if library in choice]
            jobs = self._compiler.jobs_in(libraries)
            found = [
                lib for lib in libraries if any(j.id.startswith(ptx_id) for j in jobs[lib.path])
            ]
            if found:
                # Many libraries share an empty module, and a framework loads its own first.
                own = list(filter(library_choice.is_a_frameworks_own, found))
                return found if self._awaited or not own else own
        return []

    def _put_first(self, suspects: list[Library]) -> Collection[Job]:
        """Move a library that the workload is loading to the front. Return the jobs to wait for.

        That library is one of `suspects`.
        """
        compiler = self._compiler
        # A framework loads each library at its first call, and a program all that it links.
        related = [
            other
            for library in suspects
            for other in library_choice.related_libraries(self._inventory, library)
            if other in self._libraries
            and self._is_expected(other)
            and (other in self._likely or not self._likely)
            and not self._inventory.frameworks
        ]
        compiler.add([*suspects, *related], Rank.GUESSED)
        unfinished = {job.id for job in compiler.unfinished}

        def left_of(libraries: list[Library]) -> list[Job]:
            jobs = {job.id: job for found in compiler.jobs_in(libraries).values() for job in found}
            return [job for job in jobs.values() if job.id in unfinished]

        compiler.spare_cores = 0
        awaited = compiler.budget.worth_waiting_for(
            [left_of([*suspects, *related]), left_of(suspects)],
            [left_of([library]) for library in suspects],
        )
        first = {job.library for job in awaited}
        if not first and len(suspects) == 1:
            first = {suspects[0].path}
        compiler.add([library for library in self._libraries if library.path in first], Rank.NEEDED)
        return awaited

    def _restart_pace(self, *, hopeful: bool = False) -> None:
        """Measure the workers' pace afresh.

        Workers may have no jobs while we read a library, and must not be judged by that time.
        """
        is_enough = hopeful or self._pace.is_enough
        self._pace = _Pace(self._clock(), self._compiler.pool.cpu_seconds(), is_enough)

    def _workers_keep_pace(self) -> bool:
        """Return whether the workers get enough CPU time for the workload to wait for them.

        On a busy host our low priority may starve the workers; then waiting would be a loss.
        """
        elapsed_s = self._clock() - self._pace.measured_at
        if elapsed_s > 2:
            pool = self._compiler.pool
            cpu_s, workers = pool.cpu_seconds(), len(pool.running)
            is_starved = 0 <= cpu_s - self._pace.cpu_s < elapsed_s * min(1.5, 0.6 * workers)
            self._pace = _Pace(self._clock(), cpu_s, workers > 0 and not is_starved)
        return self._pace.is_enough
