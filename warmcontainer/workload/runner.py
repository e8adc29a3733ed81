"""Run a workload in a container of our own: until it exits, or is ready and has answered."""

import contextlib
import math
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import EngineError
from warmcontainer.planner.run_args import RunArgs
from warmcontainer.prepare.setup import Setup
from warmcontainer.system.resources import read_text
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_duration
from warmcontainer.workload.server import DEFAULT_TIMEOUT_S, Server, ServerClient

_TICK_S, _IDLE_S, _IDLE_SHARE = 0.05, 3, 0.03
_TIMED_OUT, _UNSERVED = 124, 1
# The JIT's refusal, which a workload may swallow before it falls back to the CPU.
_REFUSAL = re.compile(
    rb"JIT_COMPILATION_DISABLED|JitCompilationDisabled|JIT compilation was disabled"
)


class Job(NamedTuple):
    args: RunArgs
    added: Sequence[str] = ()
    server: Server | None = None
    shows_output: bool = True
    stop_when: Callable[[], bool] = lambda: False
    program: Sequence[str] = ()
    """The words in place of `docker run`."""
    env: Mapping[str, str] | None = None


class Outcome(NamedTuple):
    status: int
    problem: str = ""
    """The end of a sentence about the workload, with its last lines."""
    seconds: float = 0
    """Until it exited, or until it had given its first answer."""
    ready_s: float | None = None
    was_refused_jit: bool = False
    tail: str = ""
    """The end of what it printed."""


def run_job(setup: Setup, job: Job, say: Reporter) -> Outcome:
    """The container is removed however this ends."""
    store, engine, _ = setup
    args = job.args.anonymous()
    if job.server:
        # On a shared network it would take a live replica's port, and that replica would answer.
        shared = [
            f
            for f in args.flags
            if f.name == "--network" and re.match("host$|container:", f.value or "")
        ]
        args = args.with_flags(flag for flag in args.flags if flag not in shared)
    with scratch(store, engine) as space, open(f"{space.path}/output", "ab+", 0) as output:
        ours = [f"--label={name}={value}" for name, value in space.labels.items()]
        # If a stop races with `--rm`, Docker 20.10 goes on listing the container that it removed.
        ours += [] if job.server else ["--rm"]
        command = [
            *(job.program or engine.endpoint.command("run")),
            *args.words([*job.added, *ours]),
        ]
        # Its own session, so that a Ctrl-C reaches only us, and we remove the container.
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=job.env,
            start_new_session=True,
        ) as cli:
            watch = _Watch(setup, job, cli, space.labels, output)
            try:
                outcome, size = watch.until_done(say), os.fstat(output.fileno()).st_size
                tail = os.pread(output.fileno(), 2000, max(0, size - 2000))
                return outcome._replace(tail=tail.decode(errors="replace"))
            finally:
                cli.kill()
                watch.copier.join(5)


