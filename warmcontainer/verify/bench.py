"""`warmcontainer bench`: time plain Docker, a first start and a warm start of one workload."""

import glob
import os
import re
import statistics
import subprocess
import time
from typing import NamedTuple

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.engine.image_files import files_of
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import WarmcontainerError, WorkloadFailed
from warmcontainer.housekeeping import starts
from warmcontainer.planner import places
from warmcontainer.planner.container import is_within
from warmcontainer.planner.kinds import KINDS
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.ready_cache import report
from warmcontainer.prepare.setup import Setup
from warmcontainer.system import processes, tree
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.runner import Result, Workload, run_workload
from warmcontainer.workload.server import server_for

# A plain start longer than this is measured once: noise is small beside it, and it is costly.
_REPEAT_BELOW_S = 10
_FILL_WITHIN_S = 30
_NOISE_RATIO, _NOISE_S = 1.1, 0.15


class Timings(NamedTuple):
    """The median seconds of each way to start."""

    plain_s: float
    first_s: float
    warm_s: float
    ready_s: tuple[float, ...] = ()
    """For a server, the same three until it was ready. The others then end at its first answer."""
    by_hand: Result | None = None
    """A later start under plain Docker, with a mount at each library's own cache folder."""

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
    plain = Workload(args, (), server_for(setup, args, planned.facts), shows_output=False)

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
            by_hand = _time_by_hand(planned, plain, space.path, repeat, say)
            say("timing a first start")
            firsts, warms = [measure(cached)], []
            _await_bytecode(f"{space.path}/store")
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
    return Timings(plain_s, first_s, warm_s, ready_s if plain.server else (), by_hand)


def _time_by_hand(
    planned: Planned, plain: Workload, workspace: str, repeat: int, say: Reporter
) -> Result | None:
    """Fill mounts of the libraries' default folders, and return the median of later starts."""
    if not planned.storage.is_on_host:
        return None
    say("timing mounts by hand")
    facts, flags = planned.facts, []
    for number, folder in enumerate(_default_folders(planned)):
        with tree.folder(workspace, f"by-hand/{number}", create=True):
            mount = Mount(facts.real(folder), f"{workspace}/by-hand/{number}")
            flags += mount.docker_flags(selinux=planned.info.selinux)
    workload = plain._replace(added=flags)
    try:
        results = [run_workload(planned.setup, workload).checked() for _ in range(repeat + 1)]
    except WorkloadFailed as failure:
        say.warn(f"with mounts by hand, the workload {failure}")
        return None
    return sorted(results[1:], key=lambda result: result.seconds)[repeat // 2]


def _default_folders(planned: Planned) -> list[str]:
    """Return what a user would mount: `~/.cache` and the like, unless the image has it."""
    facts, folders = planned.facts, []
    with files_of(planned.setup.engine, planned.setup.store, facts.image.id) as files:
        for kind in KINDS:
            place = places.own_path(kind, facts) or places.default_place(kind, facts)
            if not place or kind.opt_in or facts.mount_over(place) or place in facts.shipped:
                continue
            top = re.match(r".*?/\.[^/]+", place)
            folders.append(top[0] if top and not files.exists(top[0]) else place)
    targets = [mount.target for mount in facts.container.mounts]
    return [f for f in dict.fromkeys(folders) if not any(is_within(t, f) for t in targets)]


def _await_bytecode(store_root: str) -> None:
    """Wait for the first start's filler, which would take cores from the warm starts."""
    deadline = time.monotonic() + _FILL_WITHIN_S
    patterns = [f"{glob.escape(store_root)}/{p}" for p in ("caches/*/*/misses/*", "scratch/*")]
    for _ in range(2):  # It takes the misses a moment before it makes its scratch folder.
        while any(map(glob.glob, patterns)) and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(0.2)


def _as_run_flag(flag: Flag) -> Flag:
    """Return a flag such as `--ready` under the name that `run` has for it."""
    return Flag(f"--warm-{flag.name[2:].removeprefix('warm-')}", flag.value)
