"""What is done at each start of a container. A replay imports this, so it imports little."""

from __future__ import annotations

from warmcontainer.store import paths
from warmcontainer.system import trace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class StartTasks(TypedDict):
        runs_path: str
        counter_path: str


def do_tasks(tasks: StartTasks, starts: int = 1) -> None:
    """Count the starts."""
    try:
        paths.append_stamp(tasks["runs_path"])
        for _ in range(starts):
            paths.count_one(tasks["counter_path"])
    except OSError as error:
        trace.failure(error)  # A lost count must not stop the container.
