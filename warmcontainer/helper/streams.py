"""A container's stdin, stdout and stderr, which the engine makes anew for each one."""

import contextlib
import fcntl
import os
import signal
import termios
from collections.abc import Iterator, Sequence

from warmcontainer.helper import linux, proc, system_calls
from warmcontainer.helper.container import Container, in_a_child

_COPIES = {"stdout": 4, "stderr": 5, "stdin": 3}
"""The descriptors in which scripts/pid1 keeps them, in the order of `Contents.pipes`."""
_NO_SIZE = bytes(8)


def by_target(container: Container) -> dict[str, str]:
    """Return the streams' names, by what /proc shows of them. A stdin with no input is left out."""
    targets = {proc.link(container.pid, f"fd/{fd}"): name for name, fd in _COPIES.items()}
    return {target: name for target, name in targets.items() if target != os.devnull}


def names_for_criu(container: Container) -> list[str]:
    """Return `Contents.pipes`."""
    names = []
    for fd in _COPIES.values():
        name = proc.link(container.pid, f"fd/{fd}")
        if name.startswith("/dev/pts/"):
            status = os.stat(f"/proc/{container.pid}/fd/{fd}")
            name = f"tty[{status.st_rdev:x}:{status.st_dev:x}]"
        names += [name] if name != os.devnull else []
    return names


@contextlib.contextmanager
def in_place_of(container: Container, old_names: Sequence[str]) -> Iterator[dict[str, int]]:
    """Yield a new container's streams, by the names of the old ones, for CRIU to put in."""
    with contextlib.ExitStack() as stack:
        copies = {}
        for name, fd in zip(old_names, _COPIES.values(), strict=False):
            copies[name] = linux.copy_descriptor(container.pid, fd)
            stack.callback(os.close, copies[name])
        for fd in filter(os.isatty, copies.values()):
            stack.callback(_keep_size, fd, fcntl.ioctl(fd, termios.TIOCGWINSZ, _NO_SIZE))
        yield copies


def _keep_size(terminal: int, size: bytes) -> None:
    """CRIU gives it the size of the dump's, which had no window."""
    if fcntl.ioctl(terminal, termios.TIOCGWINSZ, _NO_SIZE) == _NO_SIZE:
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)


def free_terminal(container: Container) -> None:
    """Take a terminal from the first process, so that the program's session can control it."""

    def take() -> None:
        if os.isatty(terminal := linux.copy_descriptor(container.pid, _COPIES["stdout"])):
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            os.setsid()
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 1)

    in_a_child(take)


def say(container: Container, text: str) -> None:
    """Add a line to the container's log."""
    with open(linux.copy_descriptor(container.pid, _COPIES["stderr"]), "wb", 0) as log:
        log.write(os.fsencode(f"warmcontainer: {text}\n"))


def has_opened_doorbell(pid: int) -> bool:
    """Only scripts/pid1 opens that, and by then it has copied the container's streams."""
    return proc.link(pid, "fd/7").endswith("/doorbell")


def stdin_of(pid: int) -> str:
    """Return what /proc shows of a first process's stdin. scripts/pid1 redirects 0 at times."""
    fd = _COPIES["stdin"] if has_opened_doorbell(pid) else 0
    return proc.link(pid, f"fd/{fd}")


def reader_of_input(container: Container) -> str:
    """Name a process that waits for the container's stdin, if there is one."""
    stdin = stdin_of(container.pid)
    for pid in [container.pid, *proc.descendants(container.pid)]:
        for thread in proc.threads_of(pid):
            number, fd, *_ = [*proc.text(thread, "syscall").split(), "", ""]
            is_reading = number.isdigit() and system_calls.NAMES.get(int(number)) == "read"
            if is_reading and proc.link(pid, f"fd/{int(fd, 16)}") == stdin:
                return proc.name_of(pid)
    return ""
