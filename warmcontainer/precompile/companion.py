"""The entry point of the process beside a container. Most containers need nothing of it.

So it first waits to see whether the container lasts, and only then loads the code that compiles.
"""

import json
import os
import time

from warmcontainer.engine.reservation import Reservation, taken_over
from warmcontainer.precompile import user_terminal
from warmcontainer.precompile.companion_request import CompanionRequest
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import processes

_NICENESS = 10
_BEFORE_COMPILING_S, _BEFORE_SCANNING_S = 0.3, 1.0


def main() -> None:
    """Read the request, and go on only if the container is still running a moment later."""
    os.chdir("/")
    request: CompanionRequest = json.loads(processes.read_request())
    user_terminal.let_go_when_released()
    setup = Setup.from_message(request["setup"])
    cache = CacheFolder(setup.store, request["cache"])
    with (
        setup.store.noting_failure(f"precompiling for {cache.name}"),
        taken_over(setup.engine, cache, Reservation(*request["reservation"])) as is_dropped,
    ):
        os.nice(_NICENESS)  # On Linux this spares the thread that removes the reserved container.
        delay_s = _BEFORE_COMPILING_S if request["part"] else _BEFORE_SCANNING_S
        left_s = max(0, request["started"] + delay_s - time.time())
        if request["detached"]:
            user_terminal.let_go()
        if processes.is_released(left_s) and not (request["detached"] or request["later"]):
            return
        from warmcontainer.precompile.companion_loop import accompany

        accompany(setup, cache, request, is_dropped)
