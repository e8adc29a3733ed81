"""The entry point of the process beside a container. Most containers need nothing of it.

So it first waits, with next to nothing imported, to see whether the container lasts.
"""

import os
import time

from warmcontainer.precompile import user_terminal
from warmcontainer.system import processes

_NICENESS = 10
_START_UP_S = 0.2
_BEFORE_COMPILING_S, _BEFORE_SCANNING_S = 0.3, 1.0


def main() -> None:
    """Read the request, and go on only if the container is still running a moment later."""
    started = time.time() - _START_UP_S
    os.nice(_NICENESS)
    os.chdir("/")
    message, *command = processes.read_request().split(b"\0")
    if processes.is_released(_BEFORE_COMPILING_S):
        user_terminal.let_go()
    import json  # Any sooner, it would take CPU time from the container's start.

    request = json.loads(message)
    request["argv"] += map(os.fsdecode, command)
    if request["detached"]:
        user_terminal.let_go()
    wait_s = 0 if request["part"] else _BEFORE_SCANNING_S - _BEFORE_COMPILING_S
    if processes.is_released(wait_s) and not request["detached"]:
        return
    user_terminal.let_go_when_released()
    from warmcontainer.precompile.companion_loop import accompany

    accompany(request, started)
