"""What `snapshot` and its helper say to each other, as a line of JSON each.

The host sends a request, and the helper answers with `Done` or `Failed`. It exits when its input
ends.
"""

import errno
import json
from enum import Enum
from typing import NamedTuple

from warmcontainer.helper import codec

SNAPSHOT = "/snapshot"
"""Where the helper has the snapshot's folder."""
SNAPSHOTS, AGENT = "/snapshots", "/agent"
"""Where the agent has those two folders of the store."""
SHARED = "/shared"
"""Where it has the folder of the `snapshot_dir` setting, or on Kubernetes its claim."""
VOLUME = "/volume"
"""Where it has the volume that `Install` fills, and that a container has at TOOLS."""
ROOT = "/var/cache/warmcontainer"
"""Where the workload has its caches, and the folders below."""
TOOLS, STATE, BELL = (f"{ROOT}/.{name}" for name in ("init", "state", "bell"))
UNSAFE_CAPABILITIES = ("ALL", "SYS_ADMIN", "SYS_PTRACE")
"""With these, a program could take over CRIU, which runs beside it."""


class Obstacle(NamedTuple):
    """One thing that keeps a snapshot from being taken or resumed."""

    problem: str
    cure: str = "start it from the caches"


class Cause(Enum):
    """Whose fault a failure is."""

    CONTAINER = "container"
    """It lies in this one start, and says nothing of the snapshot."""
    STALE = "stale"
    """The snapshot is sound, but something that it depends on has changed."""
    FAULT = "fault"


class Failure(Exception):
    """Why a request cannot be done. Both sides raise it."""

    def __init__(self, obstacles: str | list[Obstacle], cause: Cause = Cause.FAULT) -> None:
        super().__init__(obstacles, cause)
        self.obstacles = [Obstacle(obstacles)] if isinstance(obstacles, str) else obstacles
        self.cause = cause

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            return cls([Obstacle("a disk is full", "free some space")])
        if isinstance(error, Failure):
            return error
        return cls(f"the helper failed: {error if isinstance(error, OSError) else repr(error)}")

    def __str__(self) -> str:
        return "; ".join(obstacle.problem for obstacle in self.obstacles)


class Target(NamedTuple):
    """A running container, whose first process is scripts/pid1."""

    container: str
    """Its ID, which is part of the name of its cgroup."""
    pid: int
    """The host's PID of its first process."""
    inputs: list[str]
    """The user's mounts, whose files must not change."""
    own_folders: list[str]
    """The mounts that end with the container, whose files belong to the snapshot."""
    is_on_host_network: bool = False
    is_in_a_pod: bool = False
    """Then its own folders last as long as the pod, and other containers may use its /dev/shm."""


class Step(NamedTuple):
    """An `--after-restore` request, ready to be sent. It has a command, or else is one of HTTP."""

    command: list[str]
    method: str
    port: int
    path: str
    body: str
    """In Base64."""
    key: str


class Needs(NamedTuple):
    """What a restore must know of a container, apart from what the kernel shows."""

    inputs: list[str]
    own_folders: list[str]
    is_on_host_network: bool
    """These three are as in `Target`."""
    has_gpu: bool
    hooks: list[Step] = []  # noqa: RUF012
    timeout_s: float = 0
    """For each hook."""
    is_in_a_pod: bool = False

    def target(self, container: str, pid: int) -> Target:
        place = (self.is_on_host_network, self.is_in_a_pod)
        return Target(container, pid, self.inputs, self.own_folders, *place)


class Install(NamedTuple):
    """Fill the volume with the programs that a container needs. Answered with the versions."""


class Examine(NamedTuple):
    """Fail with all that would keep a running program from being dumped."""

    target: Target


class ExamineInput(NamedTuple):
    """Fail if a program waits for its stdin."""

    target: Target


class Watch(NamedTuple):
    """Note what a waiting container holds, let it start its program, and trace that."""

    target: Target


class Halt(NamedTuple):
    """Stop the watched program, unless it has ended. Answered with what it has done."""


class Sleep(NamedTuple):
    """Have the halted program move GPU memory to the snapshot, if it knows how."""

    room_bytes: int
    """What the snapshot may take of its disk."""


class Dump(NamedTuple):
    """Save the halted program, and end it. Answered with notes for the user."""

    room_bytes: int
    gpu_bytes: int


class Prove(NamedTuple):
    """Restore the dumped program in a waiting container, and compare the two."""

    target: Target
    needs: Needs


class Watched(NamedTuple):
    """What a program has done as it started."""

    has_changed_mounts: bool = False
    """Whether the next start will find other files than this one did."""
    shared_objects: list[str] = []  # noqa: RUF012
    """As in `format.Record`."""
    has_asked_for_io_uring: bool = False
    delay_s: float = 0
    """About how long the tracing has held it up."""
    heeded_signals: int = 0
    """The mask of those that it catches or waits for."""

    def without_delay(self, seconds: float) -> float:
        """Return a start's time without the tracing. On a busy host the estimate can exceed it."""
        return max(0.0, seconds - self.delay_s)


class Done(NamedTuple):
    """A request's answer. Each request says which field it fills."""

    versions: dict[str, str] = {}  # noqa: RUF012
    notes: list[str] = []  # noqa: RUF012
    watched: Watched = Watched()
    proving_s: float = 0
    """The part of `Prove` that no other restore takes."""


class Failed(NamedTuple):
    obstacles: list[Obstacle]


Request = Install | Examine | ExamineInput | Watch | Halt | Sleep | Dump | Prove
Message = Request | Done | Failed
_BY_NAME = {kind.__name__: kind for kind in Message.__args__}


def to_line(message: Message) -> str:
    return json.dumps({type(message).__name__: codec.encode(message)}) + "\n"


def from_line(line: str) -> Message:
    ((name, fields),) = json.loads(line).items()
    message: Message = codec.decode(_BY_NAME[name], fields)
    return message
