"""The companion's two ties to the command that started it: a pipe to watch, and its stderr."""

import contextlib
import os
import select
import threading

from warmcontainer.system import processes
from warmcontainer.text.reporter import Reporter

_STDERR_FD = 4


def is_released(timeout_s: float | None = 0) -> bool:
    """Whether the command that started the container has ended."""
    return bool(select.select([processes.REQUEST_FD], [], [], timeout_s)[0])


def let_go() -> None:
    os.dup2(2, _STDERR_FD)  # Our own stderr leads nowhere.


def let_go_when_released() -> None:
    """Whoever reads the user's stderr through a pipe must not have to wait for us."""

    def wait() -> None:
        is_released(None)
        let_go()

    threading.Thread(target=wait, daemon=True).start()


def _write(text: str) -> None:
    """One whole line, which is dropped rather than waited with."""
    from warmcontainer.text.printable import printable

    line = f"warmcontainer: {printable(text)}\n"
    with contextlib.suppress(OSError):
        if os.isatty(_STDERR_FD):
            # A row of spaces wraps only if the container has left a line unfinished, so nothing
            # is overwritten. `docker run -t` puts the terminal in raw mode, which needs the \r.
            line = f"{' ' * os.get_terminal_size(_STDERR_FD).columns}\r{line[:-1]}\r\n"
        if select.select([], [_STDERR_FD], [], 0)[1]:
            os.write(_STDERR_FD, line.encode())


say = Reporter(_write)
