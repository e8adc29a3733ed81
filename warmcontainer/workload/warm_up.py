"""Run the user's warm-up workload, once per cache and command."""

import os
from collections.abc import Callable

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.config.warm_up_command import AUTO, WarmUp, parse_warm_up
from warmcontainer.errors import InputError, UsageError, WorkloadFailed
from warmcontainer.planner.keys import digest, machine_key
from warmcontainer.prepare.planned import Planned
from warmcontainer.store.attempts import taking_turn
from warmcontainer.store.cache_folder import FILLS
from warmcontainer.system.small_files import read_json, write_json
from warmcontainer.text.reporter import Reporter

Runner = Callable[[Planned, WarmUp], None]
"""Starts a container like the user's on another command. Raises WorkloadFailed."""


def cli_runner(args: RunArgs) -> Runner:
    """Return a runner that starts the warm-up with the flags of this `docker run` line."""

    def run(planned: Planned, warm_up: WarmUp) -> None:
        from warmcontainer.workload.runner import Workload, run_workload
        from warmcontainer.workload.server import server_for

        # A built-in warm-up replaces the entrypoint, and is no server.
        is_own = warm_up.entrypoint is None
        container = planned.facts.container._replace(command=tuple(warm_up.command))
        facts = planned.facts._replace(container=container)
        server = server_for(planned.setup, args, facts) if is_own else None
        like = args.with_command(warm_up.command, warm_up.entrypoint)
        run_workload(planned.setup, Workload(like, planned.docker_flags(), server)).checked()

    return run


def chosen(planned: Planned, say: Reporter) -> WarmUp | None:
    """Return the warm-up that the settings ask for, or None."""
    text = planned.setup.settings.warm_up
    if text.partition(":")[0] != AUTO:
        return parse_warm_up(text) if text else None
    from warmcontainer.workload.built_in import built_in

    workload = built_in(planned, text.partition(":")[2])
    if workload is None:
        say.warn("no built-in warm-up can run in this image; give --warm-up a command")
    return workload


def is_done(planned: Planned, warm_up: WarmUp) -> bool:
    """Return whether the warm-up has succeeded, and each part that it filled is still planned."""
    scopes = read_json(_record_path(planned, warm_up))
    return isinstance(scopes, list) and all(
        os.path.exists(os.path.join(planned.cache.part_path(part), _marker(planned, warm_up)))
        for part in planned.plan.mounts.values()
        if part.scope in scopes
    )


def run_once(planned: Planned, warm_up: WarmUp, runner: Runner, say: Reporter) -> None:
    """Run the warm-up unless it is done, and warn if it fails. Concurrent starts share one try."""
    with taking_turn(f"{_record_path(planned, warm_up)}.failed") as turn:
        if is_done(planned, warm_up):
            return
        if turn.is_shared:
            say.warn("the warm-up failed in another run just now; it will be tried again")
            return
        try:
            run_now(planned, warm_up, runner)
            return
        except WorkloadFailed as failure:
            problem = str(failure)
        except (InputError, UsageError) as error:
            problem = f"did not start: {error}"
        turn.record(turn.last.failures + 1, "")  # Its output may hold secrets.
        say.warn(f"the warm-up {problem}; the next run tries it again")


def run_now(planned: Planned, warm_up: WarmUp, runner: Runner) -> None:
    """Run the warm-up, and mark it as done in each part that it filled. Raises WorkloadFailed."""
    cache = planned.cache
    cache.log(FILLS)
    runner(planned, warm_up)
    parts = planned.plan.mounts.values()
    filled = [part for part in parts if planned.storage.may_hold_entries(cache, part)]
    for part in filled:
        write_json(os.path.join(cache.part_path(part), _marker(planned, warm_up)), True)
    write_json(_record_path(planned, warm_up), sorted({part.scope for part in filled}))


def _marker(planned: Planned, warm_up: WarmUp) -> str:
    """Return the name of the file that marks this warm-up as done on this machine."""
    settings, machine = planned.setup.settings, machine_key(planned.facts.machine)
    served = [settings.ready, settings.requests] if settings.ready else []
    return f"warmed-{digest([warm_up, machine, planned.has_gpu, *served])}"


def _record_path(planned: Planned, warm_up: WarmUp) -> str:
    """Return the file that lists the scopes which the warm-up filled."""
    return os.path.join(planned.cache.path, _marker(planned, warm_up))
