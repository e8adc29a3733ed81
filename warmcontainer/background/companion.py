"""The process beside a container, which precompiles for it and compiles the bytecode it misses.

Most containers need nothing of it. So it first waits to see whether the container lasts, and only
then loads the code that compiles.
"""

import json
import os
import threading
import time

from warmcontainer.background import user_terminal
from warmcontainer.background.companion_request import CompanionRequest, Filling, Precompiling
from warmcontainer.engine.reservation import Reservation, taken_over
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import processes

_NICENESS = 10
_BEFORE_COMPILING_S, _BEFORE_SCANNING_S = 0.3, 1.0


def main() -> None:
    os.chdir("/")
    request: CompanionRequest = json.loads(processes.read_request())
    user_terminal.let_go_when_released()
    if request["detached"]:
        user_terminal.let_go()
    setup = Setup.from_message(request["setup"])
    cache = CacheFolder(setup.store, request["cache"])
    if request["filling"]:
        threading.Thread(target=_fill, args=(setup, cache, request, request["filling"])).start()
    if request["precompiling"]:
        _precompile(setup, cache, request, request["precompiling"])


def _precompile(
    setup: Setup, cache: CacheFolder, request: CompanionRequest, job: Precompiling
) -> None:
    with (
        setup.store.noting_failure(f"precompiling for {cache.name}"),
        taken_over(setup.engine, cache, Reservation(*job["reservation"])) as is_dropped,
    ):
        os.nice(_NICENESS)  # On Linux this spares the other threads.
        delay_s = _BEFORE_COMPILING_S if job["part"] else _BEFORE_SCANNING_S
        left_s = max(0, job["started"] + delay_s - time.time())
        if processes.is_released(left_s) and not (request["detached"] or request["later"]):
            return
        from warmcontainer.background.precompiling import accompany

        accompany(setup, cache, request, job, is_dropped)


def _fill(setup: Setup, cache: CacheFolder, request: CompanionRequest, job: Filling) -> None:
    with (
        setup.store.noting_failure(f"compiling bytecode for {cache.name}"),
        taken_over(setup.engine, cache, Reservation(*job["reservation"])) as is_dropped,
    ):
        from warmcontainer.background.filling import accompany

        accompany(setup, cache, request, job, is_dropped)
