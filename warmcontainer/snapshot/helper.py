"""The helper container of `snapshot`. The `warmcontainer.helper` package is the program in it."""

import contextlib
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from warmcontainer.engine.scratch import Scratch, create_helper, scratch
from warmcontainer.helper import protocol
from warmcontainer.helper.protocol import Failure
from warmcontainer.planner.container import VISIBLE_DEVICES
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.setup import Setup

PACKAGE_FOLDER = os.path.dirname(os.path.abspath(protocol.__file__))
# Beyond Docker's default ones, which CRIU hands on to the restored processes.
_CAPABILITIES = (
    *("SYS_ADMIN", "SYS_PTRACE", "NET_ADMIN", "DAC_READ_SEARCH", "SYS_NICE", "SYS_TIME"),
    *("IPC_LOCK", "IPC_OWNER"),
)
_APART = {
    "AutoRemove": True,
    "ReadonlyRootfs": True,
    "UsernsMode": "host",
    "SecurityOpt": ["label=disable"],
    "LogConfig": {"Type": "none"},  # Its messages name the user's files, and belong in no log.
}
# Linux lets no process with a seccomp filter of its own suspend another's.
UNCONFINED = ["label=disable", "seccomp=unconfined", "apparmor=unconfined"]
_ENTERING = {
    "PidMode": "host",
    "CgroupnsMode": "host",
    "Tmpfs": {"/run": "", "/tmp": ""},
    "SecurityOpt": UNCONFINED,
}
_STREAMS = ("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr")
PYTHON = ("/usr/bin/python3", "-S", "-X", "pycache_prefix=/run/bytecode")


class Access(NamedTuple):
    """What lets a helper work on the containers of one line."""

    host: dict[str, Any]
    """As `access.for_helper` gives it."""
    has_gpu: bool


class Helper:
    """A helper container that is starting or running."""

    def __init__(self, cli: "subprocess.Popen[str]", errors: IO[bytes]) -> None:
        self._cli, self._errors = cli, errors

    def ask(self, request: protocol.Request, timeout_s: float) -> protocol.Done:
        """Send a request, and return its answer. Raises Failure."""
        assert self._cli.stdin and self._cli.stdout
        timer = threading.Timer(timeout_s, self._cli.kill)
        timer.daemon = True
        timer.start()
        with contextlib.suppress(BrokenPipeError), contextlib.ExitStack() as stack:
            stack.callback(timer.cancel)
            print(protocol.to_line(request), end="", file=self._cli.stdin, flush=True)
            for message in map(protocol.from_line, self._cli.stdout):
                match message:
                    case protocol.Done():
                        return message
                    case protocol.Failed(obstacles):
                        raise Failure(obstacles)
        self._errors.seek(0)
        said = " ".join(self._errors.read()[-400:].decode(errors="replace").split())
        raise Failure(f"the helper ended early: {said or 'it was killed, or took too long'}")

    def dismiss(self) -> None:
        """Close the helper's input, on which it exits."""
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            self._cli.communicate(timeout=10)
        self._cli.kill()
        self._cli.wait()


def _create(
    setup: Setup, space: Scratch, image: str, mounts: Sequence[Mount], access: Access | None
) -> str:
    request = CreateRequest({}).changed(_APART, User="0", Env=[f"{VISIBLE_DEVICES}=void"])
    mounts = [Mount("/program/warmcontainer/helper", PACKAGE_FOLDER, True), *mounts]
    program = [*PYTHON, "-m", "warmcontainer.helper"]
    if access:
        host = {**access.host, **_ENTERING, "CapAdd": [*_CAPABILITIES, *access.host["CapAdd"]]}
        request = request.changed(host, Env=host.pop("Env"))
        mounts.append(Mount("/sys/fs/cgroup", "/sys/fs/cgroup"))
        program += ["--enters", "--gpu"] if access.has_gpu else ["--enters"]
    else:
        request = request.changed({"Init": True})  # It copies the engine's init.
    for mount in mounts:
        request = mount.added_to(request, selinux=False)
    config = {**request.body, **dict.fromkeys(_STREAMS, True)}
    config |= {"Entrypoint": program, "WorkingDir": "/program"}
    return create_helper(setup.engine, space, image, config, request.host)


@contextlib.contextmanager
def started(
    setup: Setup, image: str, mounts: Sequence[Mount], access: Access | None
) -> Iterator[Helper]:
    """Start a helper, and remove it however the block ends. With `access`, it enters containers."""
    with scratch(setup.store, setup.engine) as space, tempfile.TemporaryFile() as errors:
        container = _create(setup, space, image, mounts, access)
        cli = subprocess.Popen(
            setup.engine.endpoint.command("start", "--attach", "--interactive", container),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
        helper = Helper(cli, errors)
        try:
            yield helper
        finally:
            helper.dismiss()


def pid_of(setup: Setup, container: str) -> int:
    """Return the host's PID of a container's first process, or 0 if it does not run."""
    return int(setup.engine.container(container).get("State", {}).get("Pid", 0))
