"""The companion's two ties to the command that started it: a pipe to watch, and its stderr."""

import contextlib
import os
import select
import threading

from warmcontainer.system import processes
from warmcontainer.system.processes import LENT_STDERR_FD
from warmcontainer.text.reporter import Reporter


def let_go() -> None:
    """Close our copy of the user's stderr."""
    os.dup2(2, LENT_STDERR_FD, inheritable=False)  # Our own stderr leads nowhere.


def let_go_when_released() -> None:
    """Close the user's stderr as soon as the command ends, so that no pipe waits for us."""

    def wait() -> None:
        processes.is_released(None)
        let_go()

    threading.Thread(target=wait, daemon=True).start()


def _write(text: str) -> None:
    """Write one whole line to the user's stderr, or drop it if that would block."""
    from warmcontainer.text.printable import printable

    line = f"warmcontainer: {printable(text)}\n"
    with contextlib.suppress(OSError):
        if os.isatty(LENT_STDERR_FD):
            # A row of spaces wraps only if the container has left a line unfinished, so nothing
            # is overwritten. `docker run -t` puts the terminal in raw mode, which needs the \r.
            line = f"{' ' * os.get_terminal_size(LENT_STDERR_FD).columns}\r{line[:-1]}\r\n"
        if select.select([], [LENT_STDERR_FD], [], 0)[1]:
            os.write(LENT_STDERR_FD, line.encode())


say = Reporter(_write)
