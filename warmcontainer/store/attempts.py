"""Let commands that start together share one attempt at a slow job, such as a pull."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.store.root import read_record
from warmcontainer.system import locks
from warmcontainer.system.small_files import write_json


class Attempt(NamedTuple):
    """How an attempt ended."""

    ended: float = 0
    failures: int = 0
    """How many attempts in a row have failed, this one included."""
    problem: str = ""


class Turn(NamedTuple):
    """One command's turn at the job."""

    path: str
    last: Attempt
    is_shared: bool
    """Whether `last` ended while this command waited, so that it need not try again."""

    def record(self, failures: int, problem: str) -> None:
        """Note that an attempt has just ended."""
        write_json(self.path, Attempt(time.time(), failures, problem))


@contextlib.contextmanager
def taking_turn(path: str) -> Iterator[Turn]:
    """Wait until no other command is at the job whose last attempt is recorded at `path`."""
    arrived = time.time()
    with locks.holding(f"{path}.lock"):
        last = read_record(path, Attempt) or Attempt()
        yield Turn(path, last, arrived < last.ended <= time.time())
