"""Start this program's own helpers, and other programs."""

from __future__ import annotations

import os
import signal
import sys

from warmcontainer.system import trace

TYPE_CHECKING = False  # `replay` imports this file.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def python_command(module: str, function: str) -> list[str]:
    """Call one of our functions in a new interpreter.

    It gets our search path, which spares it `site`, less the working folder, which may be an
    untrusted checkout.
    """
    path = [entry for entry in sys.path if os.path.isabs(entry)]
    start = f"import sys; sys.path[:] = {[*path, _PACKAGE_PARENT]!a}"
    trace.event("helper", function=f"{module}.{function}")
    return [sys.executable, "-S", "-c", f"{start}; from {module} import {function} as f; f()"]


def find_program(name: str) -> str | None:
    """Like `shutil.which`, which takes too long to import for `run`."""
    candidates = (os.path.join(folder, name) for folder in os.get_exec_path())
    programs = (p for p in candidates if os.path.isfile(p) and os.access(p, os.X_OK))
    return next((path for path in programs if not _leads_here(path)), None)


def _leads_here(path: str) -> bool:
    """A link or script named `docker` may start warmcontainer, which would call it for ever."""
    try:
        with open(path, "rb") as file:
            start = file.read(1024)
    except OSError:
        return False
    return start.startswith(b"#!") and b"warmcontainer" in start.partition(b"\n")[2]


def start_detached(command: Sequence[str], watch_fd: int | None = None) -> None:
    """Start a process that is nobody's child, and whose own streams lead nowhere.

    `watch_fd` becomes its descriptor 3, and our stderr then its descriptor 4.
    """
    keep = "" if watch_fd is None else "exec 3<&0; command exec 4>&2;"
    shell = ["/bin/sh", "-c", f'{keep} exec </dev/null >/dev/null 2>&1; "$@" &', "sh", *command]
    actions = [] if watch_fd is None else [(os.POSIX_SPAWN_DUP2, watch_fd, 0)]
    try:
        pid = os.posix_spawn(shell[0], shell, os.environ, file_actions=actions, setsid=True)
    except NotImplementedError:  # A Python built for old C libraries, as conda's is.
        import subprocess

        subprocess.run(shell, stdin=watch_fd, start_new_session=True)
    else:
        os.waitpid(pid, 0)


def start_companion(request: bytes, command: Sequence[str]) -> int:
    """Start `precompile.companion`. Returns the descriptor whose closing it watches for."""
    # Cut to fit a pipe's buffer. The words only serve a guess.
    message = b"\0".join([request, *(os.fsencode(word)[:200] for word in command[:20])])
    theirs, ours = os.pipe()
    try:
        os.set_blocking(ours, False)
        os.write(ours, message)
        start_detached(python_command("warmcontainer.precompile.companion", "main"), theirs)
    except OSError:
        pass  # The container runs just as well without it.
    os.close(theirs)
    return ours


def become(command: Sequence[str]) -> NoReturn:
    """Replace this process, so that signals, the terminal and the exit status are the new one's."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    trace.event("exec", program=command[0])
    os.execv(command[0], list(command))
