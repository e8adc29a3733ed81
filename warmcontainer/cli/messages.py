"""Our own words. They go to stderr, because stdout belongs to the container or the result."""

import contextlib
import os

from warmcontainer.text.printable import printable
from warmcontainer.text.reporter import Reporter


def line(text: str) -> bytes:
    """Return a message as its line on stderr."""
    return f"warmcontainer: {printable(text)}\n".encode()


def _write(text: str) -> None:
    # One write, so that the lines of parallel commands do not mix.
    with contextlib.suppress(OSError):
        os.write(2, line(text))


say = Reporter(_write)
