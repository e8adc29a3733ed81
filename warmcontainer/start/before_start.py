"""Everything between a plan and the start of the user's container, for `run` and the Python API."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from warmcontainer.background.companion_request import Jobs, start_companion
from warmcontainer.config.warm_up_command import WarmUp
from warmcontainer.errors import EngineError, StoreError, WarmcontainerError
from warmcontainer.housekeeping.starts import counter_path
from warmcontainer.planner.warmth import CacheState, Warmth
from warmcontainer.prepare.host_folders import take_in_former_parts
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.privacy import MAX_UNRETIRED
from warmcontainer.prepare.ready_cache import (
    Prepared,
    report,
)
from warmcontainer.start.tasks import do_tasks
from warmcontainer.store import commands, fingerprints
from warmcontainer.store.cache_folder import RUNS
from warmcontainer.system import processes, trace
from warmcontainer.system.small_files import read_json, write_json
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload import bytecode, warm_up

if TYPE_CHECKING:
    from warmcontainer.start.tasks import StartTasks


class Ready(NamedTuple):
    """A cache that is prepared and held for a container."""

    planned: Planned
    lock_fds: list[int]
    tasks: "StartTasks"
    """What is left to do as the container starts."""
    is_settled: bool
    """Whether the same start again would do and say just the same."""
    is_warm: bool
    """Whether earlier runs have left all that they had to."""

    def do_tasks(self, starts: int = 1) -> None:
        """Do the tasks now, for a container that is not started by `launch.execute`."""
        do_tasks(self.tasks, starts)


@contextlib.contextmanager
def ready_to_start(
    planned: Planned,
    runner: warm_up.Runner,
    say: Reporter,
    *,
    detached: bool,
    later: bool = False,
    has_companion: bool = False,
) -> Iterator[Ready]:
    """Prepare the cache, say how warm it is, and warm it. The cache is held until the block ends.

    `later` is for a container that is only created now. `has_companion` says that another
    container of the same command has given this cache one already.
    """
    with Prepared(planned) as prepared:
        planned = prepared.planned
        report(planned, say)
        warmth, pulled = _warmth_after_pull(prepared, say)
        planned = planned.replan() if pulled else planned
        workload = _due_warm_up(planned, say)
        say(f"{warmth}; running the warm-up first" if workload else str(warmth))
        trace.event("warmth", state=warmth.state.value, detail=warmth.detail)
        record_image(planned)
        bytecode.catch_up(planned, say)
        facts, lock_count = planned.facts, len(prepared.lock_fds)
        is_first_run = commands.claim_first_run(planned.cache, facts.image.build, facts.argv)
        jobs = Jobs(precompiles=not has_companion, scans=is_first_run, fills=is_first_run)
        if workload:  # It needs precompiling as much as the container would.
            prepared.lock_fds += _accompanied(planned, jobs._replace(fills=False), detached, later)
            jobs = jobs._replace(precompiles=False)
            warm_up.run_once(planned, workload, runner, say)
            bytecode.fill(planned, say)
        if planned.setup.settings.strict:
            _refuse_a_known_miss(prepared)
        prepared.lock_fds += _accompanied(planned, jobs, detached, later)
        has_helpers = len(prepared.lock_fds) > lock_count
        _tidy_if_due(planned)
        tasks: StartTasks = {
            "runs_path": os.path.join(planned.cache.path, RUNS),
            "counter_path": counter_path(planned.cache, warmth.state),
        }
        # The next run of a cold cache has something else to say, whatever this one does.
        is_news = warmth.state in (
            CacheState.FIRST_RUN,
            CacheState.EMPTY,
            CacheState.PARTLY_REBUILT,
        )
        is_settled = not (pulled or workload or prepared.awaits_repair or is_news or has_helpers)
        is_warm = warmth.state in (CacheState.WARM, CacheState.UNKNOWN)
        yield Ready(planned.strictly(), prepared.lock_fds, tasks, is_settled, is_warm)


def _accompanied(planned: Planned, jobs: Jobs, detached: bool, later: bool) -> list[int]:
    """Go on if the companion cannot start. The cache serves the container without it."""
    try:
        return start_companion(planned, jobs, detached, later)
    except (OSError, EngineError) as error:
        trace.failure(error)
        return []


def _warmth_after_pull(prepared: Prepared, say: Reporter) -> tuple[Warmth, bool]:
    """Pull if `--warm-from` calls for it. Return the cache's state, and whether a pull was due."""
    planned, warmth = prepared.planned, prepared.warmth()
    if not (planned.setup.settings.from_ and planned.storage.is_on_host):
        return warmth, False
    from warmcontainer.transfer.pull_for_run import pull_if_due

    look = pull_if_due(planned, warmth.warm, say)
    if not look.was_due:
        return warmth, False
    take_in_former_parts(planned)
    warmth, record = prepared.warmth(), read_json(planned.image_record_path)
    has_run = isinstance(record, dict) and record.get("id") == planned.facts.image.id
    if warmth.warm and not look.has_this_build and not has_run:
        warmth = Warmth.of(CacheState.UNPUSHED, cache=planned.plan.name)
    return warmth, True


def _due_warm_up(planned: Planned, say: Reporter) -> WarmUp | None:
    """Return the warm-up that must run before the container, or None."""
    try:
        workload = warm_up.chosen(planned, say)
    except WarmcontainerError as error:
        say.warn(f"skipping the warm-up: {error}")
        return None
    return None if workload is None or warm_up.is_done(planned, workload) else workload


def record_image(planned: Planned) -> None:
    """Note what `warm --all` needs. Arguments and variables may hold secrets, and are left out."""
    container, path = planned.facts.container, planned.image_record_path
    record = {
        "image": container.image,
        "id": planned.facts.image.id,
        "build": planned.facts.image.build,
        "user": container.user,
        "name": planned.setup.settings.name,
        "program": next(iter(planned.facts.argv), ""),
    }
    write_json(path, record)
    os.utime(path)


def _refuse_a_known_miss(prepared: Prepared) -> None:
    """Raise if the cache is filled, but for another driver, user or the like.

    An empty cache passes, because it may be all that a workload needs.
    """
    warmth = prepared.warmth()
    if warmth.certain_miss:
        raise WarmcontainerError(
            f"--warm-strict: the cache is {warmth}",
            fix="fill it with `warmcontainer warm`, or run without --warm-strict",
        )


def _tidy_if_due(planned: Planned) -> None:
    """Start the tidier if the store may have outgrown its limit, or secrets are piling up."""
    setup, cache = planned.setup, planned.cache
    with contextlib.suppress(OSError, StoreError):
        measures = setup.store.claim_tidying(setup.settings.max_size)
        if measures or len(fingerprints.names_in(cache)) > MAX_UNRETIRED:
            request = {"setup": setup.to_message("max_size"), "cache": cache.name}
            message = json.dumps(request | {"measures": measures}).encode()
            os.close(processes.start_background("warmcontainer.housekeeping.tidier", message))
