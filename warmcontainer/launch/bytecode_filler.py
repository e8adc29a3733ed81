"""The background process that compiles the modules which a container's Python has missed.

Most starts miss nothing, so it loads the rest of the program only when there is work.
"""

from __future__ import annotations

import json
import os
import time

from warmcontainer.system import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from warmcontainer.workload.bytecode import FillerRequest

_QUIET_S = 1.0
"""Misses are compiled once no new one has been listed for this long."""
_GIVE_UP_AFTER_S, _AWAIT_START_S = 300, 60


def main() -> None:
    """Compile each burst of misses, until the container has ended or has long missed nothing."""
    os.nice(10)
    os.chdir("/")
    request: FillerRequest = json.loads(processes.read_request())
    listed_bytes, active_at = 0, time.monotonic()
    may_start = request["later"]
    while time.monotonic() - active_at < _GIVE_UP_AFTER_S:
        has_ended = processes.is_released(_QUIET_S)
        if has_ended and request["detached"]:
            time.sleep(_QUIET_S)
            is_running = _is_in_use(request)
            may_start = (
                may_start and not is_running and time.monotonic() - active_at < _AWAIT_START_S
            )
            has_ended = not is_running and not may_start
        before_bytes, listed_bytes = listed_bytes, _size_of(request["misses_folder"])
        if listed_bytes and (has_ended or listed_bytes == before_bytes):
            may_start = False
            _fill(request)
        if listed_bytes != before_bytes:
            active_at = time.monotonic()
        if has_ended:
            return


def _size_of(folder: str) -> int:
    """Return the bytes in the lists of misses."""
    try:
        with os.scandir(folder) as entries:
            return sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
    except OSError:
        return 0


def _is_in_use(request: FillerRequest) -> bool:
    """Return whether any container has the list of misses mounted."""
    from warmcontainer.engine import cache_users
    from warmcontainer.errors import EngineError
    from warmcontainer.prepare.setup import Setup

    try:
        users = cache_users.of_engine(Setup.from_message(request["setup"]).engine)
    except EngineError:
        return False
    return request["misses_folder"] in users.running


def _fill(request: FillerRequest) -> None:
    from warmcontainer.workload.bytecode import BytecodeCache

    target = BytecodeCache.from_request(request)
    with target.setup.store.noting_failure(f"compiling bytecode for {request['cache']}"):
        try:
            target.fill_misses()
        except FileNotFoundError:
            return  # The cache was removed meanwhile.
