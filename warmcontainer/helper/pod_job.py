"""Take a snapshot from the three pods of a Job: an ordinary start, the dump, and the proof.

They may run on different nodes, so each finds the work of the last in the claim.
"""

import contextlib
import os
import shlex
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from warmcontainer.helper import (
    criu,
    dump,
    format,
    hooks,
    launch,
    linux,
    outcomes,
    pods,
    proc,
    state,
    stored,
    streams,
)
from warmcontainer.helper.container import Container
from warmcontainer.helper.criu import Criu
from warmcontainer.helper.format import Contents, MadeBy, Record
from warmcontainer.helper.gpu import Gpu, for_container
from warmcontainer.helper.pods import Pod
from warmcontainer.helper.proof import FirstRestore
from warmcontainer.helper.protocol import SNAPSHOT, Failure, Obstacle, Step
from warmcontainer.helper.state import State
from warmcontainer.helper.tickets import NOTES

_PROGRESS = "progress.json"
_SPARE_BYTES = 1 << 30
_PROBE_TIMEOUT_S = 10


class Progress(NamedTuple):
    """What a Job's earlier pods have found."""

    rounds: list[list[str]] = []  # noqa: RUF012
    """The answers, for each time that the requests were sent."""
    starts: int = 0
    cached_s: float = 0


def attend(pod: Pod, container: Container, criu: Criu) -> None:
    """Do the next start of a pod's Job, and end its container with the verdict."""
    work = f"{pod.top}/{stored.PARTIAL}{launch.digest(pod.owner)}"
    try:
        if state.await_first(container) != State.WAITING:
            raise Failure("the agent was ended during this start")
        limit_s = pod.recipe.timeout_s * 4
        said = state.within(container, limit_s, lambda: _Start(pod, container, criu, work).do())
    except Exception as error:
        container.kill_program()
        shutil.rmtree(work, ignore_errors=True)
        return refuse(container, Failure.of(error))
    container.kill_program()
    return _end(container, said, status=0)


def refuse(container: Container, failure: Failure) -> None:
    cures = "; ".join(obstacle.cure for obstacle in failure.obstacles)
    _end(container, f"error: no snapshot was kept: {failure}. Fix: {cures}", status=1)


def _end(container: Container, text: str, status: int) -> None:
    streams.say(container, text)
    container.inside(lambda: state.write("verdict", str(status)))
    state.ring(container)


