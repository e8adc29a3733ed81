"""Run the user's warm-up workload, once per cache and command."""

import os
import time
from collections.abc import Callable

from warmcontainer.errors import InputError, UsageError
from warmcontainer.planner.keys import digest, machine_key
from warmcontainer.planner.run_args import RunArgs
from warmcontainer.prepare.plan_container import Planned
from warmcontainer.store.cache_folder import FILLS
from warmcontainer.store.root import read_json, write_json
from warmcontainer.system import locks
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.warm_up_command import AUTO, WarmUp, parse_warm_up

Runner = Callable[[Planned, WarmUp], str]
"""Starts a container like the user's on another command. Returns what went wrong, if anything."""


def cli_runner(args: RunArgs, say: Reporter) -> Runner:
    def run(planned: Planned, warm_up: WarmUp) -> str:
        from warmcontainer.workload.runner import Job, run_job
        from warmcontainer.workload.server import server_for

        # A built-in warm-up replaces the entrypoint, and is no server.
        is_own = warm_up.entrypoint is None
        server = server_for(planned.setup, args, planned.facts.image) if is_own else None
        like = args.with_command(warm_up.command, warm_up.entrypoint)
        return run_job(planned.setup, Job(like, planned.docker_flags(), server), say).problem

    return run


def chosen(planned: Planned, say: Reporter) -> WarmUp | None:
    text = planned.setup.settings.warm_up
    if text.partition(":")[0] != AUTO:
        return parse_warm_up(text) if text else None
    from warmcontainer.workload.built_in import built_in

    workload = built_in(planned, text.partition(":")[2])
    if workload is None:
        say.warn("no built-in warm-up can run in this image; give --warm-up a command")
    return workload


def is_done(planned: Planned, warm_up: WarmUp) -> bool:
    """A warm-up stays done while every part that it filled is still the one in the plan."""
    scopes = read_json(_record_path(planned, warm_up))
    return isinstance(scopes, list) and all(
        os.path.exists(os.path.join(planned.cache.part_path(part), _marker(planned, warm_up)))
        for part in planned.plan.mounts.values()
        if part.scope in scopes
    )


def run_once(planned: Planned, warm_up: WarmUp, runner: Runner, say: Reporter) -> bool:
    """Returns whether the warm-up has succeeded. Those who start together share one attempt."""
    if is_done(planned, warm_up):
        return True
    arrived = time.time()
    record_path = _record_path(planned, warm_up)
    with locks.holding(f"{record_path}.lock"):
        failed_at = read_json(f"{record_path}.failed")
        if is_done(planned, warm_up):
            return True
        if isinstance(failed_at, float) and arrived < failed_at <= time.time():
            say.warn("the warm-up failed in another run just now; it will be tried again")
            return False
        try:
            problem = run_now(planned, warm_up, runner)
        except (InputError, UsageError) as error:
            problem = f"did not start: {error}"
        if problem:
            write_json(f"{record_path}.failed", time.time())
            say.warn(f"the warm-up {problem}; the next run tries it again")
        return not problem


def run_now(planned: Planned, warm_up: WarmUp, runner: Runner) -> str:
    cache = planned.cache
    cache.log(FILLS)
    if not (problem := runner(planned, warm_up)):
        parts = planned.plan.mounts.values()
        filled = [part for part in parts if not planned.info.local or cache.is_filled(part)]
        for part in filled:
            write_json(os.path.join(cache.part_path(part), _marker(planned, warm_up)), True)
        write_json(_record_path(planned, warm_up), sorted({part.scope for part in filled}))
    return problem


def _marker(planned: Planned, warm_up: WarmUp) -> str:
    settings, machine = planned.setup.settings, machine_key(planned.facts.machine)
    served = [settings.ready, settings.requests] if settings.ready else []
    return f"warmed-{digest([warm_up, machine, planned.has_gpu, *served])}"


def _record_path(planned: Planned, warm_up: WarmUp) -> str:
    return os.path.join(planned.cache.path, _marker(planned, warm_up))