class _Watch:
    def __init__(
        self,
        setup: Setup,
        job: Job,
        cli: "subprocess.Popen[bytes]",
        labels: Mapping[str, str],
        log: IO[bytes],
    ) -> None:
        self._setup, self._job, self._cli, self._log = setup, job, cli, log
        ((name, value),) = labels.items()
        self._label = f"{name}={value}"
        self._started, self._ended = time.monotonic(), math.inf
        self._timeout_s = setup.settings.timeout or (DEFAULT_TIMEOUT_S if job.server else math.inf)
        self._read_to = 0
        self.copier = threading.Thread(target=self._copy, daemon=True)
        self.copier.start()

    def until_done(self, say: Reporter) -> Outcome:
        outcome = self._serve(self._job.server) if self._job.server else self._await_exit(say)
        if (
            self.copier.is_alive()
            and not self._job.stop_when()
            and (container := self._container())
        ):
            # The engine's own `--rm` can race with this. The container is removed either way.
            with contextlib.suppress(EngineError):
                self._setup.engine.stop(container)
        self.copier.join(1)
        self._log.seek(0)
        refused = any(map(_REFUSAL.search, iter(lambda: self._log.readline(1 << 20), b"")))
        last = os.pread(self._log.fileno(), 2000, max(0, self._log.tell() - 2000))
        lines = " / ".join(last.decode(errors="replace").strip().splitlines()[-5:]) or "no output"
        problem = outcome.problem and f"{outcome.problem}: {lines}"
        return outcome._replace(problem=problem, was_refused_jit=refused)

    def _copy(self) -> None:
        assert self._cli.stdout
        with contextlib.suppress(OSError, ValueError):
            while data := os.read(self._cli.stdout.fileno(), 1 << 16):
                self._log.write(data)
                if self._job.shows_output:
                    with contextlib.suppress(OSError):
                        os.write(2, data)
        self._cli.wait()
        self._ended = time.monotonic()

    def _new_lines(self) -> list[bytes]:
        """An unfinished line is given again, since a server may say no more once it is ready."""
        data = os.pread(self._log.fileno(), 1 << 24, self._read_to)
        if b"\n" in data:
            self._read_to += data.rfind(b"\n") + 1
        elif len(data) > 1 << 16:
            self._read_to += len(data)
        return data.splitlines()

    def _container(self) -> str:
        found = self._setup.engine.containers(self._label)
        return str(found[0]["Id"]) if found else ""

    @property
    def _left_s(self) -> float:
        return self._started + self._timeout_s - time.monotonic()

    def _ticks(self) -> Iterator[None]:
        while self.copier.is_alive() and self._left_s > 0 and not self._job.stop_when():
            yield
            self.copier.join(_TICK_S)

    def _cut_short(self, before: str) -> Outcome:
        if self.copier.is_alive():
            limit = format_duration(min(self._timeout_s, 1e9))
            return Outcome(_TIMED_OUT, f"had not {before} when the timeout of {limit} passed")
        status = self._cli.returncode
        return Outcome(status or _UNSERVED, f"exited with status {status} before it had {before}")

    def _await_exit(self, say: Reporter) -> Outcome:
        look_at, cpu_s = self._started + 1, -math.inf
        for _ in self._ticks():
            if time.monotonic() > look_at and (container := self._container()):
                look_at, before_s = time.monotonic() + _IDLE_S, cpu_s
                if port := self._listening_port(container):
                    cpu_s = self._setup.engine.cpu_seconds(container)
                    if cpu_s - before_s < _IDLE_S * _IDLE_SHARE:
                        say.warn(
                            f"it listens and is idle; if it is a server, add --ready tcp:{port}"
                        )
                        look_at = math.inf
        if self.copier.is_alive():
            return self._cut_short("ended")
        status = self._cli.returncode
        return Outcome(
            status, f"exited with status {status}" if status else "", self._ended - self._started
        )

    def _listening_port(self, container: str) -> int:
        """0 if there is none, or if the container's sockets cannot be told from the host's."""
        store, engine, _ = self._setup
        details = engine.container(container)
        if (
            not details
            or not engine.info(store).local
            or details["HostConfig"]["NetworkMode"] == "host"
        ):
            return 0
        tables = "\n".join(
            read_text(f"/proc/{details['State']['Pid']}/net", t) for t in ("tcp", "tcp6")
        )
        # The engine's own name server listens at 127.0.0.11.
        found = re.search(r"\d: (?!0B00007F)\w+:(\w{4}) \w+:0000 0A ", tables)
        return int(found[1], 16) if found else 0

    def _serve(self, server: Server) -> Outcome:
        container = next(filter(None, (self._container() for _ in self._ticks())), "")
        with ServerClient(self._setup, container, self._new_lines) as client:
            if not any(client.is_ready(server.probe, self._left_s) for _ in self._ticks()):
                return self._cut_short("become ready")
            times = [time.monotonic() - self._started]
            for number, (request, body) in enumerate(server.requests, 1):
                if problem := client.send(request, body, max(0.1, self._left_s)):
                    self.copier.join(1 if self._left_s > 0 else 0)
                    if self._left_s <= 0 or not self.copier.is_alive():
                        return self._cut_short(f"answered request {number}")
                    return Outcome(_UNSERVED, f"was ready, but request {number} {problem}; it said")
                times.append(time.monotonic() - self._started)
        first_answer_s = times[1] if server.requests else times[0]
        return Outcome(0, "", first_answer_s, times[0])
