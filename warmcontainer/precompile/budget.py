"""Share cores and memory between compiles, so that all stay busy and all jobs end together."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from warmcontainer.precompile.schedule import Job

# The share of a split compile that stays on one thread: 9 to 27% in the modules measured.
_SERIAL_SHARE = 0.2
_MAX_THREADS = 12
# Costs are rough, so a job is split if it would take this share of the time that is left.
_MARGIN = 0.5
_WORTH_SPLITTING_S = 2.0


def is_worth_splitting(job: Job) -> bool:
    """Return whether a job is long enough to gain from several threads."""
    return job.cost_s >= _WORTH_SPLITTING_S and job.max_threads > 1


class Start(NamedTuple):
    """A job, and the number of threads that it gets."""

    job: Job
    threads: int = 1

    @property
    def speed_up(self) -> float:
        """How many times faster it is than on one thread, by Amdahl's law."""
        return 1 / (_SERIAL_SHARE + (1 - _SERIAL_SHARE) / self.threads)

    @property
    def memory_bytes(self) -> int:
        """The memory to set aside: about twice what workers were seen to take."""
        return (150 << 20) + (46 + 14 * self.threads) * self.job.ptx_bytes


class Running(NamedTuple):
    """A job that a worker is on."""

    start: Start
    cpu_s: float = 0
    busy_threads: int = 1

    @property
    def left_s(self) -> float:
        """The core seconds that it still needs.

        Past its estimate, it is taken to be nearly done.
        """
        return max(self.start.job.cost_s - self.cpu_s, self.cpu_s / 10)


class Budget(NamedTuple):
    """The cores and memory that precompiling may use."""

    cores: int
    memory_bytes: int
    can_split: Collection[int] = ()
    """The architectures for which one module may be compiled on several threads."""

    def next_start(self, pending: Sequence[Job], running: Collection[Running]) -> Start | None:
        """Return the first of `pending` that fits beside those running, or None.

        If nothing is running, the first job starts even if it needs more memory than there is.
        """
        if not pending or len(running) >= self.cores:
            return None
        if sum(max(1, other.busy_threads) for other in running) >= self.cores:
            return None
        horizon_s = self._work_s(pending, running) / self.cores
        free_bytes = self.memory_bytes - sum(other.start.memory_bytes for other in running)
        for start in (self._with_threads(job, horizon_s) for job in pending):
            for threads in range(start.threads, 0, -1):
                if (fewer := Start(start.job, threads)).memory_bytes <= free_bytes:
                    return fewer
            if not running:
                return Start(start.job)
        return None

    def estimate_s(self, pending: Collection[Job], running: Collection[Running] = ()) -> float:
        """Return how many seconds the jobs will take on this budget."""
        return max(
            [
                self._work_s(pending, running) / self.cores,
                *(job.cost_s / self._with_threads(job, 0).speed_up for job in pending),
                *(other.left_s / other.start.speed_up for other in running),
            ]
        )

    def worth_waiting_for(
        self, choices: Iterable[Collection[Job]], suspects: Iterable[Collection[Job]]
    ) -> Collection[Job]:
        """Return the first choice that workers finish before the workload could finish alone.

        `suspects` holds what is left of each library that the workload may be loading.
        """
        alone_s = min((self._work_s(jobs, ()) for jobs in suspects if jobs), default=0)
        return next((jobs for jobs in choices if self.estimate_s(jobs) < alone_s), ())

    def _work_s(self, pending: Collection[Job], running: Collection[Running]) -> float:
        """Return the core seconds of all the jobs together."""
        return sum(job.cost_s for job in pending) + sum(other.left_s for other in running)

    def _with_threads(self, job: Job, horizon_s: float) -> Start:
        """Return the job with as few threads as keep it from being the last to end."""
        start = Start(job)
        if job.arch in self.can_split and is_worth_splitting(job):
            most = min(_MAX_THREADS, self.cores, job.max_threads)
            while start.threads < most and job.cost_s / start.speed_up > _MARGIN * horizon_s:
                start = Start(job, start.threads + 1)
        return start
