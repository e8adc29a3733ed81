"""`warmcontainer bench`: time plain Docker, a first start and a warm start of one workload."""

import os
import statistics
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import WarmcontainerError
from warmcontainer.planner.run_args import RunArgs
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.ready_cache import report
from warmcontainer.prepare.setup import Setup
from warmcontainer.system import processes
from warmcontainer.text.reporter import Reporter

# A plain start longer than this is measured once: noise is small beside it, and it is costly.
_REPEAT_BELOW_S = 10
_NOISE_RATIO, _NOISE_S = 1.1, 0.15


class Timings(NamedTuple):
    plain_s: float
    first_s: float
    warm_s: float

    @property
    def helps(self) -> bool:
        return self.plain_s > max(self.warm_s * _NOISE_RATIO, self.warm_s + _NOISE_S)


def bench(setup: Setup, args: RunArgs, repeat: int, say: Reporter) -> Timings:
    """Whole commands are timed, as a user would type them, on a store of their own."""
    store, engine, _ = setup.open()
    report(plan_for_args(setup, args), say)
    with scratch(store, engine) as space:
        labels = [f"--label={name}={value}" for name, value in space.labels.items()]
        words = args.anonymous().words([*labels, "--rm"])
        # On a remote engine the name is what keeps these volumes apart from the user's.
        name = f"bench-{os.path.basename(space.path)}"
        own = [word for flag in args.own for word in flag.words()]
        own += [f"--warm-name={name}", "--warm-from=", "--warm-strict=false"]
        ours = processes.python_command("warmcontainer.__main__", "main")
        clock = _Clock(space.path, {**os.environ, "WARMCONTAINER_HOME": f"{space.path}/store"})
        plain, cached = engine.endpoint.command("run", *words), [*ours, "run", *own, *words]
        try:
            say("timing plain docker run")
            plain_s = [clock.time(plain)]
            say("timing a first start")
            first_s = clock.time(cached)
            say("timing warm starts")
            warm_s = []
            for round_number in range(repeat):
                warm_s.append(clock.time(cached))
                if round_number and plain_s[0] < _REPEAT_BELOW_S:
                    plain_s.append(clock.time(plain))
        finally:
            if not engine.info(store).local:
                subprocess.run([*ours, "cache", "rm", name], env=clock.env, capture_output=True)
    return Timings(statistics.median(plain_s), first_s, statistics.median(warm_s))


class _Clock(NamedTuple):
    folder: str
    env: Mapping[str, str]

    def time(self, command: Sequence[str]) -> float:
        with open(os.path.join(self.folder, "output"), "w+b") as output:
            started = time.perf_counter()
            status = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=self.env
            )
            elapsed_s = time.perf_counter() - started
            if status:
                output.seek(max(0, output.seek(0, os.SEEK_END) - 500))
                last_words = output.read().decode(errors="replace").strip().splitlines()[-3:]
                said = " / ".join(last_words) or "no output"
                raise WarmcontainerError(
                    f"the workload exited with status {status}: {said}",
                    fix="give a command that starts up and then exits with 0",
                )
        return elapsed_s
