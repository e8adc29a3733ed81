"""The record of what a `run` has decided, and the one function that carries it out.

`replay` stores such a record and imports this file, so every import here costs each warm start.
The records are therefore plain dicts, whose types exist only for the type checker.
"""

from __future__ import annotations

import os

from warmcontainer.start.tasks import do_tasks
from warmcontainer.system import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn, TypedDict

    from warmcontainer.start.tasks import StartTasks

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
