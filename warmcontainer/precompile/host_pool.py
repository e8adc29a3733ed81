"""A pool of compiling processes. Threads would not do: the driver compiles one at a time in each.

Every worker fills a private cache folder. The driver follows links, so it must never write
where a container can, and its lock on a shared `index` would make workloads miss.
"""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from warmcontainer.errors import WarmcontainerError
from warmcontainer.planner.facts import Machine
from warmcontainer.planner.kinds import DRIVER_MAX_BYTES
from warmcontainer.precompile.budget import Running, Start
from warmcontainer.system import resources

_SCRIPT = os.path.join(os.path.dirname(__file__), "cuda_worker.py")
_START_TIMEOUT_S = 120


class DriverUnusable(WarmcontainerError):
    """The host's driver did not start, so no module can be compiled."""


class JobResult(NamedTuple):
    """How one job ended."""

    start: Start
    folder: str
    """The cache folder that holds what the job wrote."""
    error: str
    cpu_s: float


class _Worker:
    """One process of `cuda_worker.py`, with its own cache folder."""

    def __init__(self, arch: int, folder: str, niceness: int, settings: Mapping[str, str]) -> None:
        self.arch, self.folder = arch, folder
        self.job: Start | None = None
        self.started = False
        self.cpu_before_s = 0.0
        self.deadline = time.monotonic() + _START_TIMEOUT_S
        os.makedirs(folder, exist_ok=True)
        env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        env |= {"CUDA_CACHE_PATH": folder, "CUDA_CACHE_MAXSIZE": str(DRIVER_MAX_BYTES), **settings}
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", _SCRIPT, str(os.getpid()), str(niceness)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=env,
            bufsize=0,
        )
        assert self.process.stdin
        assert self.process.stdout
        self.requests, self.answers = self.process.stdin, self.process.stdout

    @property
    def cpu_s(self) -> float:
        """The CPU time that it has spent on its present job."""
        return max(0, resources.cpu_seconds(self.process.pid) - self.cpu_before_s)

    def begin(self, job: Start) -> None:
        """Start the clock and the deadline of a job."""
        self.started, self.cpu_before_s = True, resources.cpu_seconds(self.process.pid)
        self.deadline = time.monotonic() + 1800 + 100 * job.job.cost_s

    def end(self) -> str:
        """Kill the process, and return how it ended."""
        self.process.kill()
        self.requests.close()
        self.answers.close()
        with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
            status = self.process.wait(10)
            return signal.Signals(-status).name if status < 0 else f"status {status}"
        return "stuck in the driver"


class Pool:
    """Starts workers as they are needed, and hands them jobs."""

    def __init__(self, machine: Machine, workspace: str, niceness: int) -> None:
        self._uuids = {gpu.arch: gpu.uuid for gpu in reversed(machine.gpus)}
        self._workspace, self._niceness = workspace, niceness
        self._workers: list[_Worker] = []
        self._selector = selectors.DefaultSelector()

    @property
    def running(self) -> list[Start]:
        return [worker.job for worker in self._workers if worker.job]

    def measure(self) -> list[Running]:
        """Return each running job, with its CPU time and busy threads."""
        return [
            Running(
                w.job, w.cpu_s, resources.busy_threads(w.process.pid) if w.job.threads > 1 else 1
            )
            for w in self._workers
            if w.job
        ]

    def cpu_seconds(self) -> float:
        """Return the CPU time of all workers together."""
        return sum(resources.cpu_seconds(worker.process.pid) for worker in self._workers)

    def start(self, start: Start, library_path: str, replaying: str = "") -> None:
        """Give a job to an idle worker, or to a new one.

        With `replaying`, a new worker may only read the cache in that folder, not compile.
        """
        job = start.job
        idle = [worker for worker in self._workers if not worker.job and not replaying]
        worker = next((worker for worker in idle if worker.arch == job.arch), None)
        if worker is None:
            if idle:
                self._drop(idle[0])
            folder = replaying or os.path.join(self._workspace, f"worker-{os.urandom(4).hex()}")
            settings = {"CUDA_DISABLE_PTX_JIT": "1"} if replaying else {}
            if uuid := self._uuids[job.arch]:
                settings["CUDA_VISIBLE_DEVICES"] = uuid
            worker = _Worker(job.arch, folder, self._niceness, settings)
            self._workers.append(worker)
            self._selector.register(worker.answers, selectors.EVENT_READ, worker)
        worker.job = start
        if worker.started:
            worker.begin(start)
        request = [library_path, job.offset, job.size_bytes, start.threads, job.is_relocatable]
        with contextlib.suppress(BrokenPipeError):  # `collect` will find that it died.
            worker.requests.write(json.dumps(request).encode() + b"\n")

    def collect(self, timeout_s: float) -> list[JobResult]:
        """Wait up to `timeout_s`, and return the jobs that have ended.

        Move each one's entries out of its folder before starting another job.
        """
        ready = [key.data for key, _ in self._selector.select(timeout_s)]
        outcomes = []
        for worker in list(self._workers):
            if worker in ready:
                line = worker.answers.readline().decode(errors="replace")
                error = line.strip() if line else f"the worker crashed ({self._drop(worker)})"
            elif worker.job and time.monotonic() > worker.deadline:
                self._drop(worker)
                error = "the driver did not answer in time"
            else:
                continue
            if not worker.started and error:
                raise DriverUnusable(
                    f"the host's CUDA driver did not start: {error}",
                    fix="run `warmcontainer doctor`",
                )
            if worker.job and worker.started:
                outcomes.append(JobResult(worker.job, worker.folder, error, worker.cpu_s))
                worker.job = None
            elif worker.job:
                worker.begin(worker.job)
        return outcomes

    def stop(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        for worker in list(self._workers):
            self._drop(worker)

    def _drop(self, worker: _Worker) -> str:
        """End a worker, and return how it ended."""
        self._workers.remove(worker)
        self._selector.unregister(worker.answers)
        return worker.end()
