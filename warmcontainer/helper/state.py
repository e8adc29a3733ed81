"""The state of a container that is dumped or restored. docs/architecture.md has the table.

It is one word in a file in the container's memory, and only its owner writes it. scripts/pid1 and
the helper both try to make the folder `owner`, so exactly one of them ever starts the program.
"""

import contextlib
import os
import select
import stat
import time
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TypeVar

from warmcontainer.helper.container import Child, Container
from warmcontainer.helper.protocol import STATE, Cause, Failure

FOLDER = Path(STATE)
_START_TIMEOUT_S = 30
_WORD_BYTES = 20
_T = TypeVar("_T")


class State(Enum):
    WAITING = "waiting"
    CHANGING = "changing"
    RESUMED = "resumed"
    AFRESH = "afresh"
    STARTED = "started"
    DUMPED = "dumped"


def await_first(container: Container) -> State:
    """Wait until the container's first process has said where it stands."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    while True:
        try:
            return read(container)
        except FileNotFoundError:
            if time.monotonic() > deadline or container.has_ended:
                raise Failure("the container does not wait for a restore") from None
            time.sleep(0.002)


def claim(container: Container, state: State) -> None:
    """Become the owner of a waiting container, unless it has started its program afresh."""

    def take() -> None:
        try:
            (FOLDER / "owner").mkdir()
        except FileExistsError:
            raise Failure("the program has started already", Cause.CONTAINER) from None
        write("state", state.value)

    container.inside(take)


def decline(container: Container, why: str) -> None:
    """Have a container whose files are as they were start its program afresh, and say why."""
    text = "".join(each if each.isprintable() else "?" for each in why)

    def tell() -> None:
        write("why", f"warmcontainer: warning: starting from the caches, since {text}")
        (FOLDER / "owner").mkdir(exist_ok=True)
        write("state", State.AFRESH.value)

    container.inside(tell)
    ring(container)


def read(container: Container) -> State:
    return State(text_of(container, "state"))


def text_of(container: Container, name: str, most_bytes: int = _WORD_BYTES) -> str:
    with open(container.open(f"{FOLDER}/{name}"), "rb", 0) as file:
        return (file.read(most_bytes) or b"").decode(errors="replace").strip()


def enter(container: Container, state: State) -> None:
    container.inside(lambda: write("state", state.value))


def write(name: str, text: str) -> None:
    """Replace a file of the state's folder in one step. This runs in `Container.inside`."""
    partial = FOLDER / f"{name}.new"
    partial.unlink(missing_ok=True)  # A program whose hooks have run could have left a link.
    with open(partial, "xb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(os.fsencode(f"{text}\n"))
    os.replace(partial, FOLDER / name)


def ring(container: Container, word: str = "") -> None:
    """Have the container's first process look at its state again, and know that we are alive."""
    with (
        contextlib.suppress(OSError),
        open(container.open(f"{FOLDER}/doorbell", os.O_WRONLY | os.O_NOFOLLOW), "wb", 0) as bell,
    ):
        if stat.S_ISFIFO(os.fstat(bell.fileno()).st_mode):
            bell.write(f"{word}\n".encode())


def within(container: Container, limit_s: float, work: Callable[[], _T]) -> _T:
    """Return `work()`, done by a child. Meanwhile tell the container that we are alive."""
    child, deadline = Child(work), time.monotonic() + limit_s
    while not select.select([child.fileno(), container.pidfd], [], [], 1)[0]:
        ring(container)
        if time.monotonic() > deadline:
            child.kill()
            raise Failure(f"it took more than {limit_s:.0f} s")
    if not select.select([child], [], [], 1)[0]:
        child.kill()
    return child.result()


def has_crashed(folder_fd: int) -> bool:
    """Return whether an ended container's program has failed, with no signal from outside."""
    names = os.listdir(folder_fd)
    if "status" not in names or "signalled" in names:
        return False
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open("status", flags, dir_fd=folder_fd), "rb", 0) as file:
        return file.read(_WORD_BYTES) != b"0\n"
