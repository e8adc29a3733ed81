"""Decide whether a process should scan the image or precompile beside a container."""

import json

from warmcontainer.planner.driver_settings import driver_cache_defeat
from warmcontainer.prepare.plan_container import Planned
from warmcontainer.store.ledger import DONE, MAX_ATTEMPTS, NATIVE

_LOADER_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_MODULE_LOADING")


def obstacle(planned: Planned) -> str:
    """Why entries compiled on this host would not reach the container, if they would not."""
    machine = planned.facts.machine
    if not planned.info.local:
        return "the engine is on another host"
    if not machine.gpus:
        return machine.gpu_problem or "this host has no NVIDIA driver or GPU"
    if defeat := driver_cache_defeat(planned.facts.env):
        return f"{defeat} turns the driver's cache off"
    return "" if planned.plan.driver_slot else "the driver's cache is not one that we keep"


def companion_request(planned: Planned, detached: bool, later: bool) -> bytes:
    """What to tell `processes.start_companion`. Empty if there is no work for one."""
    store, engine, settings = planned.setup
    facts, slot = planned.facts, planned.plan.driver_slot
    wanted = settings.precompile and planned.info.local
    compiles = wanted and planned.has_gpu and not settings.strict and not obstacle(planned)
    if compiles and slot and planned.ledger:
        state = planned.ledger.state
        is_over = state == NATIVE or (isinstance(state, int) and state >= MAX_ATTEMPTS)
        compiles = not is_over and not (state == DONE and planned.cache.is_filled(slot.part))
    if not compiles and not (wanted and store.recall(f"scanned-{facts.image.build}") is None):
        return b""
    request = {
        "store": store.root,
        "endpoint": engine.endpoint,
        "cache": planned.plan.name,
        "part": slot.part.to_json() if slot and compiles else None,
        "image_id": facts.image.id,
        # The user's own words follow separately: a request is stored, and they may be secret.
        "argv": [word[:200] for word in facts.argv[: -len(facts.container.command) or None][:20]],
        "env": {k: v[:2000] for k, v in facts.env.items() if k in _LOADER_VARIABLES},
        "workdir": facts.workdir[:200],
        "settings": {"jobs": settings.jobs, "split": settings.split, "quiet": settings.quiet},
        "warns": planned.has_gpu and not facts.old_math,
        "toolkit": planned.has_toolkit_gpu,
        "detached": detached,
        "later": later,
    }
    return json.dumps(request).encode()
