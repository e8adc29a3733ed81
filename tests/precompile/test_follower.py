"""The follower's decisions, where every job takes one second of a made-up clock."""

from types import SimpleNamespace

import pytest

from tests.support import cuda_files, stand_in
from warmcontainer.precompile.budget import Budget
from warmcontainer.precompile.follow_workload import Follower
from warmcontainer.precompile.precompiler import Progress, Rank
from warmcontainer.precompile.schedule import Job
from warmcontainer.store.driver_cache import Source

MODULES = ["empty", *(f"m{n} {'x' * 300}" for n in range(40))]


class World:
    """Stands in for the precompiler, its pool, the lease, the ledger and the new entries."""

    def __init__(self, cpu_per_s):
        self.now = 0
        self.unfinished, self.compiled, self.cached, self.failures = [], [], [], []
        self.written, self.ranks, self.held, self.states = set(), {}, [], []
        self.pool = SimpleNamespace(running=[1, 2], cpu_seconds=lambda: self.now * cpu_per_s)
        self.budget, self.is_awaited = Budget(8, 1 << 40), True

    def jobs_in(self, libraries):
        jobs = [Job(Source(90, ptx.encode()).id, 90, "/app", 0, 0, len(ptx)) for ptx in MODULES]
        return {library.path: jobs for library in libraries}

    def add(self, libraries, rank):
        for job in (job for jobs in self.jobs_in(libraries).values() for job in jobs):
            self.unfinished += [] if job.id in self.ranks else [job]
            self.ranks[job.id] = min(rank, self.ranks.get(job.id, rank))

    def skip(self, ids):
        self.unfinished = [job for job in self.unfinished if job.id not in ids]

    def step(self, _timeout_s):
        self.now += 1
        self.compiled.append(self.unfinished.pop())

    def progress(self):
        return Progress(len(self.compiled), 40, len(self.compiled) / 40, len(self.unfinished))

    def keep_only(self, _libraries):
        pass

    def rest(self):
        pass

    def set(self, wanted):
        self.held.append(wanted)

    def settle(self, state, failures):
        self.states.append(state)

    def take(self, _ours):
        return []


def follow(cpu_per_s, *sightings):
    world = World(cpu_per_s)
    inventory = cuda_files.surveyed({"/app": stand_in.library(*MODULES)})
    request = {"argv": ["/app"], "env": {}, "workdir": "/"}
    follower = Follower(
        world,
        world,
        inventory,
        [90],
        (request["argv"], request["env"], request["workdir"]),
        lambda: world.now,
    )
    for ptx in sightings:
        follower.observe(Source(90, ptx.encode()))
    return world, list(follower.follow(world, lambda: not world.states, world))


def test_a_workload_that_loads_a_whole_library_waits_to_the_end_and_hears_of_progress():
    world, reports = follow(2, "empty")
    assert world.held == [True] * 40 + [False]
    assert set(world.ranks.values()) == {Rank.NEEDED}
    assert [report.done_modules for report in reports] == [3, 18, 33]
    assert world.states == ["done"]


def test_it_is_let_go_when_a_busy_host_starves_the_workers():
    assert follow(0.1, "empty")[0].held[:6] == [True] * 4 + [False] * 2


@pytest.mark.parametrize(("seen", "waits"), [(0, False), (1, False), (2, True)])
def test_one_module_alone_may_have_been_loaded_by_hand(seen, waits):
    assert any(follow(2, *MODULES[1 : 1 + seen])[0].held) is waits
