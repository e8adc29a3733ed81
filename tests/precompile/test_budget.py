import pytest

from warmcontainer.precompile.budget import Budget, Running, Start
from warmcontainer.precompile.schedule import Job

PLENTY = 1 << 40


def jobs(*megabytes, **options):
    options.setdefault("kernels", 1000)
    return [
        Job(f"j{n}", 90, "lib", 0, 0, int(mb * 2**20), **options) for n, mb in enumerate(megabytes)
    ]


def simulate(budget, pending):
    """The seconds that it takes, as a multiple of the work divided by the cores, and the starts."""
    limit_s = sum(job.cost_s for job in pending) / budget.cores
    pending, spent, starts, now_s = list(pending), {}, [], 0

    def busy(start):  # A split compile parses on one thread first.
        return start.threads if spent[start] > start.job.cost_s / 5 else 1

    while pending or spent:
        while start := budget.next_start(pending, [Running(s, spent[s], busy(s)) for s in spent]):
            pending.remove(start.job)
            starts.append(start)
            spent[start] = 0
            assert len(spent) == 1 or sum(s.memory_bytes for s in spent) <= budget.memory_bytes
        step_s = 0.25 * min(1, budget.cores / sum(map(busy, spent)))
        now_s += 0.25
        spent = {start: cpu_s + step_s * busy(start) for start, cpu_s in spent.items()}
        spent = {start: cpu_s for start, cpu_s in spent.items() if cpu_s < start.job.cost_s}
    return now_s / limit_s, starts


ONE_GIANT = jobs(60, 20, 10, *[3] * 60, *[1] * 100)


def test_a_module_that_would_end_last_is_split_and_small_ones_are_not():
    plain, unsplit = simulate(Budget(16, PLENTY), ONE_GIANT)
    ratio, starts = simulate(Budget(16, PLENTY, [90]), ONE_GIANT)
    assert {start.threads for start in unsplit} == {1}
    assert plain > 2.5
    assert ratio < 1.2
    assert starts[0].threads > 4
    assert {start.threads for start in starts[3:40]} == {1}


def test_middling_modules_are_not_left_for_the_end():
    cublas = jobs(6, 5, 5, 3.5, 3, 3, 2.5, 2.5, 2, 2, *[1.4] * 6, *[1] * 10, *[0.35] * 40)
    ratio, starts = simulate(Budget(16, PLENTY, [90]), cublas)
    assert [start.job for start in starts] == cublas
    assert ratio < 1.2


def test_little_memory_takes_threads_and_then_company_away():
    huge, large, small = jobs(100, 50, 1)
    budget, running = Budget(16, 8 << 30, [90]), [Running(Start(huge))]
    assert budget.next_start([large, small], running).job == small
    assert budget.next_start([large], running) is None
    assert budget.next_start([large], []).threads == 8
    assert Budget(16, 0, [90]).next_start([huge], []) == Start(huge)
    simulate(budget, ONE_GIANT)


@pytest.mark.parametrize("options", [{"kernels": 1}, {"is_relocatable": True}])
def test_what_the_driver_cannot_split_gets_one_thread(options):
    assert Budget(16, PLENTY, [90]).next_start(jobs(50, **options), []).threads == 1


def test_threads_count_against_the_cores():
    giant, small = jobs(50, 0.1)
    busy, serial = Running(Start(giant, 4), 5, 4), Running(Start(giant, 4), 5, 1)
    assert Budget(4, PLENTY, [90]).next_start([small], [busy]) is None
    assert Budget(4, PLENTY, [90]).next_start([small], [serial]) == Start(small)


def test_a_workload_waits_only_where_that_is_quicker_than_compiling_alone():
    own = jobs(3, 3, 3, 3)
    with_related = own + jobs(*[5] * 12)
    for cores, expected in ((15, with_related), (2, own), (1, ())):
        assert Budget(cores, PLENTY).worth_waiting_for([with_related, own], [own]) == expected
