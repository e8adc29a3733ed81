"""The workload's container, as the helper sees it from the host's PID namespace."""

import contextlib
import os
import pickle
import re
import select
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import Generic, NamedTuple, TypeVar

from warmcontainer.helper import linux, proc
from warmcontainer.helper.protocol import Failure, Target

FIRST_PID = 1000
"""The program's processes have higher numbers than this, which a new container still has free."""
_STOP_TIMEOUT_S = 60
_T = TypeVar("_T")


class Mount(NamedTuple):
    filesystem: str
    root: str
    """The folder of that filesystem which is mounted."""
    device: int
    """As the kernel itself counts it."""

    @property
    def is_anonymous_volume(self) -> bool:
        return bool(re.search(r"/[0-9a-f]{64}/(_data|volumes/[0-9a-f]{64})$", self.root))

    @property
    def ends_with_container(self) -> bool:
        """Or with its pod."""
        is_memory = self.filesystem == "tmpfs" and self.root == "/"
        is_empty_dir = os.path.dirname(self.root).endswith("/kubernetes.io~empty-dir")
        return is_memory or is_empty_dir or self.is_anonymous_volume


class Container:
    """A running container."""

    def __init__(self, target: Target) -> None:
        self.pid, self.pidfd = target.pid, os.pidfd_open(target.pid)
        self.cgroups = proc.text(self.pid, "cgroup")
        if target.container not in self.cgroups:
            raise Failure("the container has ended")
        self.mounts, self.is_on_host_network = self.read_mounts(), target.is_on_host_network
        self.is_in_a_pod = target.is_in_a_pod
        self.inputs, folders = self.inside(
            lambda: [list(map(os.path.realpath, p)) for p in (target.inputs, target.own_folders)]
        )
        # A restore empties these, so the host's word alone is not enough.
        ending = {path for path, mount in self.mounts.items() if mount.ends_with_container}
        self.own_folders = sorted(ending.intersection(folders).difference(self.inputs))

    @property
    def has_ended(self) -> bool:
        return bool(select.select([self.pidfd], [], [], 0)[0])

    def mount_over(self, path: str) -> str:
        """Return the mount point that a path without links lies in."""
        while path and path not in self.mounts:
            path = path.rpartition("/")[0]
        return path or "/"

    def is_on_overlay(self, path: str) -> bool:
        return self.mounts[self.mount_over(path)].filesystem == "overlay"

    def read_mounts(self) -> dict[str, Mount]:
        """Return what is mounted at each path."""
        found = {}
        for line in proc.text(self.pid, "mountinfo").splitlines():
            fields, _, rest = line.partition(" - ")
            device, root, point = fields.split(" ")[2:5]
            major, minor = map(int, device.split(":"))
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
            found[point] = Mount(rest.split()[0], root, major << 20 | minor)
        return found

    def program_pids(self) -> dict[int, int]:
        """Return the host's PID for each process of the program, by its PID in the container."""
        found = {proc.inner_pid(pid): pid for pid in proc.descendants(self.pid)}
        return {inner: pid for inner, pid in found.items() if inner > FIRST_PID}

    def number_the_program_apart(self) -> None:
        """Have the processes that start from now on count as the program's."""
        with self.joined("pid"):
            in_a_child(lambda: linux.set_sysctl("kernel.ns_last_pid", FIRST_PID))

    def signal_program(self, number: int, but: Collection[int] = ()) -> None:
        """Send a signal to the program's processes, apart from those with these inner PIDs."""
        for inner, pid in self.program_pids().items():
            if inner not in but:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def stop_program(self) -> list[int]:
        """Stop every thread of the program. Return the inner PIDs of what was stopped already."""
        stopped = [n for n, pid in self.program_pids().items() if proc.state_of(pid) == "T"]
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        # One at a time, and the parent first, so that none sees its child stop.
        while pid := next(filter(_runs, self.program_pids().values()), 0):
            # Only once, since CRIU fails on a stopped process with another SIGSTOP pending.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
            while _runs(pid):
                if time.monotonic() > deadline:
                    raise Failure(f"the process {proc.name_of(pid)} could not be stopped")
                time.sleep(0.001)
        return stopped

    def kill_program(self) -> None:
        """Kill the program's processes, and wait until they have let go of their files."""
        while any(map(proc.is_alive, self.program_pids().values())):
            self.signal_program(signal.SIGKILL)
            time.sleep(0.01)

    def open(self, path: str, flags: int = os.O_RDONLY) -> int:
        """Open one of its files. No link of the container's can lead out of it."""
        root = os.open(f"/proc/{self.pid}/root", os.O_PATH)
        try:
            careful = 0 if flags & os.O_PATH else os.O_NOCTTY | os.O_NONBLOCK
            return linux.open_below(root, path, flags | careful)
        finally:
            os.close(root)

    @contextlib.contextmanager
    def joined(self, namespace: str) -> Iterator[None]:
        """Be in one of its namespaces during the block. For `pid`, new children are."""
        with open(f"/proc/self/ns/{namespace}") as own:
            linux.enter(self.pidfd, namespace)
            try:
                yield
            finally:
                linux.enter(own.fileno(), namespace)

    def inside(self, work: Callable[[], _T]) -> _T:
        """Return `work()`, done by a child that sees only the container's files.

        So no link of the container's can lead out of it. The container cannot see that child.
        """

        def entered() -> _T:
            self.enter_files()
            return work()

        return in_a_child(entered)

    def enter_files(self) -> None:
        """Have this process see only the container's files, for good."""
        sys.meta_path.clear()  # An import would come from the container.
        linux.enter(self.pidfd, "mnt")


class Child(Generic[_T]):
    """A child process that does `work()`."""

    def __init__(self, work: Callable[[], _T]) -> None:
        self._reader, writer = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                linux.end_with_parent()
                with open(writer, "wb") as pipe:
                    try:
                        pipe.write(pickle.dumps(work()))
                    except Exception as error:
                        pipe.write(pickle.dumps(error))
            finally:
                os._exit(0)
        os.close(writer)

    def fileno(self) -> int:
        """This can be read once the work is done."""
        return self._reader

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def result(self) -> _T:
        """Wait for its end. Return what the work has returned, or raise what that has raised."""
        with open(self._reader, "rb") as answer:
            try:
                result: _T | Exception = pickle.load(answer)
            except (EOFError, pickle.UnpicklingError):
                result = Failure("a part of the helper was killed")
        os.waitpid(self._pid, 0)
        if isinstance(result, Exception):
            raise result
        return result


def in_a_child(work: Callable[[], _T]) -> _T:
    return Child(work).result()


def _runs(pid: int) -> bool:
    return any(proc.state_of(thread) not in "TZX" for thread in proc.threads_of(pid))
