"""The three private starts of a line whose snapshot is being taken."""

import contextlib
import signal
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warmcontainer.config.server_options import Probe, ProbeKind, ServerRequest
from warmcontainer.errors import WorkloadFailed
from warmcontainer.gpu.detect import GpuMemory, gpu_memory
from warmcontainer.helper import protocol
from warmcontainer.helper.protocol import Failure, Obstacle
from warmcontainer.snapshot import idleness, inspection
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.helper import Helper, pid_of
from warmcontainer.snapshot.line import POINT_LINE, POINT_VARIABLE, Line, Mode, gates_folder
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.snapshot.restore import Restore
from warmcontainer.snapshot.tools import Tools
from warmcontainer.store.snapshots import Snapshot
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.runner import RunningWorkload, Workload, started
from warmcontainer.workload.server import (
    DEFAULT_TIMEOUT_S,
    Server,
    ServerClient,
    server_of,
    with_bodies,
)

Requests = Sequence[tuple[ServerRequest, bytes]]
ROOM_CURE = "free some, or shrink the program first with --before-snapshot, as by vLLM's sleep mode"
_DAY_NS = 86400 * 10**9
_KILLED, _CRASHED = 128 + signal.SIGKILL, {128 + signal.SIGABRT, 128 + signal.SIGSEGV}
_STOP_TIMEOUT_S = 10


class Served(NamedTuple):
    """How one start answered the requests."""

    seconds: float
    """To its first answer, or to being ready if there is no request."""
    answers: list[str]


class Stopped(NamedTuple):
    """How a server ended on its stop signal."""

    status: int
    seconds: float


class Trial(NamedTuple):
    """An ordinary start, which the restored program is compared with."""

    first: Served
    again: Served
    stopped: Stopped | None
    """None for a job, which might pass its point, and for a server that had to be killed."""


