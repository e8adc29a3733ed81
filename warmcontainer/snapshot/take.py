"""Take a snapshot, prove it, and keep it.

The program is started four times, each in a private container: to fill the caches, to be timed,
to be dumped, and from the dump.
"""

import base64
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warmcontainer.config.server_options import Probe, ProbeKind, ServerRequest
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import WarmcontainerError, WorkloadFailed
from warmcontainer.gpu.detect import GpuMemory, gpu_memory
from warmcontainer.housekeeping import prune_snapshots
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.snapshot import gate, health, helper, inspection, outcomes
from warmcontainer.snapshot.gate import Gate
from warmcontainer.snapshot.helper import StepFailed
from warmcontainer.snapshot.line import POINT_LINE, POINT_VARIABLE, Line, Mode, gates_folder
from warmcontainer.snapshot.restore import Restore, pid_of, step_request
from warmcontainer.store import snapshots
from warmcontainer.store.snapshots import Record, Snapshot
from warmcontainer.system import locks, tree
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload import bytecode
from warmcontainer.workload.runner import RunningWorkload, Workload, started
from warmcontainer.workload.server import (
    DEFAULT_TIMEOUT_S,
    Server,
    ServerClient,
    server_of,
    with_bodies,
)

Requests = Sequence[tuple[ServerRequest, bytes]]
_DAY_NS = 86400 * 10**9
_ROOM_FIX = "free some, or shrink the program first with --before-snapshot, as by vLLM's sleep mode"


class NoSnapshot(WarmcontainerError):
    """A snapshot cannot be taken, or is not worth keeping."""

    def __init__(
        self, reason: str, fix: str = "change that, or start from the caches", shown: str = ""
    ) -> None:
        super().__init__(": ".join(filter(None, ["no snapshot was kept", reason, shown])), fix=fix)


class _Served(NamedTuple):
    """How one start answered the requests."""

    seconds: float
    """To its first answer, or to being ready if there is no request."""
    answers: list[str]


def refuse_early(line: Line) -> None:
    """Raise NoSnapshot for whatever can be seen before anything is started."""
    if obstacle := line.obstacle():
        raise NoSnapshot(obstacle)
    if lack := inspection.lack_of_room(line.planned.setup, 0, 0):
        raise NoSnapshot(lack, "free some space")
    _Starts(line, "")  # It reads the probe and the requests.


def take(line: Line, say: Reporter) -> Snapshot:
    """Take, prove and keep the snapshot of a line whose caches are prepared and held."""
    planned, setup = line.planned, line.planned.setup
    image = helper.get_image(setup, say)
    volume = helper.init_volume_for(setup, image)
    starts = _Starts(line, volume)
    hooks = zip(setup.settings.after_restore, starts.after_restore, strict=True)
    record = Record(
        cache=planned.plan.name,
        image=line.request.image,
        key=line.key,
        driver=planned.facts.machine.driver if planned.has_gpu else "",
        parts=sorted(part.folder_name for part in planned.plan.mounts.values()),
        helper_image=image,
        init_volume=volume,
        has_shell=health.has_shell(setup, planned.facts.image),
        after_restore=[[text, base64.b64encode(body).decode()] for text, (_, body) in hooks],
    )
    os.makedirs(snapshots.folder_of(setup.store), 0o700, exist_ok=True)
    gate.make_folder(gates_folder(planned))
    with scratch(setup.store, setup.engine) as space:
        snapshot = Snapshot(os.path.join(space.path, "snapshot"), record)
        os.mkdir(snapshot.path, 0o700)
        try:
            helper.install_init(setup, image, volume, snapshot.path, line.helper_needs())
            snapshot = _dump_and_prove(starts, snapshot, say)
        except StepFailed as failure:
            if failure.is_stale:
                fix = "have the program write elsewhere, or mount that read-only"
                raise NoSnapshot(str(failure), fix) from failure
            fix = "see what cannot be saved in docs/snapshots.md, or start from the caches"
            raise NoSnapshot("the helper failed", fix, str(failure)) from failure
        return _keep(line, snapshot)


