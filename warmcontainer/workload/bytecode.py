"""Fill the bytecode cache, with the image's own Python."""

import os

from warmcontainer.planner import staleness
from warmcontainer.planner.keys import part_for
from warmcontainer.planner.kinds import BYTECODE
from warmcontainer.planner.run_args import Flag, RunArgs
from warmcontainer.prepare.plan_container import Planned
from warmcontainer.system import resources
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.templates import Templates
from warmcontainer.workload.runner import Job, run_job

_WHAT_PYTHON_SEES = ("--user", "--volume", "--mount", "--env", "--env-file", "--platform")


def fill(planned: Planned, args: RunArgs, say: Reporter) -> None:
    """The cache must be prepared. It does nothing for an image that ships its bytecode."""
    setup, facts, cache = planned.setup, planned.facts, planned.cache
    marker, mount = staleness.bytecode_marker(facts), staleness.mount_over_packages(facts)
    part = part_for(BYTECODE.scope, facts, named=False)
    looked_path = os.path.join(cache.part_path(part), f"bytecode{marker}")
    is_wanted = BYTECODE in setup.settings.selected_kinds() and not facts.decides(BYTECODE.variable)
    is_due = marker not in facts.bytecode and not os.path.exists(looked_path)
    if not (is_wanted and is_due and planned.info.local and (facts.python or mount)):
        return
    cache.prepare(part, [BYTECODE.name])
    folders = [m.target for m in staleness.mounts_of_code(facts) if m == mount]
    command = ["-B", "-c", Templates().read("bytecode.py"), BYTECODE.path, marker, *folders]
    flags = [flag for flag in args.flags if flag.name in _WHAT_PYTHON_SEES]
    flags += [Flag("--network", "none")]
    flags += [Flag("--env", f"JOBS={setup.settings.jobs or resources.usable_cores()}")]
    added = planned.mount_flags({os.path.dirname(BYTECODE.path): cache.data_path(part)})
    job = Job(args.with_flags(flags).with_command(command, "python3"), added, shows_output=False)
    if problem := run_job(setup, job, say).problem:
        say.warn(f"compiling Python's bytecode {problem}")
    elif os.path.exists(os.path.join(cache.data_path(part), BYTECODE.name, marker)):
        say("compiled the bytecode that the image lacks")
    else:
        open(looked_path, "w").close()
