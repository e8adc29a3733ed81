"""Run a workload in a container of our own: until it exits, or is ready and has answered."""

import contextlib
import math
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import EngineError, WorkloadFailed
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.prepare.setup import Setup
from warmcontainer.text.units import format_duration
from warmcontainer.workload.server import DEFAULT_TIMEOUT_S, Server, ServerClient
from warmcontainer.workload.timed_output import TimedOutput

_TICK_S = 0.05
_TIMED_OUT = 124
_SHOWN_CHARACTERS = 120
# The JIT's refusal, which a workload may swallow before it falls back to the CPU.
_REFUSAL = re.compile(
    rb"JIT_COMPILATION_DISABLED|JitCompilationDisabled|JIT compilation was disabled"
)


class Workload(NamedTuple):
    """A container to run for our own ends, such as a warm-up."""

    args: RunArgs | CreateRequest
    added: Sequence[str] = ()
    """More flags for Docker."""
    server: Server | None = None
    shows_output: bool = True
    stop_when: Callable[[], bool] = lambda: False
    program: Sequence[str] = ()
    """The words in place of `docker run`."""
    env: Mapping[str, str] | None = None
    keeps_container: bool = False
    """Whether the container must last until `started` ends, so that its files can be read."""
    keeps_streams: bool = False
    """Whether a request's container gets the terminal and the open stdin that it asks for."""
    filter_output: Callable[[bytes, float], bytes] = lambda data, seconds: data
    """Gets each piece of output with its time, and returns what is left of it."""


class Result(NamedTuple):
    """How a workload went."""

    failure: WorkloadFailed | None
    seconds: float = 0
    """Until it exited, or until it had given its first answer."""
    ready_s: float | None = None
    was_refused_jit: bool = False
    tail: str = ""
    """The end of what it printed."""

    @property
    def status(self) -> int:
        return self.failure.status if self.failure else 0

    def checked(self) -> "Result":
        """Return this result, or raise its failure."""
        if self.failure:
            raise self.failure
        return self


def run_workload(setup: Setup, workload: Workload) -> Result:
    """Run a workload to its end, or a server through its requests, and remove the container."""
    with started(setup, workload) as running:
        return running.finish()


@contextlib.contextmanager
def started(setup: Setup, workload: Workload) -> Iterator["RunningWorkload"]:
    """Start the container, and remove it however the block ends."""
    with (
        scratch(setup.store, setup.engine) as space,
        open(f"{space.path}/output", "ab+", 0) as file,
    ):
        ((name, value),) = space.labels.items()
        began = time.monotonic()
        # Its own session, so that a Ctrl-C reaches only us, and we remove the container.
        with subprocess.Popen(
            _command(setup, workload, space.labels),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=workload.env,
            start_new_session=True,
        ) as cli:
            output = TimedOutput(file)
            running = RunningWorkload(setup, workload, cli, f"{name}={value}", output, began)
            with contextlib.closing(running):
                yield running


def _command(setup: Setup, workload: Workload, labels: Mapping[str, str]) -> list[str]:
    """Return the command that runs the container. That of a request is created here."""
    engine = setup.engine
    if isinstance(workload.args, CreateRequest):
        request = workload.args.anonymous(workload.keeps_streams).with_labels(labels)
        container = engine.create(request.body, request.platform)
        return engine.endpoint.command("start", "--attach", container)
    args = workload.args.anonymous()
    if workload.server:
        # On a shared network it would take a live replica's port, and that replica would answer.
        args = args.with_flags(flag for flag in args.flags if not _shares_a_network(flag))
    ours = [f"--label={name}={value}" for name, value in labels.items()]
    # If a stop races with `--rm`, Docker 20.10 goes on listing the container that it removed.
    ours += [] if workload.server or workload.keeps_container else ["--rm"]
    program = workload.program or engine.endpoint.command("run")
    return [*program, *args.words([*workload.added, *ours])]


def _shares_a_network(flag: Flag) -> bool:
    return flag.name == "--network" and bool(re.match("host$|container:", flag.value or ""))


