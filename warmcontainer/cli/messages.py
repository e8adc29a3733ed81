"""Our own words. They go to stderr, because stdout belongs to the container or the result."""

import contextlib
import os

from warmcontainer.core.printable import printable


def say(text: str) -> None:
    # One write, so that lines of parallel runs do not mix. A closed stderr must not stop a run.
    with contextlib.suppress(OSError):
        os.write(2, f"warmcontainer: {printable(text)}\n".encode())
