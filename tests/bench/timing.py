"""Whole-command wall times, and the verdict on a ratio."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

_SCRIPT = Path(sys.executable).with_name("warmcontainer")
PROGRAM = [str(_SCRIPT)] if _SCRIPT.exists() else [sys.executable, "-m", "warmcontainer"]


def seconds(command, store=None, prints=None):
    env = {**os.environ, "WARMCONTAINER_HOME": str(store)} if store else None
    started = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    elapsed_s = time.perf_counter() - started
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    assert prints in (None, done.stdout), done.stdout
    return elapsed_s


def interleaved(rounds, **measures):
    """The median of each measure, taken in turns so that drift touches all alike."""
    taken = {name: [] for name in measures}
    for number in range(rounds):
        for name in list(measures)[:: 1 if number % 2 else -1]:
            taken[name].append(measures[name]())
    return {name: statistics.median(values) for name, values in taken.items()}


class Targets:
    def __init__(self):
        self.missed = []

    def check(self, what, value, *, at_least=None, at_most=None):
        met = value >= at_least if at_most is None else value <= at_most
        target = f"at least {at_least:.3g}" if at_most is None else f"at most {at_most:.3g}"
        print(f"{'ok    ' if met else 'MISSED'} {what}: {value:.3f} ({target})", flush=True)
        self.missed += [] if met else [what]

    def exit(self):
        sys.exit(1 if self.missed else 0)
