"""Start the companion, if there is an image to scan, or modules or bytecode to compile."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

from warmcontainer.engine.reservation import reserving
from warmcontainer.engine.scratch import Scratch, create_helper
from warmcontainer.precompile.obstacle import obstacle
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import SetupMessage
from warmcontainer.store import scan_summary
from warmcontainer.store.ledger import LedgerState
from warmcontainer.system import processes

_LOADER_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_MODULE_LOADING")
_Reserve = Callable[[Callable[[Scratch], str]], list[Any]]
"""Has a function make a container for the companion, and returns its `Reservation`."""


class Jobs(NamedTuple):
    """What a companion may do, if it is needed."""

    precompiles: bool
    scans: bool
    """Whether to scan even with nothing to precompile. That would slow each run of a short job."""
    fills: bool


class Precompiling(TypedDict):
    reservation: list[Any]
    """Its container is the way into the image's files."""
    part: dict[str, Any] | None
    """The driver's part to compile into. None asks only for a scan."""
    started: float
    argv: list[str]
    env: dict[str, str]
    workdir: str
    """These three serve the guess at which libraries the workload loads."""
    warns: bool
    """Whether to warn of miscomputing libraries, which no scan had found at the start."""
    toolkit: bool
    """Whether NVIDIA's toolkit gives the container its GPU."""


class Filling(TypedDict):
    reservation: list[Any]
    """Its container runs the image's Python."""
    part: dict[str, Any]
    build: str
    python: str


class CompanionRequest(TypedDict):
    setup: SetupMessage
    cache: str
    image_id: str
    detached: bool
    later: bool
    """Whether the container is only created now."""
    precompiling: Precompiling | None
    filling: Filling | None


def start_companion(planned: Planned, jobs: Jobs, detached: bool, later: bool) -> list[int]:
    """Start one if there is work for it. Return the descriptor that it watches."""
    setup = planned.setup
    if not (setup.settings.precompile and planned.storage.is_on_host):
        return []
    lock_fds = []
    with contextlib.ExitStack() as stack:

        def reserve(create: Callable[[Scratch], str]) -> list[Any]:
            made = reserving(setup.engine, planned.cache, create, planned.lifetime)
            reservation, lock_fd = stack.enter_context(made)
            lock_fds.append(lock_fd)
            return list(reservation)

        request = CompanionRequest(
            setup=setup.to_message("jobs", "split", "quiet"),
            cache=planned.plan.name,
            image_id=planned.facts.image.id,
            detached=detached,
            later=later,
            precompiling=_precompiling(planned, jobs.scans, reserve) if jobs.precompiles else None,
            filling=_filling(planned, reserve) if jobs.fills else None,
        )
        if not lock_fds:
            return []
        module, message = "warmcontainer.background.companion", json.dumps(request).encode()
        return [processes.start_background(module, message, lock_fds, lends_stderr=True)]


def _precompiling(planned: Planned, may_only_scan: bool, reserve: _Reserve) -> Precompiling | None:
    setup, facts, slot = planned.setup, planned.facts, planned.plan.driver_slot
    compiles = planned.has_gpu and not setup.settings.strict and not obstacle(planned)
    if compiles and slot and planned.ledger:
        state = planned.ledger.state
        is_done = state == LedgerState.DONE and planned.cache.is_filled(slot.part)
        compiles = not is_done and state not in (LedgerState.NATIVE, LedgerState.GAVE_UP)
    scans = may_only_scan and not scan_summary.is_current(setup.store, facts.image.build)
    if not compiles and not scans:
        return None
    return Precompiling(
        reservation=reserve(lambda space: create_helper(setup.engine, space, facts.image.id)),
        part=slot.part.to_json() if slot and compiles else None,
        started=time.time(),
        argv=[word[:200] for word in facts.argv[:40]],
        env={k: v for k, v in facts.env.items() if k in _LOADER_VARIABLES},
        workdir=facts.workdir,
        warns=planned.has_gpu and not facts.miscomputing_libraries,
        toolkit=planned.has_toolkit_gpu,
    )


def _filling(planned: Planned, reserve: _Reserve) -> Filling | None:
    # The companion imports this file, and must be up before the workload compiles.
    from warmcontainer.workload.bytecode import BytecodeCache
    from warmcontainer.workload.bytecode_compiler import Compiler

    if (target := BytecodeCache.of(planned)) is None:
        return None

    def create(space: Scratch) -> str:
        image = (target.image_id, target.interpreter)
        return Compiler.create(planned.setup, space, *image, is_in_background=True).container

    part = target.part.to_json()
    return Filling(
        reservation=reserve(create), part=part, build=target.build, python=target.interpreter
    )
