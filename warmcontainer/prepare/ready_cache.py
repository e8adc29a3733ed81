"""Get a plan's folders or volumes ready for a container."""

import contextlib
import os

from warmcontainer.cuda import miscomputing
from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.planner.warmth import Warmth
from warmcontainer.prepare.plan_container import storage_of
from warmcontainer.prepare.planned import Planned
from warmcontainer.text.reporter import Reporter


class Prepared:
    """A cache that is ready, and safe from `cache rm` and `prune` while `lock_fds` are open.

    Start the container from `planned`, which may have given up a damaged kind.
    """

    def __init__(self, planned: Planned) -> None:
        self.planned = planned
        self.lock_fds: list[int] = []
        self.awaits_repair = False
        store, engine = planned.setup.store, planned.setup.engine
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
        """Repair the cache, take its locks and make its parts. A failure releases the locks."""
        storage = storage_of(self.planned.setup)
        self.planned, self.awaits_repair = storage.repair(self.planned)
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.lock_fds.append(self.planned.cache.hold())
            storage.make_ready(self.planned, self.lock_fds)
            self.planned.cache.mark_used(self.planned.plan.mounts.values())
            undo.pop_all()

    def warmth(self) -> Warmth:
        return storage_of(self.planned.setup).warmth(self.planned)


def report(planned: Planned, say: Reporter, *, every: bool = False) -> None:
    """Print the plan's warnings and notes.

    With `every`, also name the caches whose absence costs nothing.
    """
    found = [*planned.setup.settings.warnings, *planned.plan.warnings]
    if planned.has_gpu and (problem := planned.facts.machine.gpu_problem):
        found.append(
            f"{problem}, so the GPU architecture may be unknown; see `warmcontainer doctor`"
        )
    if planned.has_gpu:
        facts = planned.facts
        found += miscomputing.warnings(
            facts.miscomputing_libraries, facts.machine.names_by_arch, facts.frameworks
        )
    for warning in found:
        say.warn(warning)
    is_verbose = planned.setup.settings.verbose
    for note in planned.decisions() if is_verbose else planned.plan.notes(every=every):
        say(note)
