"""Keep a user told while a step of a snapshot takes long."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from warmcontainer.text.reporter import Reporter

EVERY_S = 10


@contextlib.contextmanager
def step(say: Reporter, text: str, detail: Callable[[], str] = str) -> Iterator[None]:
    """Say what the block does, and then now and then how far it has come."""
    began, has_ended = time.monotonic(), threading.Event()

    def repeat() -> None:
        while not has_ended.wait(EVERY_S):
            with contextlib.suppress(OSError, ValueError):
                say(f"  {time.monotonic() - began:.0f} s  {detail()}".rstrip())

    say(text)
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
