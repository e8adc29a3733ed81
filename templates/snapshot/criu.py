"""Run CRIU in a container's namespaces, with nothing loaded from that container's image."""

import contextlib
import ctypes
import glob
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from container import Container, Failure

WORK = "/work"
_PROGRAM = "/usr/sbin/criu"
_FLAGS = (
    *("--no-default-config", "--leave-stopped", "--file-locks", "--ext-unix-sk", "--link-remap"),
    *("--tcp-established", "--network-lock=skip", "--manage-cgroups=ignore", "--log-file=log"),
)
_PR_SET_PDEATHSIG = 1


def check_version() -> None:
    """Fail on a CRIU that cannot dump a TCP socket on today's kernels."""
    said = subprocess.run([_PROGRAM, "--version"], capture_output=True, text=True).stdout
    if tuple(map(int, re.findall(r"\d+", said)[:2])) < (4, 2):
        raise Failure(f"the helper image has CRIU {said.strip()}, and 4.2 or later is needed")


def run(container: Container, images: str, words: Sequence[str], fds: Sequence[int] = ()) -> None:
    """Run `criu WORDS`, which inherits `fds`. It leaves the program's processes stopped."""
    # It reaches our files through descriptors, since its root is the container's.
    root, folder, work = (os.open(path, os.O_PATH) for path in ("/", images, WORK))
    loader, libraries = _loader()
    # CRIU would trust a cache of kernel features in the container's /run.
    program = _copy(Path(_PROGRAM).read_bytes().replace(b"/run/criu.kdat\0", b"./././././kdat\0"))
    nowhere = f"{_path(work)}/nothing"
    os.makedirs(f"{WORK}/nothing", exist_ok=True)
    command = ["criu", "--inhibit-cache", "--library-path", _path(root) + libraries, _path(program)]
    command += [*words, *_FLAGS, "-D", _path(folder), "-W", _path(work), "--libdir", nowhere]
    environment = {"PATH": nowhere, "GNUTLS_NO_IMPLICIT_INIT": "1"}
    libc = ctypes.CDLL(None)
    if (child := os.fork()) == 0:
        try:
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            _enter(container)
            # Only a new child is in the PID namespace.
            if (grandchild := os.fork()) == 0:
                libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                os.dup2(2, 1)
                for fd in (root, folder, work, program, *fds):
                    os.set_inheritable(fd, True)
                os.execve(loader, command, environment)
            os._exit(1 if os.waitpid(grandchild, 0)[1] else 0)
        except OSError as error:
            os.write(2, f"{error}\n".encode())
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        raise Failure(f"CRIU failed: {_errors()}")


def _enter(container: Container) -> None:
    """Join the container's cgroups, so that its limits hold, and its namespaces."""
    for line in container.cgroups.splitlines():
        _, controllers, path = line.split(":", 2)
        for name in [controllers.removeprefix("name=")] if controllers else ["", "unified"]:
            members = Path(f"/sys/fs/cgroup/{name}{path}/cgroup.procs")
            if members.exists():
                members.write_text("0")
    spaces = os.CLONE_NEWNS | os.CLONE_NEWPID | os.CLONE_NEWNET | os.CLONE_NEWIPC
    os.setns(container.pidfd, spaces | os.CLONE_NEWUTS | os.CLONE_NEWCGROUP)


def _loader() -> tuple[int, str]:
    """Return a copy of our dynamic loader that reads no file of the container's, and its folder.

    No option turns off /etc/ld.so.preload or the default folders, so their names are changed.
    """
    (path,) = glob.glob(f"/usr/lib/{os.uname().machine}-linux-gnu/ld-linux-*.so.*")
    data, preload = Path(path).read_bytes(), b"/etc/ld.so.preload\0"
    if preload not in data:
        raise Failure("the helper image's C library is not one that we know")
    data = data.replace(preload, bytes(len(preload)))
    data = re.sub(rb"/(lib|usr)(?=/(lib/)?(\w+-linux-gnu/)?\0)", b"/sys", data)
    return _copy(data), os.path.dirname(path)


def _copy(data: bytes) -> int:
    """Return a file in memory that holds `data`, open for reading only."""
    with open(os.memfd_create("criu"), "wb") as file:
        file.write(data)
        return os.open(_path(file.fileno()), os.O_RDONLY)


def _path(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


def _errors() -> str:
    """Return the first errors of CRIU's log."""
    with contextlib.suppress(OSError):
        log = Path(f"{WORK}/log").read_text(errors="replace")
        # It always finds that the container has no /dev/net/tun.
        if lines := re.findall(r"Error \(.*?\): (?!tun: )(.*)", log):
            return " / ".join(lines[:4])
    return "it was killed, or did not start"
