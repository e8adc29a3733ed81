"""The background process that compiles the modules which a container's Python has missed.

It is started at a command's first run. What it leaves, the next run compiles before it starts.
"""

import json
import os
import threading
import time
from typing import Any, TypedDict

from warmcontainer.engine import cache_users
from warmcontainer.engine.reservation import Reservation, reserving, taken_over
from warmcontainer.engine.scratch import Scratch
from warmcontainer.errors import WorkloadFailed
from warmcontainer.planner.keys import Part
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import Setup, SetupMessage
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import processes
from warmcontainer.workload.bytecode import BytecodeCache
from warmcontainer.workload.bytecode_compiler import Compiler

_QUIET_S = 1.0
"""Misses are compiled once no new one has been listed for this long."""
_GIVE_UP_AFTER_S, _AWAIT_START_S = 300, 60


class FillerRequest(TypedDict):
    """What the filler is told."""

    setup: SetupMessage
    cache: str
    part: dict[str, Any]
    image_id: str
    build: str
    interpreter: str
    reservation: list[Any]
    later: bool
    """Whether the container is only created now."""


def start_filler(planned: Planned, later: bool) -> list[int]:
    """Start a filler if the image may need one. Return the descriptor that it watches."""
    target, setup = BytecodeCache.of(planned), planned.setup
    if target is None or not setup.settings.precompile:
        return []

    def create(space: Scratch) -> str:
        image = (target.image_id, target.interpreter)
        return Compiler.create(setup, space, *image, is_in_background=True).container

    with reserving(setup.engine, planned.cache, create, planned.lifetime) as (reservation, lock_fd):
        request = FillerRequest(
            setup=setup.to_message("jobs"),
            cache=planned.plan.name,
            part=target.part.to_json(),
            image_id=target.image_id,
            build=target.build,
            interpreter=target.interpreter,
            reservation=list(reservation),
            later=later,
        )
        message = json.dumps(request).encode()
        return [
            processes.start_background("warmcontainer.launch.bytecode_filler", message, [lock_fd])
        ]


def main() -> None:
    os.chdir("/")
    request: FillerRequest = json.loads(processes.read_request())
    setup, reservation = Setup.from_message(request["setup"]), Reservation(*request["reservation"])
    cache, part = CacheFolder(setup.store, request["cache"]), Part.from_json(request["part"])
    target = BytecodeCache(
        setup, cache, part, request["image_id"], request["build"], request["interpreter"]
    )
    scratch_path = os.path.join(setup.store.scratch_path, reservation.token)
    compiler = Compiler(reservation.container, scratch_path, is_in_background=True)
    with (
        setup.store.noting_failure(f"compiling bytecode for {cache.name}"),
        taken_over(setup.engine, cache, reservation) as is_dropped,
    ):
        try:
            _follow(target, compiler, is_dropped, request["later"])
        except FileNotFoundError:
            return  # The cache was removed meanwhile.
        except WorkloadFailed:
            if not is_dropped.is_set():
                raise


def _follow(
    target: BytecodeCache, compiler: Compiler, is_dropped: threading.Event, may_start: bool
) -> None:
    """Compile each burst of misses, until the container has ended or has long missed nothing."""
    listed_bytes, active_at = 0, time.monotonic()
    while time.monotonic() - active_at < _GIVE_UP_AFTER_S and not is_dropped.wait(_QUIET_S):
        has_ended = False
        if processes.is_released():
            is_running = cache_users.of_engine(target.setup.engine).are_running_on(target.cache)
            if is_running or time.monotonic() - active_at > _AWAIT_START_S:
                may_start = False
            has_ended = not is_running and not may_start
        before_bytes, listed_bytes = listed_bytes, _size_of(target.view.misses_folder)
        if listed_bytes and (has_ended or listed_bytes == before_bytes):
            may_start = False
            target.fill_misses(compiler)
        if listed_bytes != before_bytes:
            active_at = time.monotonic()
        if has_ended:
            return


def _size_of(folder: str) -> int:
    """Return the bytes in the lists of misses."""
    with os.scandir(folder) as entries:
        return sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
