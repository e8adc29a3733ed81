"""Where the tracer runs. Each test traces a real process, from a child of its own."""

import os
import subprocess
import sys

import pytest

from warmcontainer.helper.calls import Calls
from warmcontainer.helper.container import in_a_child
from warmcontainer.helper.touches import Touches
from warmcontainer.helper.traced_stops import Stops
from warmcontainer.helper.tracer import Tracer

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can leave SCHED_IDLE")
CORES = os.sched_getaffinity(0)
AS_USUAL = (os.SCHED_OTHER, CORES)
CALLS = 2000
PROGRAM = f"""
import os, threading
input()
for _ in range({CALLS}):
    os.access("/", os.F_OK)
os.chdir("/")
other = threading.Thread()
other.start(), other.join()
os.write(1, b"%d %d\\n" % (os.sched_getscheduler(0), len(os.sched_getaffinity(0))))
"""


def scheduling():
    return os.sched_getscheduler(0), os.sched_getaffinity(0)


class NotedStops(Stops):
    """Notes the scheduling at each thread's first stop. Any later one may find its core shared."""

    def until_end_of(self, child):
        self.at_first_stops = {}
        for thread, status in super().until_end_of(child):
            self.at_first_stops.setdefault(thread, scheduling())
            yield thread, status


def trace(load):
    """Return the tracer's scheduling at calls and other moments, and the program's output."""
    os.getloadavg, seen = lambda: (load, 0, 0), {}
    calls = Calls(Touches(lambda _: False), os.open("/proc", os.O_PATH))
    stops = NotedStops(calls.core_of)
    tracer = Tracer(lambda _, name, __: seen.setdefault(name, []).append(scheduling()), id, stops)
    pipe = subprocess.PIPE
    program = subprocess.Popen([sys.executable, "-c", PROGRAM], stdin=pipe, stdout=pipe, bufsize=0)
    tracer.attach(program.pid)
    program.stdin.write(b"\n")
    tracer.run_until_readable(program.stdout.fileno())
    seen["a new thread"], seen["the end"] = [*stops.at_first_stops.values()], [scheduling()]
    return seen, program.stdout.readline().decode()


def test_it_shares_the_core_of_a_thread_only_while_that_makes_all_the_calls():
    seen, printed = in_a_child(lambda: trace(load=0))
    ((policy, cores),) = seen["chdir"]
    assert (policy, len(cores)) == (os.SCHED_IDLE, 1)
    assert seen["a new thread"] == [AS_USUAL, AS_USUAL]
    assert seen["the end"] == [AS_USUAL]
    assert len(seen["access"]) >= CALLS
    assert printed == f"{os.SCHED_OTHER} {len(CORES)}\n"


def test_it_keeps_its_priority_on_a_busy_host():
    seen, _ = in_a_child(lambda: trace(load=len(CORES) + 1))
    assert seen["chdir"] == [AS_USUAL]
