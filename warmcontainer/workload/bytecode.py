"""Decide what to compile into the bytecode cache, and keep each build's view of it up to date."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warmcontainer.engine import cache_users
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import EngineError, WorkloadFailed, in_words
from warmcontainer.planner.keys import Part, digest
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import bytecode_part
from warmcontainer.store.bytecode_part import BuildView
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import locks
from warmcontainer.system.small_files import write_json
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.bytecode_compiler import Compiler, Job

MIN_MISSES = 20
"""Fewer modules than this compile faster than a container starts."""


class OwnMisses(NamedTuple):
    """One container's list of misses, which no other container adds to and no filler empties."""

    folder: str
    tried: frozenset[str]
    """What had been tried when it started. Whatever is compiled later was missing then."""


class BytecodeCache(NamedTuple):
    """One cache's bytecode part, and the build to compile its entries from.

    The methods that compile raise WorkloadFailed or EngineError.
    """

    setup: Setup
    cache: CacheFolder
    part: Part
    image_id: str
    build: str
    interpreter: str

    @classmethod
    def of(cls, planned: Planned) -> "BytecodeCache | None":
        """Return None if the plan keeps no bytecode, or the image ships its own."""
        slot, facts, image = planned.plan.hook_slot, planned.facts, planned.facts.image
        if slot is None or not facts.may_lack_bytecode:
            return None
        return cls(
            planned.setup, planned.cache, slot.part, image.id, image.build, facts.interpreter
        )

    @property
    def view(self) -> BuildView:
        return BuildView(self.cache.part_path(self.part), self.build)

    @property
    def lock_path(self) -> str:
        return os.path.join(self.view.path, "fill.lock")

    def match(self) -> None:
        """Give the view what other builds and hosts have compiled of this build's files."""
        with locks.holding(self.lock_path):
            if not os.path.exists(self.view.matched_path):
                # An import that ends after this line has it done again.
                write_json(self.view.matched_path, True)
                if sizes := self.view.source_sizes():
                    self._run(Job("match", sizes=sizes))

    def fill_all(self) -> int:
        """Compile every module that lacks bytecode, once a build. Return how many were new."""
        done_path = os.path.join(self.view.path, "filled")
        with locks.holding(self.lock_path):
            added = 0 if os.path.exists(done_path) else self._run(Job("all"))
            write_json(done_path, True)
        return added

    def tried(self) -> frozenset[str]:
        """Return the digest of each missed path that has been compiled, with success or not.

        Some never get an entry, such as those that Python warns of.
        """
        return frozenset(self.view.read_list("tried"))

    def fill_misses(self, compiler: Compiler | None = None) -> int:
        """Compile what the build's containers have missed. Return how many entries were new."""
        return self.fill_paths(self.view.waiting_paths(), self.tried(), compiler)

    def fill_paths(
        self, missed: Iterable[str], skipped: frozenset[str], compiler: Compiler | None = None
    ) -> int:
        """Compile these modules, apart from those whose digest is `skipped`, if they are many."""
        paths = sorted({path for path in missed if digest(path) not in skipped})
        if len(paths) < MIN_MISSES:
            return 0
        with locks.holding(self.lock_path):
            try:
                added = self._run(Job("paths", paths), compiler)
            except WorkloadFailed:
                if not compiler:  # Or else every start would wait for the same failure.
                    self._note_tried(paths)
                raise
            self._note_tried(paths)
        return added

    def _note_tried(self, paths: list[str]) -> None:
        """Note that these paths are not to be compiled again."""
        self.view.write_list("tried", sorted(self.tried().union(map(digest, paths))))
        self.view.write_list("waiting", sorted({*self.view.read_list("waiting")} - {*paths}))

    def _run(self, job: Job, compiler: Compiler | None = None) -> int:
        """Do a job in `compiler`, or in a new one. Return how many entries the view has gained."""
        setup, known = self.setup, self.view.names()
        with scratch(setup.store, setup.engine) as space:
            compiler = compiler or Compiler.create(
                setup, space, self.image_id, self.interpreter, has_search_path=job.task == "all"
            )
            self.view.add(compiler.run(setup, job, known, self.cache.data_path(self.part)))
        return len(self.view.names() - known)


def own_misses(planned: Planned, folder: str) -> OwnMisses:
    """Return the list of a container that is about to start with `folder` for its misses."""
    target = BytecodeCache.of(planned)
    return OwnMisses(folder, target.tried() if target else frozenset())


def fill(
    planned: Planned, say: Reporter, *, takes_all: bool = False, own: OwnMisses | None = None
) -> int:
    """Compile the missed modules now, or all. Return how many, and only warn of a failure."""
    if target := BytecodeCache.of(planned):
        with warning_of_failure(say):
            target.match()
            if own:
                return target.fill_paths(bytecode_part.take_misses(own.folder), own.tried)
            return target.fill_all() if takes_all else target.fill_misses()
    return 0


def catch_up(planned: Planned, say: Reporter) -> None:
    """Before a start, do what the last container's filler had no time for.

    That takes no longer than the container would need for the same modules. A filler that is at
    work is not waited for.
    """
    target = BytecodeCache.of(planned)
    if target is None or cache_users.is_held(target.lock_path):
        return
    with warning_of_failure(say):
        target.match()
        if planned.setup.settings.precompile:
            target.fill_misses()


@contextlib.contextmanager
def warning_of_failure(say: Reporter) -> Iterator[None]:
    """Only warn if the block cannot compile. Python then compiles for itself."""
    try:
        yield
    except (WorkloadFailed, EngineError) as failure:
        say.warn(f"compiling Python's bytecode failed: {in_words(failure)}")