class Starts:
    """Each method raises NoSnapshot or Failure."""

    def __init__(self, line: Line, say: Reporter) -> None:
        self._line, self._say, self._setup = line, say, line.planned.setup
        self._needs, settings = line.helper_needs(), self._setup.settings
        is_checked = bool(line.request.health_check(line.planned.facts.image))
        server = server_of(self._setup, line.request.image, is_checked)
        self._is_job = server is None
        self._server = server or Server(Probe(ProbeKind.LOG, POINT_LINE))
        self._before_snapshot = with_bodies(settings.before_snapshot)
        self._timeout_s = settings.timeout or DEFAULT_TIMEOUT_S

    def trial(self, tools: Tools, helper: Helper) -> Trial:
        """Start it as usual, and send the requests twice. Refuse what a dump would not survive."""
        gpus_before = self._gpus()
        with self._started(Mode.TRIAL, tools) as running, self._ready(running) as client:
            first, again = self._serve(running, client), self._serve(running, client)
            found = self._get_ready_for_dump(client, gpus_before)
            try:
                target = self._needs.target(self._setup, client.container)
                helper.ask(protocol.Examine(target), self._timeout_s)
            except Failure as failure:
                found += failure.obstacles
            if found:
                raise NoSnapshot(*found)
            stopped = None if self._is_job else self._stop(client.container)
        return Trial(first, again, stopped if stopped and stopped.status != _KILLED else None)

    @contextlib.contextmanager
    def dumped(self, tools: Tools, helper: Helper) -> Iterator[Served]:
        """Start it from the caches, and dump it. Its container keeps its address for the block."""
        gpus_before = self._gpus()
        with self._started(Mode.DUMP, tools) as running:
            target = self._needs.target(self._setup, running.await_container())
            began = time.monotonic()
            helper.ask(protocol.Watch(target), self._timeout_s)
            held_s = time.monotonic() - began
            with self._ready(running) as client:
                served = self._serve(running, client)
                if found := self._get_ready_for_dump(client, gpus_before):
                    raise NoSnapshot(*found)
            done = helper.ask(protocol.Dump(inspection.room_bytes(self._setup)), self._timeout_s)
            for note in done.notes:
                self._say.warn(note)
            helper.dismiss()
            yield served._replace(seconds=served.seconds - held_s)

    def prove(self, tools: Tools, snapshot: Snapshot, trial: Trial) -> Served:
        """Restore it as `run` would. Probe it, send the requests, and stop it as the trial was."""
        shut = Gate.shut(gates_folder(self._line.planned))
        restore = Restore(self._setup, snapshot, self._needs, shut, is_proof=True)
        with contextlib.ExitStack() as stack:
            stack.callback(shut.remove)
            at_gate = stack.enter_context(contextlib.ExitStack())
            at_gate.callback(shut.open)
            helper = at_gate.enter_context(restore.helper())
            running = stack.enter_context(self._started(Mode.PROVE, tools, shut.name))
            client = stack.enter_context(ServerClient(self._setup, running.await_container(), list))
            proving_s = restore.run(helper, client, releases_job=False)
            limit_s = min(self._timeout_s, 30 + trial.first.seconds)
            self._probe_restored(client, limit_s)
            served = self._serve(running, client, limit_s)
            at_gate.close()
            if trial.stopped:
                self._compare_stop(client.container, trial.stopped)
        return served._replace(seconds=served.seconds - proving_s)

    def _probe_restored(self, client: ServerClient, limit_s: float) -> None:
        """Wait for the probe. The line that a `log:` probe waits for is not printed again."""
        probe, deadline = self._server.probe, time.monotonic() + limit_s
        pid = self._needs.target(self._setup, client.container).pid
        while probe.kind != ProbeKind.LOG and not client.is_ready(probe):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        else:
            if idleness.await_accepting(pid, deadline - time.monotonic()):
                return
        cure = "if it must be woken first, give that request as --after-restore"
        raise NoSnapshot(Obstacle("restored, it does not answer its --ready probe", cure))

    def _compare_stop(self, container: str, before: Stopped) -> None:
        number = self._stop_signal(container)
        now = self._stop(container, _STOP_TIMEOUT_S + 2 * before.seconds)
        statuses = {now.status, before.status}
        how = "does not end" if now.status == _KILLED else f"exits with {now.status}"
        problem = f"restored, it {how} on its stop signal, and had exited with {before.status}"
        if len(statuses) == 1 or (now.status != _KILLED and statuses & _CRASHED):
            return  # Many programs crash now and then as they exit, with threads still at work.
        if now.status != 128 + number:
            raise NoSnapshot(Obstacle(problem))
        # uvicorn sends itself the signal once it has shut down, which only PID 1 survives.
        self._say(f"{problem}; that is as under --init, since it is no longer PID 1")

    def _stop_signal(self, container: str) -> int:
        """Return the number of a container's stop signal, or 0 if we do not know that name."""
        name = (self._setup.engine.container(container).get("Config") or {}).get("StopSignal")
        name = (name or "TERM").upper().removeprefix("SIG")
        return int(name if name.isdigit() else getattr(signal, f"SIG{name}", 0))

    def _stop(self, container: str, timeout_s: float = 0) -> Stopped:
        """Stop a container. By default, one with no handler for the signal gets only a moment."""
        engine, began = self._setup.engine, time.monotonic()
        if not timeout_s:
            number = self._stop_signal(container)
            is_caught = not number or inspection.catches(pid_of(self._setup, container), number)
            timeout_s = _STOP_TIMEOUT_S if is_caught or self._line.request.host.get("Init") else 1
        query = {"t": str(int(timeout_s))}
        engine.call("POST", f"/containers/{container}/stop", query, timeout_s=None)
        status = engine.wait(container)
        return Stopped(_KILLED if status is None else status, time.monotonic() - began)

    @contextlib.contextmanager
    def _started(self, mode: Mode, tools: Tools, gate_name: str = "-") -> Iterator[RunningWorkload]:
        """Run the line under our init in a private container. A failure becomes `NoSnapshot`."""
        request = self._line.under_init(mode, tools, gate_name)
        # The engine's checks would be in the way of a dump. `--ready health` runs them by itself.
        if check := request.health_check(self._line.planned.facts.image):
            never = dict.fromkeys(("Interval", "StartInterval"), _DAY_NS)
            request = request.changed(Healthcheck={"Test": check, **never})
        watch = idleness.ForgottenProbe(self._say)
        workload = Workload(request, server=self._server, shows_output=False, stop_when=watch)
        with started(self._setup, workload) as running:
            try:
                if self._is_job and mode == Mode.TRIAL:
                    watch.pid = pid_of(self._setup, running.await_container())
                yield running
            except WorkloadFailed as failure:
                cure = "check the line with `warmcontainer run`"
                if mode == Mode.PROVE:
                    cure = "if it must be woken first, give that request as --after-restore"
                elif self._is_job:
                    cure = (
                        f"give a server --ready, or have a job run ${POINT_VARIABLE} at its point"
                    )
                subject = "restored, it" if mode == Mode.PROVE else "the workload failed: it"
                problem = f"{subject} {failure}: {running.last_lines()}"
                raise NoSnapshot(Obstacle(problem, cure)) from failure

    @contextlib.contextmanager
    def _ready(self, running: RunningWorkload) -> Iterator[ServerClient]:
        with running.ready(self._server) as client:
            pid = pid_of(self._setup, client.container)
            idleness.await_accepting(pid, self._timeout_s - running.seconds)  # The helper refuses.
            yield client

    def _serve(self, running: RunningWorkload, client: ServerClient, limit_s: float = 0) -> Served:
        requests, timeout_s = self._server.requests, limit_s or self._timeout_s
        answers = self._send(client, requests[:1], "request", timeout_s)
        seconds = running.seconds
        return Served(
            seconds, answers + self._send(client, requests[1:], "request", self._timeout_s)
        )

    def _send(
        self, client: ServerClient, requests: Requests, what: str, timeout_s: float
    ) -> list[str]:
        try:
            return [client.send(request, body, timeout_s) for request, body in requests]
        except WorkloadFailed as failure:
            raise WorkloadFailed(f"was ready, but a {what} {failure}") from failure

    def _get_ready_for_dump(
        self, client: ServerClient, gpus_before: list[GpuMemory]
    ) -> list[Obstacle]:
        """Send the `--before-snapshot` requests, then look for room."""
        self._send(client, self._before_snapshot, "--before-snapshot request", self._timeout_s)
        pid = pid_of(self._setup, client.container)
        # What is on the GPU passes through the host's memory.
        gpu_bytes = inspection.gpu_bytes(pid, self._gpus(), gpus_before)
        size_bytes = inspection.memory_bytes(pid) + gpu_bytes
        lack = inspection.lack_of_room(self._setup, size_bytes, gpu_bytes)
        return [Obstacle(lack, ROOM_CURE)] if lack else []

    def _gpus(self) -> list[GpuMemory]:
        return gpu_memory() if self._line.planned.has_gpu else []
