"""Start this program's own helpers, and other programs."""

from __future__ import annotations

import fcntl
import os
import sys

from warmcontainer.system import trace

TYPE_CHECKING = False  # `replay` imports this file.
if TYPE_CHECKING:
    import signal
    from collections.abc import Mapping, Sequence
    from typing import NoReturn
else:
    import _signal as signal  # The same, without the enums that are slow to import.

REQUEST_FD, LENT_STDERR_FD = 3, 4
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def python_command(module: str, function: str) -> list[str]:
    """Return the command that calls one of our functions in a new interpreter.

    It gets our search path, which spares it `site`, less the working folder, which may be an
    untrusted checkout.
    """
    path = [entry for entry in sys.path if os.path.isabs(entry)]
    start = f"import sys; sys.path[:] = {[*path, _PACKAGE_PARENT]!a}"
    trace.event("helper", function=f"{module}.{function}")
    return [sys.executable, "-S", "-c", f"{start}; from {module} import {function} as f; f()"]


def find_program(name: str) -> str | None:
    """Return a program's path, as `shutil.which` does, which takes too long to import for `run`."""
    candidates = (os.path.join(folder, name) for folder in os.get_exec_path())
    programs = (p for p in candidates if os.path.isfile(p) and os.access(p, os.X_OK))
    return next((path for path in programs if not _leads_here(path)), None)


def _leads_here(path: str) -> bool:
    """Return whether a program is a script that starts warmcontainer, and so would loop."""
    try:
        with open(path, "rb") as file:
            start = file.read(1024)
    except OSError:
        return False
    return start.startswith(b"#!") and b"warmcontainer" in start.partition(b"\n")[2]


def start_detached(
    command: Sequence[str],
    input_fd: int | None = None,
    given_fds: Sequence[int] = (),
    *,
    lends_stderr: bool = False,
) -> None:
    """Start a process that is nobody's child, and whose own streams lead nowhere.

    `input_fd` becomes its descriptor 3. With `lends_stderr`, our stderr is its descriptor 4. The
    `given_fds`, from `duplicate_to_give`, keep their numbers. It gets no other descriptor: it may
    live for long, and must not hold a lock or a pipe of ours, or of the script that started us.
    """
    keep = "" if input_fd is None else "exec 3<&0;"
    keep += "command exec 4>&2;" if lends_stderr else ""
    shell = ["/bin/sh", "-c", f'{keep} exec </dev/null >/dev/null 2>&1; "$@" &', "sh", *command]
    for fd in given_fds:
        os.set_inheritable(fd, True)
    actions: list[tuple[int, ...]] = []
    if input_fd is not None:
        actions.append((os.POSIX_SPAWN_DUP2, input_fd, 0))
    open_fds = map(int, os.listdir("/proc/self/fd"))
    actions += [(os.POSIX_SPAWN_CLOSE, fd) for fd in open_fds if fd > 2 and fd not in given_fds]
    try:
        pid = os.posix_spawn(shell[0], shell, os.environ, file_actions=actions, setsid=True)
    except NotImplementedError:  # A Python built for old C libraries, as conda's is.
        import subprocess

        subprocess.run(shell, stdin=input_fd, start_new_session=True, pass_fds=given_fds)
    else:
        os.waitpid(pid, 0)


def duplicate_to_give(fd: int) -> int:
    """Return a copy of a descriptor, with a number that is high enough for `given_fds`."""
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10)


def start_background(
    module: str, request: bytes, given_fds: Sequence[int] = (), *, lends_stderr: bool = False
) -> int:
    """Run a module's `main` in a detached process, which gets `request` from `read_request`.

    Return our end of the pipe that carries it. The process can see when that end is closed.
    """
    theirs, ours = os.pipe()
    try:
        try:
            command = python_command(module, "main")
            start_detached(command, theirs, given_fds, lends_stderr=lends_stderr)
        finally:
            os.close(theirs)
        # Only a request that is larger than the pipe's buffer waits for the process.
        with open(ours, "wb", closefd=False) as pipe:
            pipe.write(b"%d\n%s" % (len(request), request))
    except OSError as error:
        trace.failure(error)  # The container runs just as well without it.
    return ours


def read_request() -> bytes:
    """In a background process, return what `start_background` was given."""
    with open(REQUEST_FD, "rb", closefd=False) as pipe:
        return pipe.read(int(pipe.readline()))


def is_released(timeout_s: float | None = 0) -> bool:
    """In a background process, return whether the command that started it has ended."""
    import select

    return bool(select.select([REQUEST_FD], [], [], timeout_s)[0])


def become(command: Sequence[str], environment: Mapping[str, str] = os.environ) -> NoReturn:
    """Replace this process, so that signals, the terminal and the exit status are the new one's."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    trace.event("exec", program=command[0])
    os.execve(command[0], list(command), environment)