def _dump_and_prove(starts: "_Starts", snapshot: Snapshot, say: Reporter) -> Snapshot:
    """Do the four starts. Return the snapshot with its sizes and times."""
    say("start 1 of 4: filling the caches")
    starts.trial()
    bytecode.fill(starts.line.planned, say)
    say("start 2 of 4: timing a start from the caches")
    timed, again = starts.trial(surveyed=snapshot)
    say("start 3 of 4: dumping it")
    dumped = starts.dump(snapshot)
    say("start 4 of 4: restoring it, as the proof")
    restored = starts.prove(_with_sizes(snapshot))
    earlier = zip(timed.answers, again.answers, dumped.answers, strict=True)
    for number, (samples, answer) in enumerate(zip(earlier, restored.answers, strict=True), 1):
        if difference := outcomes.first_difference(samples, answer):
            fix = "if it must be woken first, give that request as --after-restore"
            raise NoSnapshot(f"restored, it answers request {number} otherwise", fix, difference)
    if restored.seconds >= timed.seconds:
        times = f"{restored.seconds:.1f} s, and a start from the caches {timed.seconds:.1f} s"
        raise NoSnapshot(f"a restore takes {times}", "nothing: start it from the caches")
    record = _with_sizes(snapshot).record._replace(
        cached_s=timed.seconds, restored_s=restored.seconds
    )
    return snapshot._replace(record=record)


def _with_sizes(snapshot: Snapshot) -> Snapshot:
    sizes = snapshots.file_sizes(snapshot.path)
    return snapshot._replace(record=snapshot.record._replace(sizes=sizes))


def _keep(line: Line, snapshot: Snapshot) -> Snapshot:
    """Move the snapshot into the store, in place of an older one and of the least used."""
    setup = line.planned.setup
    room_bytes = setup.settings.snapshot_max_size - snapshot.size_bytes
    if room_bytes < 0:
        raise NoSnapshot(inspection.lack_of_room(setup, snapshot.size_bytes, 0), _ROOM_FIX)
    snapshot.write()
    path = snapshots.path_for(setup.store, snapshot.record.cache, snapshot.record.key)
    with locks.holding(os.path.join(snapshots.folder_of(setup.store), "lock")):
        kept = snapshot._replace(path=path)
        with contextlib.suppress(FileNotFoundError), locks.holding(kept.lock_path):
            tree.remove(path)
        others = snapshots.all_in(setup.store)
        for eviction in prune_snapshots.choose(others, "", None, room_bytes):
            eviction.snapshot.remove()
        os.rename(snapshot.path, path)
    return kept


