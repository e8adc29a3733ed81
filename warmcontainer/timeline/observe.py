"""Start a container as `run` would, and record what can be seen of it from outside."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.engine.cache_users import OtherUse
from warmcontainer.errors import EngineError, WorkloadFailed
from warmcontainer.planner.kinds import CUDA
from warmcontainer.planner.strays import Stray
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import Setup
from warmcontainer.start.before_start import ready_to_start
from warmcontainer.store import driver_cache
from warmcontainer.system import trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.timeline import imports
from warmcontainer.timeline.evidence import Entry, Evidence
from warmcontainer.timeline.processes import Sample, Sampler
from warmcontainer.verify.watched_caches import WrittenFile, watching
from warmcontainer.workload import bytecode
from warmcontainer.workload.runner import RunningWorkload, Workload, started
from warmcontainer.workload.server import server_for
from warmcontainer.workload.warm_up import cli_runner

_SAMPLE_EVERY_S, _LOOK_FOR_START_EVERY_S = 0.1, 0.02
_MAX_LINES = 100_000


class Observation(NamedTuple):
    """One observed start."""

    planned: Planned
    evidence: Evidence
    failure: WorkloadFailed | None
    strays: list[Stray]
    compiled_modules: int
    """How many modules Python had to compile, which the bytecode cache has now."""
    has_entries: bool | None
    """Whether it added entries to a cache. None if they may be another container's."""


def observe(setup: Setup, args: RunArgs, say: Reporter) -> Observation:
    """Run the workload once. A failure or a timeout ends the record, and is returned with it."""
    began = time.time()
    planned = plan_for_args(setup.open(), args, scans=False)
    server = server_for(setup, args, planned.facts)
    import_filter = imports.ImportFilter()
    with (
        ready_to_start(planned, cli_runner(args), say, detached=False) as ready,
        watching(ready.planned, "timeline") as caches,
    ):
        planned = ready.planned
        variables = imports.VARIABLES.items()
        flags = caches.docker_flags()
        flags += [f"--env={k}={v}" for k, v in variables if not planned.facts.decides(k)]
        workload = Workload(args, flags, server, keeps_container=True, filter_output=import_filter)
        ready.do_tasks()
        other_use = OtherUse(setup.engine, planned.cache)
        with started(setup, workload) as running:
            launched = time.time() - running.seconds
            with _sampling(planned, running) as samples:
                result = running.finish()
            strays = caches.strays(running.container_id(stopped_too=True))
            lines = [
                (at_s, line.decode(errors="replace").rstrip())
                for _, (at_s, line) in zip(range(_MAX_LINES), running.output.lines(), strict=False)
            ]
        entries = _entries(planned, caches.new_entries(), launched)
        has_entries: bool | None = bool(entries)
        if shared := caches.shared_meanwhile({entry.kind for entry in entries}, other_use):
            say("something else used the cache meanwhile, so its new entries name no phase")
            entries = [entry for entry in entries if entry.kind not in shared]
            has_entries = None
        compiled_modules = bytecode.fill(planned, say, own=caches.missed_modules)
    evidence = Evidence(
        launched - began,
        result.seconds,
        result.ready_s,
        samples,
        import_filter.spans,
        lines,
        entries,
    )
    trace.event("timeline", samples=samples, imports=import_filter.spans, entries=entries)
    return Observation(planned, evidence, result.failure, strays, compiled_modules, has_entries)


@contextlib.contextmanager
def _sampling(planned: Planned, running: RunningWorkload) -> Iterator[list[Sample]]:
    """Yield a list that a thread fills with samples, from the container's first process on."""
    samples: list[Sample] = []
    has_ended = threading.Event()
    slot = planned.plan.driver_slot
    index = os.path.join(planned.cache.data_path(slot.part), driver_cache.INDEX) if slot else ""

    def first_pid() -> int:
        with contextlib.suppress(EngineError):
            if container := running.container_id():
                return int(planned.setup.engine.container(container).get("State", {}).get("Pid", 0))
        return 0

    def sample() -> None:
        while not (pid := first_pid()):
            if has_ended.wait(_LOOK_FOR_START_EVERY_S):
                return
        sampler = Sampler(pid, index)
        samples.append(sampler.sample(running.seconds))
        while not has_ended.wait(_SAMPLE_EVERY_S):
            samples.append(sampler.sample(running.seconds))

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield samples
    finally:
        has_ended.set()
        thread.join()


def _entries(planned: Planned, written: list[WrittenFile], launched: float) -> list[Entry]:
    """Return the entries that the workload wrote itself, in order. The companion's are left out."""
    precompiled = planned.ledger.modules() if planned.ledger else {}
    return sorted(
        Entry(file.written_at - launched, file.kind)
        for file in written
        if file.kind != CUDA.name or (file.path, file.size_bytes) not in precompiled
    )
