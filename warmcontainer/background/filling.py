"""Compile the modules which a container's Python has missed, at a command's first run.

What this leaves, the next run compiles before it starts.
"""

import os
import threading
import time

from warmcontainer.background.companion_request import CompanionRequest, Filling
from warmcontainer.background.container import Containers, await_start
from warmcontainer.engine.reservation import Reservation
from warmcontainer.errors import WorkloadFailed
from warmcontainer.planner.keys import Part
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.workload.bytecode import BytecodeCache
from warmcontainer.workload.bytecode_compiler import Compiler

_QUIET_S = 1.0
"""Misses are compiled once no new one has been listed for this long."""
_GIVE_UP_AFTER_S = 300


def accompany(
    setup: Setup,
    cache: CacheFolder,
    request: CompanionRequest,
    job: Filling,
    is_dropped: threading.Event,
) -> None:
    part, reservation = Part.from_json(job["part"]), Reservation(*job["reservation"])
    target = BytecodeCache(setup, cache, part, request["image_id"], job["build"], job["python"])
    scratch_path = os.path.join(setup.store.scratch_path, reservation.token)
    compiler = Compiler(reservation.container, scratch_path, is_in_background=True)
    containers = Containers(setup.engine, cache)
    try:
        if request["later"]:
            await_start(lambda: _listed_bytes(target) or containers.are_running(), is_dropped)
        _follow(target, compiler, containers, is_dropped)
    except FileNotFoundError:
        return  # The cache was removed meanwhile.
    except WorkloadFailed:
        if not is_dropped.is_set():
            raise


def _follow(
    target: BytecodeCache, compiler: Compiler, containers: Containers, is_dropped: threading.Event
) -> None:
    """Compile each burst of misses, until the container has ended or has long missed nothing."""
    listed_bytes, active_at = 0, time.monotonic()
    while time.monotonic() - active_at < _GIVE_UP_AFTER_S and not is_dropped.wait(_QUIET_S):
        has_ended = containers.have_ended()
        before_bytes, listed_bytes = listed_bytes, _listed_bytes(target)
        if listed_bytes and (has_ended or listed_bytes == before_bytes):
            target.fill_misses(compiler)
        if listed_bytes != before_bytes:
            active_at = time.monotonic()
        if has_ended:
            return


def _listed_bytes(target: BytecodeCache) -> int:
    with os.scandir(target.view.misses_folder) as entries:
        return sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
