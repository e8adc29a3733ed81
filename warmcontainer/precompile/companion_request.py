"""Decide whether a process should scan the image or precompile beside a container."""

import json
from typing import Any, TypedDict

from warmcontainer.planner.driver_settings import disabling_setting
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import SetupMessage
from warmcontainer.store import scan_summary
from warmcontainer.store.ledger import LedgerState

_LOADER_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_MODULE_LOADING")


class CompanionRequest(TypedDict):
    """What the companion is told."""

    setup: SetupMessage
    cache: str
    part: dict[str, Any] | None
    """The driver's part to compile into. None asks only for a scan."""
    image_id: str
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


def companion_request(planned: Planned, detached: bool, later: bool) -> bytes:
    """Return a `CompanionRequest` as JSON, or nothing if there is no work for a companion."""
    store, settings = planned.setup.store, planned.setup.settings
    facts, slot = planned.facts, planned.plan.driver_slot
    wanted = settings.precompile and planned.storage.is_on_host
    compiles = wanted and planned.has_gpu and not settings.strict and not obstacle(planned)
    if compiles and slot and planned.ledger:
        state = planned.ledger.state
        is_done = state == LedgerState.DONE and planned.cache.is_filled(slot.part)
        compiles = not is_done and state not in (LedgerState.NATIVE, LedgerState.GAVE_UP)
    scans = wanted and scan_summary.recall(store, facts.image.build) is None
    if not compiles and not scans:
        return b""
    # The user's own words follow separately: a request is stored, and they may be secret.
    images_words = facts.argv[: len(facts.argv) - len(facts.container.command)]
    request = CompanionRequest(
        setup=planned.setup.to_message("jobs", "split", "quiet"),
        cache=planned.plan.name,
        part=slot.part.to_json() if slot and compiles else None,
        image_id=facts.image.id,
        argv=[word[:200] for word in images_words[:20]],
        env={k: v[:2000] for k, v in facts.env.items() if k in _LOADER_VARIABLES},
        workdir=facts.workdir[:200],
        warns=planned.has_gpu and not facts.miscomputing_libraries,
        toolkit=planned.has_toolkit_gpu,
        detached=detached,
        later=later,
    )
    return json.dumps(request).encode()
