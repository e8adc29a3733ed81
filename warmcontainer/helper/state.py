"""The state of a container that is dumped or restored. docs/architecture.md has the table.

It is one word in a file in the container's memory, and only its owner writes it. scripts/pid1 and
the helper both try to make the folder `owner`, so exactly one of them ever starts the program.
"""

import os
import time
from enum import Enum
from pathlib import Path

from warmcontainer.helper.container import Container
from warmcontainer.helper.protocol import STATE, Failure

FOLDER = Path(STATE)
_START_TIMEOUT_S = 60


class State(Enum):
    WAITING = "waiting"
    CHECKING = "checking"
    CHANGING = "changing"
    RESUMED = "resumed"
    AFRESH = "afresh"
    STARTED = "started"
    DUMPED = "dumped"


def claim(container: Container) -> None:
    """Become the owner of a waiting container, unless it has started its program afresh."""

    def take() -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not (FOLDER / "state").exists():
            if time.monotonic() > deadline or not FOLDER.exists():
                raise Failure("the container does not wait for a restore")
            time.sleep(0.002)
        try:
            (FOLDER / "owner").mkdir()
        except FileExistsError:
            raise Failure("the program has started already") from None
        write("state", State.CHECKING.value)

    container.inside(take)


def read(container: Container) -> State:
    return State(container.inside((FOLDER / "state").read_text).strip())


def enter(container: Container, state: State) -> None:
    container.inside(lambda: write("state", state.value))


def write(name: str, text: str) -> None:
    """Replace a file of the state's folder in one step. This runs in `Container.inside`."""
    partial = FOLDER / f"{name}.new"
    partial.unlink(missing_ok=True)  # A program whose hooks have run could have left a link.
    with open(partial, "x") as file:
        os.fchmod(file.fileno(), 0o644)
        print(text, file=file)
    os.replace(partial, FOLDER / name)
