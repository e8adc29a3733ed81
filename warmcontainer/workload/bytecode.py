"""Fill the bytecode cache, with the image's own Python."""

import os

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.planner import places
from warmcontainer.planner.kinds import BYTECODE
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.store_facts import HOOK_RECORD
from warmcontainer.system import resources
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.templates import Templates
from warmcontainer.workload.runner import Workload, run_workload


def fill(planned: Planned, args: RunArgs, say: Reporter) -> None:
    """Compile the bytecode that the image lacks, if that is not done yet.

    The cache must be held.
    """
    setup, facts, cache = planned.setup, planned.facts, planned.cache
    part = places.bytecode_part(facts)
    looked_path = os.path.join(cache.part_path(part), "nothing-lacking")
    is_wanted = (
        BYTECODE in setup.settings.selected_kinds() and planned.storage.is_on_host and facts.python
    )
    is_done = facts.bytecode_hook or BYTECODE.path in facts.shipped or os.path.exists(looked_path)
    if not is_wanted or is_done or facts.store_problem:
        return
    cache.prepare(part)
    templates, jobs = Templates(), setup.settings.jobs or resources.usable_cores()
    command = ["-B", "-c", templates.read("bytecode.py"), BYTECODE.path]
    command += [templates.read("bytecode_hook.py"), str(jobs)]
    # Without the user's mounts and variables, it can compile only what the image holds.
    flags = [flag for flag in args.flags if flag.name in ("--user", "--platform")]
    line = args.with_flags([*flags, Flag("--network", "none")]).with_command(command, "python3")
    added = Mount(BYTECODE.path, cache.data_path(part)).docker_flags(selinux=planned.info.selinux)
    if failure := run_workload(setup, Workload(line, added, shows_output=False)).failure:
        say.warn(f"compiling Python's bytecode {failure}")
    elif os.path.exists(os.path.join(cache.data_path(part), HOOK_RECORD)):
        say("compiled the bytecode that the image lacks")
    else:
        open(looked_path, "w").close()
