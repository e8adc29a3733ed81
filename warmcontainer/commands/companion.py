"""The entry point of the process beside a container. Most containers need nothing of it.

So it first waits, with next to nothing imported, to see whether the container lasts.
"""

import contextlib
import json
import os
import select

WATCH_FD = 3
_NICENESS = 10
_BEFORE_COMPILING_S, _BEFORE_SCANNING_S = 0.3, 1.0


def main() -> None:
    os.nice(_NICENESS)
    # With automatic grouping, a session competes with others by this value alone.
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as file:
        file.write("19")
    os.chdir("/")
    request = json.loads(os.read(WATCH_FD, 1 << 17))
    wait_s = _BEFORE_COMPILING_S if request["part"] else _BEFORE_SCANNING_S
    if is_released(wait_s) and not request["detached"]:
        return
    from warmcontainer.commands.following import accompany

    accompany(request)


def is_released(timeout_s: float = 0) -> bool:
    """Whether the command that started the container has ended."""
    return bool(select.select([WATCH_FD], [], [], timeout_s)[0])
