"""Everything between a plan and the start of the user's container, for `run` and the Python API."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.errors import StoreError, WarmcontainerError
from warmcontainer.planner.secrets import has_private_input
from warmcontainer.planner.warmth import CacheState
from warmcontainer.precompile import companion_request
from warmcontainer.prepare.plan_container import Planned
from warmcontainer.prepare.ready_cache import (
    Prepared,
    image_record_path,
    report,
    take_in_former_parts,
)
from warmcontainer.stats.starts import counter_path
from warmcontainer.store.cache_folder import RUNS
from warmcontainer.store.paths import count_one
from warmcontainer.store.root import write_json
from warmcontainer.system import processes, trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.warm_up_command import WarmUp
from warmcontainer.workload import warm_up

PUBLISH_LABEL = "io.warmcontainer.publish"


class Ready(NamedTuple):
    planned: Planned
    companion: bytes
    is_settled: bool
    """Whether the same start again would do and say just the same."""
    counter_path: str


@contextlib.contextmanager
def ready_to_start(
    planned: Planned,
    runner: warm_up.Runner,
    say: Reporter,
    *,
    detached: bool,
    later: bool = False,
    has_companion: bool = False,
    starts: int = 1,
) -> Iterator[Ready]:
    """Prepare the cache, say how warm it is, and warm it. The cache is held until the end.

    The holds survive an `exec` inside the block, and so last as long as the new program.
    `later` is for a container that is only created now. `starts` counts the services that share
    this plan, and `has_companion` is whether their cache has been given one already.
    """
    with Prepared(planned) as prepared, contextlib.ExitStack() as descriptors:
        planned = prepared.planned
        report(planned, say)
        pulled = _pull_if_cold(prepared, say)
        planned = planned.replan() if pulled else planned
        warmth, workload = prepared.warmth(), _due_warm_up(planned, say)
        say(f"{warmth}; running the warm-up first" if workload else str(warmth))
        trace.event("warmth", state=warmth.state.value, detail=warmth.detail)
        record_image(planned)
        companion = (
            b"" if has_companion else _start_companion(planned, detached, later, descriptors)
        )
        if workload:
            warm_up.run_once(planned, workload, runner, say)
        if planned.setup.settings.strict:
            _refuse_a_known_miss(prepared)
        planned.cache.log(RUNS)
        counter = counter_path(planned.cache, warmth.state.value)
        for _ in range(starts):
            count_one(counter)
        _tidy_if_due(planned)
        for fd in prepared.lock_fds:
            os.set_inheritable(fd, True)
        # The next run of a cold cache has something else to say, whatever this one does.
        is_news = warmth.state in (CacheState.FIRST_RUN, CacheState.EMPTY)
        is_settled = not (pulled or workload or prepared.awaits_repair or is_news)
        yield Ready(planned.strictly(), companion, is_settled, counter)


def start_publisher(planned: Planned, say: Reporter) -> list[str]:
    """Returns the flags by which it knows the container."""
    store, engine, settings = planned.setup
    if settings.push and not planned.info.local:
        say.warn("nothing is pushed, because a remote engine's volumes are out of reach")
    if not settings.push or not planned.info.local:
        return []
    if has_private_input(planned.facts) and not settings.include_private:
        say(
            "with a mount, a secret or stdin present, the caches of your own program stay on this "
            "host; --warm-include-private sends them"
        )
    passed_on = ("name", "push", "push_after", "ready", "include_private")
    request = {
        "store": store.root,
        "endpoint": engine.endpoint,
        "settings": {key: settings.with_source(key)[0] for key in passed_on},
        "cache": planned.plan.name,
        "parts": [part.to_json() for part in planned.plan.mounts.values()],
        "image": planned.facts.container.image,
        "user": planned.facts.account.uid,
        "started": time.time() - 0.02,  # File times lag the clock by a tick.
        "token": (token := os.urandom(8).hex()),
    }
    command = processes.python_command("warmcontainer.launch.publisher", "main")
    processes.start_detached([*command, json.dumps(request)])
    return [f"--label={PUBLISH_LABEL}={token}"]


def _pull_if_cold(prepared: Prepared, say: Reporter) -> bool:
    planned = prepared.planned
    if not (planned.setup.settings.from_ and planned.info.local) or prepared.warmth().warm:
        return False
    from warmcontainer.transfer.pull_if_cold import pull_if_cold

    pull_if_cold(planned, say)
    take_in_former_parts(planned)
    return True


def _start_companion(
    planned: Planned, detached: bool, later: bool, descriptors: contextlib.ExitStack
) -> bytes:
    if request := companion_request.companion_request(planned, detached, later):
        fd = processes.start_companion(request, planned.facts.container.command)
        descriptors.callback(os.close, fd)
        os.set_inheritable(fd, True)
    return request


def _due_warm_up(planned: Planned, say: Reporter) -> WarmUp | None:
    try:
        workload = warm_up.chosen(planned, say)
    except WarmcontainerError as error:
        say.warn(f"skipping the warm-up: {error}")
        return None
    return None if workload is None or warm_up.is_done(planned, workload) else workload


def record_image(planned: Planned) -> None:
    """Note what `warm --all` needs. Arguments and variables may hold secrets, and are left out."""
    container, path = planned.facts.container, image_record_path(planned)
    record = {
        "image": container.image,
        "id": planned.facts.image.id,
        "user": container.user,
        "name": planned.setup.settings.name,
        "program": next(iter(planned.facts.argv), ""),
    }
    write_json(path, record)
    os.utime(path)


def _refuse_a_known_miss(prepared: Prepared) -> None:
    """An empty cache may be all that a workload needs; one that is filled for others is not."""
    warmth = prepared.warmth()
    if warmth.certain_miss:
        raise WarmcontainerError(
            f"--warm-strict: the cache is {warmth}",
            fix="fill it with `warmcontainer warm`, or run without --warm-strict",
        )


def _tidy_if_due(planned: Planned) -> None:
    store, _, settings = planned.setup
    with contextlib.suppress(OSError, StoreError):
        if store.claim_tidying(settings.max_size):
            processes.start_detached(
                processes.python_command("warmcontainer.housekeeping.prune", "tidy")
            )