class _Starts:
    """The private starts of one line. Each raises NoSnapshot or StepFailed."""

    def __init__(self, line: Line, init_volume: str) -> None:
        self.line, self._volume, self._setup = line, init_volume, line.planned.setup
        settings = self._setup.settings
        is_checked = bool(line.request.health_check(line.planned.facts.image))
        server = server_of(self._setup, line.request.image, is_checked)
        self._is_job = server is None
        self._server = server or Server(Probe(ProbeKind.LOG, POINT_LINE))
        self._before_snapshot = with_bodies(settings.before_snapshot)
        self.after_restore = with_bodies(settings.after_restore)
        self._timeout_s = settings.timeout or DEFAULT_TIMEOUT_S

    def trial(self, surveyed: Snapshot | None = None) -> tuple[_Served, _Served]:
        """Start it as usual, and send the requests twice. Refuse what a dump would not survive."""
        gpus_before = self._gpus()
        with self._started(Mode.TRIAL) as running, running.ready(self._server) as client:
            first, second = self._serve(running, client), self._serve(running, client)
            self._get_ready_for_dump(client, gpus_before)
            if surveyed:
                with self._helper(surveyed) as started_helper:
                    started_helper.step(self._request("survey", client), self._timeout_s)
        return first, second

    def dump(self, snapshot: Snapshot) -> _Served:
        gpus_before, engine = self._gpus(), self._setup.engine
        with self._started(Mode.DUMP) as running, running.ready(self._server) as client:
            served = self._serve(running, client)
            self._get_ready_for_dump(client, gpus_before)
            answers = {"changed": lambda: engine.changed_paths(client.container, deleted_too=True)}
            with self._helper(snapshot) as started_helper:
                started_helper.step(self._request("dump", client), self._timeout_s, answers)
        return served

    def prove(self, snapshot: Snapshot) -> _Served:
        """Restore it as `run` would, and send the requests. A job stays at its point."""
        shut = Gate.shut(gates_folder(self.line.planned))
        restore = Restore(self._setup, snapshot, self.line.helper_needs(), shut, is_proof=True)
        served: list[_Served] = []
        with contextlib.ExitStack() as stack:
            stack.callback(shut.remove)
            stack.callback(shut.open)
            started_helper = stack.enter_context(restore.helper())
            running = stack.enter_context(self._started(Mode.PROVE, shut.name))
            container = running.await_container()
            restore.run(started_helper, container, lambda c: served.append(self._serve(running, c)))
        return served[0]

    @contextlib.contextmanager
    def _started(self, mode: Mode, gate_name: str = "-") -> Iterator[RunningWorkload]:
        """Run the line under `init` in a private container. A failure becomes `NoSnapshot`."""
        request = self.line.under_init(mode, self._volume, gate_name)
        # The engine's checks would be in the way of a dump. `--ready health` runs them by itself.
        if check := request.health_check(self.line.planned.facts.image):
            never = dict.fromkeys(("Interval", "StartInterval"), _DAY_NS)
            request = request.changed(Healthcheck={"Test": check, **never})
        workload = Workload(request, server=self._server, shows_output=False)
        with started(self._setup, workload) as running:
            try:
                yield running
            except WorkloadFailed as failure:
                fix = "check the line with `warmcontainer run`"
                if self._is_job:
                    fix = f"give a server --ready, or have a job run ${POINT_VARIABLE} at its point"
                shown = f"it {failure}: {running.last_lines()}"
                raise NoSnapshot("the workload failed", fix, shown) from failure

    def _serve(self, running: RunningWorkload, client: ServerClient) -> _Served:
        requests = self._server.requests
        answers = self._send(client, requests[:1], "request")
        return _Served(running.seconds, answers + self._send(client, requests[1:], "request"))

    def _send(self, client: ServerClient, requests: Requests, what: str) -> list[str]:
        try:
            return [client.send(request, body, self._timeout_s) for request, body in requests]
        except WorkloadFailed as failure:
            raise WorkloadFailed(f"was ready, but a {what} {failure}") from failure

    def _get_ready_for_dump(self, client: ServerClient, gpus_before: list[GpuMemory]) -> None:
        """Send the `--before-snapshot` requests, then look for connections and for room."""
        self._send(client, self._before_snapshot, "--before-snapshot request")
        pid = pid_of(self._setup, client.container)
        if peer := inspection.outside_connection(pid):
            fix = "have the program close it, as by HF_HUB_OFFLINE=1 or --before-snapshot"
            raise NoSnapshot(f"it has a connection to {peer}", fix)
        # What is on the GPU passes through the host's memory.
        gpu_bytes = inspection.gpu_bytes(pid, self._gpus(), gpus_before)
        size_bytes = inspection.memory_bytes(pid) + gpu_bytes
        if lack := inspection.lack_of_room(self._setup, size_bytes, gpu_bytes):
            raise NoSnapshot(lack, _ROOM_FIX)

    def _gpus(self) -> list[GpuMemory]:
        return gpu_memory() if self.line.planned.has_gpu else []

    def _helper(self, snapshot: Snapshot) -> contextlib.AbstractContextManager[helper.Helper]:
        needs, mounts = self.line.helper_needs(), [Mount("/snapshot", snapshot.path)]
        return helper.started(self._setup, snapshot.record.helper_image, mounts, needs)

    def _request(self, step: str, client: ServerClient) -> dict[str, object]:
        return step_request(self._setup, step, client.container, self.line.helper_needs())
