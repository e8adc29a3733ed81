"""Act on the first entries of a workload, while its image is still being scanned."""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from warmcontainer.cuda import library_choice
from warmcontainer.cuda.inventory import Library
from warmcontainer.precompile import schedule
from warmcontainer.precompile.follow_workload import TICK_S, NewEntry
from warmcontainer.precompile.index_lease import IndexLease
from warmcontainer.precompile.new_entries import NewEntries
from warmcontainer.precompile.precompiler import Precompiler, Rank

_MANY_MODULES = 3


class EarlyWatcher:
    """Watches the workload's first entries, and starts compiling before the scan has ended."""

    def __init__(
        self,
        entries: NewEntries,
        lease: IndexLease,
        get_compiler: Callable[[], Precompiler],
        archs: Sequence[int],
        env: Mapping[str, str],
    ) -> None:
        self._entries, self._lease, self._get_compiler = entries, lease, get_compiler
        self._archs, self._env = archs, env
        self.seen: list[NewEntry] = []
        self._sure_libraries: list[Library] = []
        self._ours: Collection[str] = ()
        self._polled_at, self._is_held = 0.0, False

    def poll(self) -> None:
        """Record new entries.

        If they come from a framework before CUDA 11.7, pause it on the lease. Its next module alone
        could take minutes.
        """
        if time.monotonic() - self._polled_at < TICK_S:
            return
        for source in self._entries.take(self._ours):
            self.seen.append(source)
            if source and schedule.predates_lazy_loading(source.ptx):
                self._is_held = self._is_held or schedule.is_a_frameworks(source.ptx)
        is_waiting = self._is_held and len(os.sched_getaffinity(0)) > 1
        self._lease.set(is_waiting)
        if is_waiting:
            self._use_idle_cores()
        self._polled_at = time.monotonic()

    def expects_many_modules(self) -> bool:
        """Return whether the entries so far show a workload that has much more to compile."""
        return len(self.seen) >= _MANY_MODULES or any(
            source is None or schedule.predates_lazy_loading(source.ptx) for source in self.seen
        )

    def note_library(self, library: Library) -> None:
        """Remember a library that the scan has found, if nearly every workload loads all of it."""
        if (
            library_choice.is_nearly_always_loaded(library)
            and schedule.jit_entries(library, self._archs)
            and schedule.loads_eagerly(library, self._archs, self._env)
        ):
            self._sure_libraries.append(library)

    def _use_idle_cores(self) -> None:
        """Start on the next such library, if there are idle cores.

        It takes one at a time, since only the whole scan tells which copy the workload loads.
        """
        compiler = self._get_compiler()
        self._ours = compiler.written
        if self._sure_libraries and len(compiler.unfinished) < compiler.budget.cores:
            compiler.add([self._sure_libraries.pop(0)], Rank.GUESSED)
        compiler.step(0)
