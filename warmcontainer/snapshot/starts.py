"""The private starts of a line whose snapshot is being taken."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.config.server_options import Probe, ProbeKind
from warmcontainer.errors import WorkloadFailed
from warmcontainer.gpu.detect import GpuMemory, gpu_memory
from warmcontainer.helper import proc, protocol
from warmcontainer.helper.outcomes import WAKE_CURE
from warmcontainer.helper.protocol import Failure, Obstacle, Watched
from warmcontainer.snapshot import host_ipc, idleness, inspection, progress, sleep, stops
from warmcontainer.snapshot.helper import Helper, pid_of
from warmcontainer.snapshot.line import POINT_LINE, POINT_VARIABLE, Line, Mode
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.snapshot.stops import Stopped
from warmcontainer.snapshot.tools import Tools
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_size
from warmcontainer.workload.runner import RunningWorkload, Workload, started
from warmcontainer.workload.server import (
    DEFAULT_TIMEOUT_S,
    Requests,
    Server,
    ServerClient,
    server_of,
)

ROOM_CURE = "free some, or shrink the program first with --before-snapshot"
_DAY_NS = 86400 * 10**9
_GOALS = {
    Mode.TRIAL: "as usual, to fill the caches and to look for obstacles",
    Mode.DUMP: "from the caches, to see what it uses and to dump it",
    Mode.PROVE: "from the dump, as the proof",
}


class Served(NamedTuple):
    """How one start has answered the requests, and ended."""

    seconds: float
    """To its first answer, or to being ready if there is no request."""
    rounds: list[list[str]]
    """The answers, for each time that the requests were sent."""
    stopped: Stopped | None = None
    """None for a job, which might pass its point, and for one that takes no stop signal."""


class Halted(NamedTuple):
    """A start that is ready to be dumped."""

    served: Served
    watched: Watched
    container: str
    gpus_before: list[GpuMemory]
    gpu_bytes: int
    """What the driver says that it holds, before any hook."""


def server_of_line(line: Line) -> Server | None:
    is_checked = bool(line.request.health_check(line.planned.facts.image))
    return server_of(line.planned.setup, line.planned.facts, is_checked)


class Starts:
    """Each method raises NoSnapshot or Failure."""

    def __init__(self, line: Line, tools: Tools, helper: Helper, say: Reporter) -> None:
        self._line, self._tools, self._helper, self._say = line, tools, helper, say
        self._setup, self._needs = line.planned.setup, line.needs()
        self._sleep, server = sleep.of(line.planned), server_of_line(line)
        self._is_job = server is None
        self._server = server or Server(Probe(ProbeKind.LOG, POINT_LINE))
        self._timeout_s = self._setup.settings.timeout or DEFAULT_TIMEOUT_S
        self._count = 0
        self._others_ports = set(proc.listeners("self") if self._needs.is_on_host_network else ())

    def trial(self) -> Served:
        """Start it as usual, and send the requests twice. Refuse what a dump would not survive."""
        gpus_before = self._gpus()
        with self._started(Mode.TRIAL) as running, self._ready(running) as client:
            served, container = self._serve(running, client, rounds=2), client.container
            self._send_hooks(client)
            found = self._lack_of_room(container, gpus_before, not self._sleep.has_plugin)
            try:
                self._ask(protocol.Examine(self._target(container)))
            except Failure as failure:
                found += failure.obstacles
            if found:
                raise NoSnapshot(*found)
            if self._is_job:
                return served
            caught = inspection.caught_signals(pid_of(self._setup, container))
            timeout_s = stops.TIMEOUT_S if self._heeds_stop(container, caught) else 1
            return served._replace(stopped=stops.stop(self._setup.engine, container, timeout_s))

    @contextlib.contextmanager
    def halted(self, rounds: int) -> Iterator[Halted]:
        """Watch it start, and halt it. Its container keeps its address for the block."""
        gpus_before = self._gpus()
        with contextlib.ExitStack() as stack:
            quiet = stack.enter_context(contextlib.ExitStack())
            running = stack.enter_context(self._started(Mode.DUMP, progress_in=quiet))
            target = self._target(running.await_container())
            began = time.monotonic()
            self._ask(protocol.Watch(target))
            held_s = time.monotonic() - began
            try:
                with self._ready(running) as client:
                    served = self._serve(running, client, rounds)
                    gpus = self._gpus()
                    gpu_bytes = inspection.gpu_bytes(target.pid, gpus, before=gpus)
                    self._send_hooks(client)
            except WorkloadFailed as failure:
                if self._halt().has_asked_for_io_uring:
                    reason = "having been denied io_uring, which no snapshot can hold"
                    raise WorkloadFailed(f"{failure}, {reason}") from failure
                raise
            watched = self._halt()
            quiet.close()
            served = served._replace(seconds=watched.without_delay(served.seconds - held_s))
            yield Halted(served, watched, target.container, gpus_before, gpu_bytes)

    def _halt(self) -> Watched:
        watched = self._ask(protocol.Halt()).watched
        if not host_ipc.is_asked_for(self._line.request):
            return watched._replace(shared_objects=[])
        if shared := host_ipc.first_shared(watched.shared_objects):
            raise NoSnapshot(Obstacle(shared))
        return watched

    def dump(self, halted: Halted, folder: str) -> None:
        def written() -> str:
            return format_size(sum(file.stat().st_blocks * 512 for file in os.scandir(folder)))

        room_bytes = inspection.room_bytes(self._setup)
        with progress.step(self._say, "writing the snapshot", written):
            if self._sleep.has_plugin:
                self._ask(protocol.Sleep(room_bytes))
            if found := self._lack_of_room(halted.container, halted.gpus_before):
                raise NoSnapshot(*found)
            notes = self._ask(protocol.Dump(room_bytes, halted.gpu_bytes)).notes
        for note in notes:
            self._say.warn(note)

    def prove(self, halted: Halted, ordinary: Served | None) -> Served:
        """Restore it as the agent would. Probe it, send the requests, and stop it."""
        with contextlib.ExitStack() as stack:
            running = stack.enter_context(self._started(Mode.PROVE))
            container = running.await_container()
            client = stack.enter_context(ServerClient(self._setup, container, list))
            needs = self._line.needs(self._sleep.after_restore)
            proving_s = self._ask(protocol.Prove(self._target(container), needs)).proving_s
            limit_s = min(self._timeout_s, 30 + max(0, (ordinary or halted.served).seconds))
            self._probe_restored(client, limit_s)
            served = self._serve(running, client, limit_s=limit_s)
            served = served._replace(seconds=served.seconds - proving_s)
            before = ordinary.stopped if ordinary else None
            if self._is_job or not self._heeds_stop(container, halted.watched.heeded_signals):
                return served
            if before and before.was_killed:
                return served
            timeout_s = stops.TIMEOUT_S + 2 * (before.seconds if before else stops.TIMEOUT_S)
            return served._replace(stopped=stops.stop(self._setup.engine, container, timeout_s))

    def _heeds_stop(self, container: str, signals: int) -> bool:
        """Return whether a program with this mask of signals takes its container's stop signal."""
        number = stops.stop_signal(self._setup.engine, container)
        return bool(
            not number or signals >> (number - 1) & 1 or self._line.request.host.get("Init")
        )

    def _probe_restored(self, client: ServerClient, limit_s: float) -> None:
        """Wait for the probe. The line that a `log:` probe waits for is not printed again."""
        probe, deadline = self._server.probe, time.monotonic() + limit_s
        pid = self._target(client.container).pid
        while probe.kind != ProbeKind.LOG and not client.is_ready(probe):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        else:
            if idleness.await_accepting(pid, self._others_ports, deadline - time.monotonic()):
                return
        raise NoSnapshot(Obstacle("restored, it does not answer its --ready probe", WAKE_CURE))

    @contextlib.contextmanager
    def _started(
        self, mode: Mode, progress_in: contextlib.ExitStack | None = None
    ) -> Iterator[RunningWorkload]:
        """Run the line under our init in a private container. A failure becomes `NoSnapshot`."""
        request = self._line.with_additions(self._line.additions(mode, self._tools))
        if mode != Mode.PROVE:
            request = self._sleep.applied_to(request, self._line.planned)
        # The engine's checks would be in the way of a dump. `--ready health` runs them by itself.
        if check := request.health_check(self._line.planned.facts.image):
            never = dict.fromkeys(("Interval", "StartInterval"), _DAY_NS)
            request = request.changed(Healthcheck={"Test": check, **never})
        watch = idleness.Watch()
        workload = Workload(
            request, server=self._server, shows_output=False, stop_when=watch, keeps_streams=True
        )
        self._count += 1
        text = f"start {self._count}: {_GOALS[mode]}"
        with started(self._setup, workload) as running, contextlib.ExitStack() as stack:
            (progress_in or stack).enter_context(progress.step(self._say, text, running.last_line))
            try:
                if mode != Mode.PROVE:
                    watch.looks = self._looks(running.await_container())
                yield running
            except WorkloadFailed as failure:
                subject = "restored, it" if mode == Mode.PROVE else "the workload failed: it"
                problem = f"{subject} {failure}: {running.last_lines()}"
                raise NoSnapshot(Obstacle(problem, self._cure_for_failure(mode))) from failure

    def _looks(self, container: str) -> list[idleness.Look]:
        """Return the ways to notice that a start waits for what will not come."""
        looks: list[idleness.Look] = []
        if not (pid := pid_of(self._setup, container)):
            return looks
        if self._is_job:
            looks.append(idleness.ForgottenProbe(pid, self._others_ports, self._say))
        if any(map(self._line.request.body.get, ("OpenStdin", "Tty"))):
            question = protocol.ExamineInput(self._target(container))
            looks.append(idleness.WhenIdle(pid, lambda: self._ask(question)))
        return looks

    def _cure_for_failure(self, mode: Mode) -> str:
        if mode == Mode.PROVE:
            return WAKE_CURE
        cure = "check the line with `warmcontainer run`"
        if self._is_job:
            cure = f"give a server --ready, or have a job run ${POINT_VARIABLE} at its point"
        if host_ipc.is_asked_for(self._line.request):
            cure += "; if it shares an object with the host by --ipc=host, start it from the caches"
        return cure

    @contextlib.contextmanager
    def _ready(self, running: RunningWorkload) -> Iterator[ServerClient]:
        with running.ready(self._server) as client:
            pid, left_s = pid_of(self._setup, client.container), self._timeout_s - running.seconds
            idleness.await_accepting(pid, self._others_ports, left_s)  # The helper refuses.
            yield client

    def _serve(
        self, running: RunningWorkload, client: ServerClient, rounds: int = 1, limit_s: float = 0
    ) -> Served:
        requests = self._server.requests
        first = self._send(client, requests[:1], "request", limit_s)
        seconds = running.seconds
        answers = [first + self._send(client, requests[1:], "request")]
        return Served(seconds, answers + [self._send(client, requests) for _ in range(rounds - 1)])

    def _send_hooks(self, client: ServerClient) -> None:
        hooks = sleep.requests_of(self._sleep.before_snapshot)
        self._send(client, hooks, "--before-snapshot request")

    def _send(
        self, client: ServerClient, requests: Requests, what: str = "request", limit_s: float = 0
    ) -> list[str]:
        try:
            return [client.send(each, body, limit_s or self._timeout_s) for each, body in requests]
        except WorkloadFailed as failure:
            raise WorkloadFailed(f"was ready, but a {what} {failure}") from failure

    def _lack_of_room(
        self, container: str, gpus_before: list[GpuMemory], counts_gpu: bool = True
    ) -> list[Obstacle]:
        pid = pid_of(self._setup, container)
        # What is on the GPU passes through the host's memory.
        gpu_bytes = inspection.gpu_bytes(pid, self._gpus(), gpus_before) if counts_gpu else 0
        size_bytes = inspection.memory_bytes(pid) + gpu_bytes
        lack = inspection.lack_of_room(self._setup, size_bytes, gpu_bytes)
        return [Obstacle(lack, ROOM_CURE)] if lack else []

    def _target(self, container: str) -> protocol.Target:
        if not (pid := pid_of(self._setup, container)):
            raise Failure("the container has ended")
        return self._needs.target(container, pid)

    def _gpus(self) -> list[GpuMemory]:
        return gpu_memory() if self._line.planned.has_gpu else []

    def _ask(self, request: protocol.Request) -> protocol.Done:
        return self._helper.ask(request, self._timeout_s)
