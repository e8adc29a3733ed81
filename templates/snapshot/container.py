"""The workload's container, as the helper sees it from the host's PID namespace."""

import contextlib
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

FIRST_PID = 1000
"""`init` gives the program's processes higher numbers than this."""


class Failure(Exception):
    """Why a step cannot be done, in words for the user."""


class Container:
    """A running container, by the host's PID of its first process."""

    def __init__(self, container_id: str, pid: int) -> None:
        self.pid, self.pidfd = pid, os.pidfd_open(pid)
        self.cgroups = Path(f"/proc/{pid}/cgroup").read_text()
        if container_id not in self.cgroups:
            raise Failure("the container has ended")

    def mounts(self) -> dict[str, bool]:
        """Return each mount point, and whether its content ends with the container."""
        found = {}
        for line in os.fsdecode(Path(f"/proc/{self.pid}/mountinfo").read_bytes()).splitlines():
            fields, _, rest = line.partition(" - ")
            root, point = fields.split()[3:5]
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
            is_memory = rest.startswith("tmpfs ") and root == "/"
            found[point] = is_memory or bool(re.search(r"/[0-9a-f]{64}/_data$", root))
        found.pop("/", None)
        return found

    def outputs(self) -> list[str]:
        """Return the paths of its stdout and stderr.

        Our `init` keeps copies that it never redirects. Under `--init`, PID 1 is Docker's.
        """
        fds = (4, 5) if os.path.lexists(f"/proc/{self.pid}/fd/5") else (1, 2)
        return [f"/proc/{self.pid}/fd/{fd}" for fd in fds]

    def program_pids(self) -> dict[int, int]:
        """Return the host's PID for each process of the program, by its PID in the container."""
        found = {}
        for pid in _descendants(self.pid):
            with contextlib.suppress(OSError):
                line = re.search(r"(?m)^NSpid:.*\s(\d+)$", Path(f"/proc/{pid}/status").read_text())
                if line and int(line[1]) > FIRST_PID:
                    found[int(line[1])] = pid
        return found

    def tree_of(self, inner_pid: int) -> list[int]:
        """Return the host's PIDs of a process and of all below it."""
        pid = self.program_pids().get(inner_pid)
        if pid is None:
            raise Failure("the program has ended")
        return [pid, *_descendants(pid)]

    def signal_program(self, number: int) -> None:
        for pid in self.program_pids().values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill_program(self) -> None:
        """Kill the program's processes, and wait until they have let go of their files."""
        while any(map(is_alive, self.program_pids().values())):
            self.signal_program(signal.SIGKILL)
            time.sleep(0.01)

    def inside(self, work: Callable[[], Any]) -> Any:
        """Return `work()`, done by a child that sees only the container's files.

        So no link of the container's can lead out of it.
        """
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                sys.meta_path.clear()  # An import would come from the container.
                os.setns(self.pidfd, os.CLONE_NEWNS)
                answer = {"result": work()}
            except BaseException as error:
                answer = {"error": str(error)}
            with open(writer, "w") as pipe:
                json.dump(answer, pipe)
            os._exit(0)
        os.close(writer)
        with open(reader) as pipe:
            answer = json.loads(pipe.read() or '{"error": "a part of the helper was killed"}')
        os.waitpid(child, 0)
        if "error" in answer:
            raise Failure(answer["error"])
        return answer["result"]


def state_of(pid: int) -> str:
    """Return the kernel's letter for the state of a process or thread, or nothing if it is gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2][1:2].decode()
    return ""


def is_alive(pid: int) -> bool:
    """Return False also for a zombie."""
    return state_of(pid) not in ("", "Z", "X")


def open_paths(pid: int) -> list[str]:
    """Return what a process's descriptors lead to."""
    found = []
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found.append(os.readlink(link))
    return found


def mapped_paths(pid: int) -> set[str]:
    """Return the files that a process has mapped, without the deleted ones."""
    with contextlib.suppress(OSError):
        text = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
        paths = re.findall(r"(?m)^(?:\S+ +){5}(/.*)$", text)
        return {path for path in paths if not path.endswith(" (deleted)")}
    return set()


def _descendants(pid: int) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                children += map(int, (task / "children").read_text().split())
    return [found for child in children for found in (child, *_descendants(child))]