class RunningWorkload:
    """A workload that `started` has begun. Its methods raise WorkloadFailed, except `finish`."""

    def __init__(
        self,
        setup: Setup,
        workload: Workload,
        cli: "subprocess.Popen[bytes]",
        label: str,
        output: TimedOutput,
        began: float,
    ) -> None:
        self.output = output
        self._setup, self._workload, self._cli, self._label = setup, workload, cli, label
        self._started, self._ended_s = began, math.inf
        default_s = DEFAULT_TIMEOUT_S if workload.server else math.inf
        self._timeout_s = setup.settings.timeout or default_s
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()

    @property
    def seconds(self) -> float:
        """The time since it was started."""
        return time.monotonic() - self._started

    def container_id(self, *, stopped_too: bool = False) -> str:
        """Return the ID of its container, or nothing while that is not running."""
        found = self._setup.engine.containers(self._label, stopped_too=stopped_too)
        return str(found[0]["Id"]) if found else ""

    def finish(self) -> Result:
        """Wait for its exit, or send a server its requests and stop it. Return how that went."""
        try:
            server = self._workload.server
            result = self._serve(server) if server else Result(None, self.await_exit())
        except WorkloadFailed as failure:
            result = Result(failure, min(self.seconds, self._ended_s))
        self._stop()
        tail = self.output.tail()
        if result.failure:
            explained = WorkloadFailed(f"{result.failure}: {self.last_lines()}", result.status)
            result = result._replace(failure=explained)
        was_refused = any(_REFUSAL.search(line) for _, line in self.output.lines())
        return result._replace(was_refused_jit=was_refused, tail=tail)

    def last_line(self) -> str:
        return "".join(self.output.tail().strip().splitlines()[-1:])[:_SHOWN_CHARACTERS]

    def last_lines(self) -> str:
        return " / ".join(self.output.tail().strip().splitlines()[-5:]) or "no output"

    def await_container(self) -> str:
        """Wait until its container runs, and return the ID."""
        for _ in self._ticks():
            if container := self.container_id():
                return container
        raise self._cut_short("become ready")

    def await_exit(self) -> float:
        """Wait until it has exited with 0. Return how many seconds it ran."""
        for _ in self._ticks():
            pass
        if self._copier.is_alive():
            raise self._cut_short("ended")
        if status := self._cli.returncode:
            raise WorkloadFailed(f"exited with status {status}", status)
        return self._ended_s

    @contextlib.contextmanager
    def ready(self, server: Server) -> Iterator[ServerClient]:
        """Wait until the server is ready, and yield a client for its running container."""
        container = self.await_container()
        with ServerClient(self._setup, container, self.output.take_new_lines) as client:
            if not any(client.is_ready(server.probe, self._left_s) for _ in self._ticks()):
                raise self._cut_short("become ready")
            yield client

    def close(self) -> None:
        """End the `docker run` process. `started` then removes the container."""
        self._cli.kill()
        self._copier.join(5)

    def _serve(self, server: Server) -> Result:
        """Send each request to the ready server, and time its readiness and first answer."""
        answered_s = []
        with self.ready(server) as client:
            ready_s = self.seconds
            for number, (request, body) in enumerate(server.requests, 1):
                try:
                    client.send(request, body, max(0.1, self._left_s))
                except WorkloadFailed as failure:
                    self._copier.join(1 if self._left_s > 0 else 0)
                    if self._left_s <= 0 or not self._copier.is_alive():
                        raise self._cut_short(f"answered request {number}") from failure
                    problem = f"was ready, but request {number} {failure}; it said"
                    raise WorkloadFailed(problem) from failure
                answered_s.append(self.seconds)
        return Result(None, answered_s[0] if answered_s else ready_s, ready_s)

    def _stop(self) -> None:
        """Give a container that still runs its own time to shut down, and to write its caches."""
        is_running = self._copier.is_alive() and not self._workload.stop_when()
        if is_running and (container := self.container_id()):
            # The engine's own `--rm` can race with this. The container is removed either way.
            with contextlib.suppress(EngineError):
                self._setup.engine.stop(container)
        self._copier.join(1)

    def _copy_output(self) -> None:
        """Record what it prints, and note when it ends. This runs on a thread of its own."""
        assert self._cli.stdout
        with contextlib.suppress(OSError, ValueError):
            while data := os.read(self._cli.stdout.fileno(), 1 << 16):
                data = self._workload.filter_output(data, self.seconds)
                self.output.append(data, self.seconds)
                if self._workload.shows_output:
                    with contextlib.suppress(OSError):
                        os.write(2, data)
        self._cli.wait()
        self._ended_s = self.seconds

    @property
    def _left_s(self) -> float:
        return self._timeout_s - self.seconds

    def _ticks(self) -> Iterator[None]:
        """Yield at short intervals until it ends, times out or is no longer wanted."""
        while self._copier.is_alive() and self._left_s > 0 and not self._workload.stop_when():
            yield
            self._copier.join(_TICK_S)

    def _cut_short(self, goal: str) -> WorkloadFailed:
        """Return the failure of a workload that timed out or exited before its `goal`."""
        if self._copier.is_alive():
            limit = format_duration(min(self._timeout_s, 1e9))
            return WorkloadFailed(f"had not {goal} when the timeout of {limit} passed", _TIMED_OUT)
        status = self._cli.returncode
        return WorkloadFailed(f"exited with status {status} before it had {goal}", status or 1)
