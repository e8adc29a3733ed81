"""Start a process beside a container, if there is an image to scan or modules to compile."""

import json
import time
from typing import Any, TypedDict

from warmcontainer.engine.reservation import reserving
from warmcontainer.engine.scratch import Scratch, create_helper
from warmcontainer.planner.driver_settings import disabling_setting
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import SetupMessage
from warmcontainer.store import scan_summary
from warmcontainer.store.ledger import LedgerState
from warmcontainer.system import processes

_LOADER_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_MODULE_LOADING")


class CompanionRequest(TypedDict):
    """What the companion is told."""

    setup: SetupMessage
    cache: str
    part: dict[str, Any] | None
    """The driver's part to compile into. None asks only for a scan."""
    image_id: str
    reservation: list[Any]
    """Its container is the way into the image's files."""
    started: float
    argv: list[str]
    env: dict[str, str]
    workdir: str
    """These three serve the guess at which libraries the workload loads."""
    warns: bool
    """Whether to warn of miscomputing libraries, which no scan had found at the start."""
    toolkit: bool
    """Whether NVIDIA's toolkit gives the container its GPU."""
    detached: bool
    later: bool
    """Whether the container is only created now."""


def obstacle(planned: Planned) -> str:
    """Return why entries compiled on this host would not reach the container, if they would not."""
    machine = planned.facts.machine
    if not planned.storage.is_on_host:
        return "the engine is on another host"
    if not machine.gpus:
        return machine.gpu_problem or "this host has no NVIDIA driver or GPU"
    if setting := disabling_setting(planned.facts.env):
        return f"{setting} turns the driver's cache off"
    return "" if planned.plan.driver_slot else "the driver's cache is not one that we keep"


def start_companion(planned: Planned, is_first_run: bool, detached: bool, later: bool) -> list[int]:
    """Start a companion if there is work for one. Return the descriptor that it watches.

    A scan alone is tried only at a command's first run: it would slow each run of a short job.
    """
    store, engine, settings = planned.setup.store, planned.setup.engine, planned.setup.settings
    facts, slot = planned.facts, planned.plan.driver_slot
    wanted = settings.precompile and planned.storage.is_on_host
    compiles = wanted and planned.has_gpu and not settings.strict and not obstacle(planned)
    if compiles and slot and planned.ledger:
        state = planned.ledger.state
        is_done = state == LedgerState.DONE and planned.cache.is_filled(slot.part)
        compiles = not is_done and state not in (LedgerState.NATIVE, LedgerState.GAVE_UP)
    scans = wanted and is_first_run and not scan_summary.is_current(store, facts.image.build)
    if not compiles and not scans:
        return []

    def create(space: Scratch) -> str:
        return create_helper(engine, space, facts.image.id)

    with reserving(engine, planned.cache, create, planned.lifetime) as (reservation, lock_fd):
        request = CompanionRequest(
            setup=planned.setup.to_message("jobs", "split", "quiet"),
            cache=planned.plan.name,
            part=slot.part.to_json() if slot and compiles else None,
            image_id=facts.image.id,
            reservation=list(reservation),
            started=time.time(),
            argv=[word[:200] for word in facts.argv[:40]],
            env={k: v for k, v in facts.env.items() if k in _LOADER_VARIABLES},
            workdir=facts.workdir,
            warns=planned.has_gpu and not facts.miscomputing_libraries,
            toolkit=planned.has_toolkit_gpu,
            detached=detached,
            later=later,
        )
        module, message = "warmcontainer.precompile.companion", json.dumps(request).encode()
        return [processes.start_background(module, message, [lock_fd], lends_stderr=True)]
