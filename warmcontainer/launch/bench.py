"""`warmcontainer bench`: time plain Docker, a first start and a warm start of one workload."""

import os
import statistics
import subprocess
from typing import NamedTuple

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import WarmcontainerError, WorkloadFailed
from warmcontainer.housekeeping import starts
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.ready_cache import report
from warmcontainer.prepare.setup import Setup
from warmcontainer.system import processes
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.runner import Result, Workload, run_workload
from warmcontainer.workload.server import server_for

# A plain start longer than this is measured once: noise is small beside it, and it is costly.
_REPEAT_BELOW_S = 10
_NOISE_RATIO, _NOISE_S = 1.1, 0.15


class Timings(NamedTuple):
    """The median seconds of each way to start."""

    plain_s: float
    first_s: float
    warm_s: float
    ready_s: tuple[float, ...] = ()
    """For a server, the same three until it was ready. The others then end at its first answer."""

    @property
    def helps(self) -> bool:
        """Whether a warm start is faster by more than noise."""
        return self.plain_s > max(self.warm_s * _NOISE_RATIO, self.warm_s + _NOISE_S)


def bench(setup: Setup, args: RunArgs, repeat: int, say: Reporter) -> Timings:
    """Time plain, first and warm starts.

    Whole commands are timed, as a user would type them, on a store of their own.
    """
    setup.open()
    store, engine = setup.store, setup.engine
    planned = plan_for_args(setup, args)
    report(planned, say)
    plain = Workload(args, (), server_for(setup, args, planned.facts.image), shows_output=False)

    def measure(workload: Workload) -> Result:
        try:
            return run_workload(setup, workload).checked()
        except WorkloadFailed as failure:
            fix = "give a command that starts up and then exits with 0, or --ready for a server"
            raise WarmcontainerError(f"the workload {failure}", fix=fix) from failure

    with scratch(store, engine) as space:
        # On a remote engine the name is what keeps these volumes apart from the user's.
        name = f"bench-{os.path.basename(space.path)}"
        own = map(_as_run_flag, args.own)
        words = [word for flag in own for word in flag.words()]
        words += [f"--warm-name={name}", "--warm-from=", "--warm-push=", "--warm-strict=false"]
        ours = processes.python_command("warmcontainer.__main__", "main")
        env = {**os.environ, "WARMCONTAINER_HOME": f"{space.path}/store"}
        cached = plain._replace(program=[*ours, "run", *words], env=env)
        try:
            say("timing plain docker run")
            plains = [measure(plain)]
            say("timing a first start")
            firsts, warms = [measure(cached)], []
            say("timing warm starts")
            for round_number in range(repeat):
                warms.append(measure(cached))
                if round_number and plains[0].seconds < _REPEAT_BELOW_S:
                    plains.append(measure(plain))
        finally:
            if not planned.storage.is_on_host:
                subprocess.run([*ours, "cache", "rm", name], env=env, capture_output=True)
    groups = (plains, firsts, warms)
    plain_s, first_s, warm_s = (statistics.median(o.seconds for o in group) for group in groups)
    ready_s = tuple(statistics.median(o.ready_s or 0 for o in group) for group in groups)
    starts.note_bench(store, planned.plan.name, plain_s, warm_s)
    return Timings(plain_s, first_s, warm_s, ready_s if plain.server else ())


def _as_run_flag(flag: Flag) -> Flag:
    """Return a flag such as `--ready` under the name that `run` has for it."""
    return Flag(f"--warm-{flag.name[2:].removeprefix('warm-')}", flag.value)
