"""The record of what a `run` has decided, and the one function that carries it out.

`replay` stores such a record and imports this file, so every import here costs each warm start.
The records are therefore plain dicts, whose types exist only for the type checker.
"""

from __future__ import annotations

import os

from warmcontainer.store import paths
from warmcontainer.system import processes, trace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn, TypedDict

    class StartTasks(TypedDict):
        """What is done at each start of a container on a cache."""

        runs_path: str
        counter_path: str
        companion_request: bytes
        filler_request: bytes
        """Each is empty if that process is not needed."""

    class Launch(TypedDict):
        """A container that is ready to start."""

        command: list[str]
        """The whole `docker run` line."""
        command_words: int
        """How many words at its end are the container's own command."""
        tasks: StartTasks | None
        """None for a container without a lasting cache."""


def execute(launch: Launch, lock_fds: Sequence[int]) -> NoReturn:
    """Become the container's `docker run`, which then holds the locks for as long as it lives."""
    command, kept_fds = launch["command"], list(lock_fds)
    if launch["tasks"]:
        kept_fds += do_tasks(launch["tasks"], command[len(command) - launch["command_words"] :])
    for fd in kept_fds:
        os.set_inheritable(fd, True)
    processes.become(command)


def do_tasks(tasks: StartTasks, container_command: Sequence[str], starts: int = 1) -> list[int]:
    """Count the starts, and start the helpers. Return the descriptors to keep open for them."""
    try:
        paths.append_stamp(tasks["runs_path"])
        for _ in range(starts):
            paths.count_one(tasks["counter_path"])
    except OSError as error:
        trace.failure(error)  # A lost count must not stop the container.
    fds = start_companion(tasks["companion_request"], container_command)
    if request := tasks["filler_request"]:
        fds.append(processes.start_background("warmcontainer.launch.bytecode_filler", request))
    return fds


def start_companion(request: bytes, container_command: Sequence[str]) -> list[int]:
    """Start the companion, if there is a request. Return the descriptor that it watches."""
    if not request:
        return []
    # Cut to fit a pipe's buffer. The words only serve a guess.
    words = (os.fsencode(word)[:200] for word in container_command[:20])
    module, message = "warmcontainer.precompile.companion", b"\0".join([request, *words])
    return [processes.start_background(module, message, lends_stderr=True)]
