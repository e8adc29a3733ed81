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
from typing import NamedTuple

from warmcontainer.core.facts import Machine
from warmcontainer.core.kinds import DRIVER_MAX_BYTES
from warmcontainer.core.schedule import Job, estimate_s
from warmcontainer.errors import WarmcontainerError
from warmcontainer.host import resources

_SCRIPT = os.path.join(os.path.dirname(__file__), "cuda_worker.py")
_START_TIMEOUT_S = 120


class DriverUnusable(WarmcontainerError):
    """The host's driver did not start, so no module can be compiled."""


class Outcome(NamedTuple):
    job: Job
    folder: str
    """The cache folder that holds what the job wrote."""
    error: str


class _Worker:
    def __init__(self, arch: int, uuid: str, folder: str, niceness: int) -> None:
        self.arch, self.folder = arch, folder
        self.job: Job | None = None
        self.started = False
        self.deadline = time.monotonic() + _START_TIMEOUT_S
        os.mkdir(folder)
        env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        env |= {"CUDA_CACHE_PATH": folder, "CUDA_CACHE_MAXSIZE": str(DRIVER_MAX_BYTES)}
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", _SCRIPT, str(os.getpid()), str(niceness)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=env | ({"CUDA_VISIBLE_DEVICES": uuid} if uuid else {}),
            bufsize=0,
        )
        assert self.process.stdin
        assert self.process.stdout
        self.requests, self.answers = self.process.stdin, self.process.stdout

    def end(self) -> str:
        """Returns how it ended."""
        self.process.kill()
        self.requests.close()
        self.answers.close()
        with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
            status = self.process.wait(10)
            return signal.Signals(-status).name if status < 0 else f"status {status}"
        return "stuck in the driver"


class Pool:
    def __init__(self, machine: Machine, workspace: str, niceness: int) -> None:
        self._uuids = {gpu.arch: gpu.uuid for gpu in reversed(machine.gpus)}
        self._workspace, self._niceness = workspace, niceness
        self._workers: list[_Worker] = []
        self._selector = selectors.DefaultSelector()

    @property
    def running(self) -> list[Job]:
        return [worker.job for worker in self._workers if worker.job]

    def cpu_seconds(self) -> float:
        return sum(resources.cpu_seconds(worker.process.pid) for worker in self._workers)

    def start(self, job: Job, library_path: str) -> None:
        idle = [worker for worker in self._workers if not worker.job]
        worker = next((worker for worker in idle if worker.arch == job.arch), None)
        if worker is None:
            if idle:
                self._drop(idle[0])
            folder = os.path.join(self._workspace, f"worker-{os.urandom(4).hex()}")
            worker = _Worker(job.arch, self._uuids[job.arch], folder, self._niceness)
            self._workers.append(worker)
            self._selector.register(worker.answers, selectors.EVENT_READ, worker)
        worker.job = job
        if worker.started:
            worker.deadline = _deadline(job)
        with contextlib.suppress(BrokenPipeError):  # `collect` will find that it died.
            worker.requests.write(
                json.dumps([library_path, job.offset, job.size_bytes]).encode() + b"\n"
            )

    def collect(self, timeout_s: float) -> list[Outcome]:
        """Move each outcome's entries out of its folder before starting another job."""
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
                outcomes.append(Outcome(worker.job, worker.folder, error))
                worker.job = None
            elif worker.job:
                worker.started, worker.deadline = True, _deadline(worker.job)
        return outcomes

    def stop(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        for worker in list(self._workers):
            self._drop(worker)

    def _drop(self, worker: _Worker) -> str:
        self._workers.remove(worker)
        self._selector.unregister(worker.answers)
        return worker.end()


def _deadline(job: Job) -> float:
    return time.monotonic() + 1800 + 100 * estimate_s([job], 1)