class _Start:
    """This needs a process of its own."""

    def __init__(self, pod: Pod, container: Container, criu: Criu, work: str) -> None:
        self._pod, self._container, self._criu, self._work = pod, container, criu, work
        self._folder, self._began = f"{work}/snapshot", time.monotonic()

    def do(self) -> str:
        """Return what to tell the user."""
        os.makedirs(self._pod.top, 0o700, exist_ok=True)
        if stored.others_can_write(os.stat(self._pod.top), [0]):
            cure = "use a volume that keeps root's files as root's, and private"
            raise Failure([Obstacle("others can write its folder in the claim", cure)])
        stored.clear_abandoned(self._pod.top)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        os.umask(0o077)
        linux.make_own_mounts()
        linux.mount_over(self._folder, SNAPSHOT)
        linux.mount_memory("/tmp")
        self._criu.make_own_folder()
        progress = Progress()
        with contextlib.suppress(FileNotFoundError):
            progress = format.read(self._work, _PROGRESS, Progress)
        if progress.starts == 2:
            return self._prove(progress)
        progress = (self._dump if progress.starts else self._try)(progress)
        format.write(self._work, _PROGRESS, progress._replace(starts=progress.starts + 1))
        return f"start {progress.starts + 1} of 3 is done"

    def _try(self, progress: Progress) -> Progress:
        self._container.number_the_program_apart()
        state.claim(self._container, State.STARTED)
        self._start_program(launch.FOR_PRIVATE_STARTS)
        rounds = [self._answers(), self._answers()]
        self._send(self._pod.recipe.before_snapshot)
        dump.examine(self._container)
        return progress._replace(rounds=rounds)

    def _dump(self, progress: Progress) -> Progress:
        gpu, watched = self._gpu(), dump.WatchedStart(self._container)
        self._start_program(launch.FOR_PRIVATE_STARTS | launch.FOR_A_DUMP)
        rounds, seconds = [*progress.rounds, self._answers()], time.monotonic() - self._began
        self._send(self._pod.recipe.before_snapshot)
        seconds = watched.halt().without_delay(seconds)
        room_bytes = shutil.disk_usage(SNAPSHOT).free - _SPARE_BYTES
        if self._pod.recipe.has_plugin:
            watched.sleep(room_bytes)
        for note in watched.dump(self._criu, gpu, room_bytes, gpu_bytes=0):
            streams.say(self._container, f"warning: {note}")
        return progress._replace(rounds=rounds, cached_s=seconds)

    def _prove(self, progress: Progress) -> str:
        restore = FirstRestore(self._container, None)
        restore.resume(self._pod.ticket.needs, self._criu)
        self._await_ready()
        answers = self._answers()
        restored_s = time.monotonic() - self._began - restore.proving_s
        for note in outcomes.compare(progress.rounds, answers):
            streams.say(self._container, f"warning: {note}")
        name = self._keep(progress.cached_s, restored_s)
        return f"kept the snapshot {name}: it resumes in {restored_s:.1f} s"

    def _keep(self, cached_s: float, restored_s: float) -> str:
        pod, name = self._pod, os.urandom(8).hex()
        record = Record(
            cache="",
            image=pod.image,
            key=pod.ticket.key,
            made_by=MadeBy(criu=criu.version(), kernel=os.uname().release),
            taken_at=time.time(),
            input_bytes=format.read(SNAPSHOT, format.CONTENTS, Contents).mounts.input_bytes,
            tools=pod.ticket.tools,
            cached_s=cached_s,
            restored_s=restored_s,
        )
        for path in Path(self._folder).iterdir():
            path.chmod(0o600)
        stored.Snapshot(self._folder, record, f"{NOTES}/{name}").sealed()
        os.rename(self._folder, f"{pod.top}/{name}")
        shutil.rmtree(self._work)
        return name

    def _gpu(self) -> Gpu | None:
        return for_container(None, self._container, []) if self._pod.ticket.needs.has_gpu else None

    def _start_program(self, offered: dict[str, str]) -> None:
        """Have scripts/pid1 start it, and wait until it is ready."""
        recipe, env = self._pod.recipe, launch.environment(self._container.pid)
        added = {name: value for name, value in offered.items() if name not in env}
        if recipe.has_plugin:
            added["PYTHONPATH"] = launch.with_plugin(env.get("PYTHONPATH"))
        lines = [f"export {name}={shlex.quote(value)}" for name, value in added.items()]
        lines += [f'set -- "$@" {shlex.quote(recipe.option)}'] if recipe.option else []
        self._container.inside(lambda: state.write("start", "\n".join(lines)))
        state.ring(self._container, "start")
        self._await_ready()

    def _await_ready(self) -> None:
        ready, deadline = self._pod.recipe.ready, time.monotonic() + self._pod.recipe.timeout_s
        while not self._is_ready(ready):
            with contextlib.suppress(FileNotFoundError):
                if status := state.text_of(self._container, "status"):
                    problem = f"it exited with status {status} before it was ready"
                    raise Failure([Obstacle(problem, "see its log above")])
            if time.monotonic() > deadline:
                cure = "correct --ready, or raise --timeout"
                raise Failure([Obstacle(f"it did not become ready on port {ready.port}", cure)])
            time.sleep(0.05)

    def _is_ready(self, ready: Step) -> bool:
        if not ready.path:
            return proc.listeners(self._container.pid).get(ready.port) == 0
        with contextlib.suppress(OSError):
            return hooks.ask(self._container, ready, _PROBE_TIMEOUT_S)[0] < 400
        return False

    def _answers(self) -> list[str]:
        return self._send(self._pod.recipe.requests, self._pod.recipe.may_refuse)

    def _send(self, steps: list[Step], may_refuse: bool = False) -> list[str]:
        recipe, answers = self._pod.recipe, []
        for step in pods.with_key(steps, recipe, self._container.pid):
            status, said = hooks.ask(self._container, step, recipe.timeout_s)
            if status >= (500 if may_refuse else 400):
                problem = f"the request for {step.path} got status {status}: {said[:300]}"
                raise Failure([Obstacle(problem, "correct that request")])
            answers.append(said)
        return answers
