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

    class Launch(TypedDict):
        """A container that is ready to start."""

        command: list[str]
        """The whole `docker run` line."""
        tasks: StartTasks | None
        """None for a container without a lasting cache."""


def execute(launch: Launch, lock_fds: Sequence[int]) -> NoReturn:
    """Become the container's `docker run`, which then holds the locks for as long as it lives."""
    if launch["tasks"]:
        do_tasks(launch["tasks"])
    for fd in lock_fds:
        os.set_inheritable(fd, True)
    processes.become(launch["command"])


def do_tasks(tasks: StartTasks, starts: int = 1) -> None:
    """Count the starts."""
    try:
        paths.append_stamp(tasks["runs_path"])
        for _ in range(starts):
            paths.count_one(tasks["counter_path"])
    except OSError as error:
        trace.failure(error)  # A lost count must not stop the container.
