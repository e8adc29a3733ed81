"""Precompile inside the user's image, where this host cannot: templates/precompile.py does it."""

import re
from collections.abc import Sequence

from warmcontainer.cuda.inventory import Inventory
from warmcontainer.cuda.library_choice import likely_libraries
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.run_args import Flag, RunArgs
from warmcontainer.precompile.schedule import FIRST_LAZY_PTX
from warmcontainer.prepare.plan_container import Planned
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.templates import Templates
from warmcontainer.workload import profiles
from warmcontainer.workload.built_in import programs_in
from warmcontainer.workload.runner import Job, run_job

USUAL_LIBRARIES = (
    *("libcublas*.so*", "libcudnn*.so*", "libcurand.so*", "libtensorflow*.so*"),
    *("_pywrap_tensorflow*.so", "libmxnet.so", "libTHC*.so*", "libtorch*.so"),
)
"""What the script looks for in an image that was not scanned."""
NO_PYTHON = "the image has no Python to compile with inside the container"


def eager_libraries(inventory: Inventory, facts: Facts) -> list[str]:
    """Those that compile all of themselves when they load, on whichever GPU lacks their code."""
    likely = likely_libraries(inventory, facts.argv, facts.env, facts.workdir)
    return [
        library.path
        for library in likely or inventory.libraries
        if any(
            entry.kind == "ptx" and entry.version < FIRST_LAZY_PTX
            for module in library.modules
            for entry in module.entries
        )
    ]


def python_among(programs: Sequence[str] | None) -> str:
    return next((p for p in profiles.PLAIN.interpreters if programs is None or p in programs), "")


def precompile(
    planned: Planned, args: RunArgs, libraries: Sequence[str], say: Reporter
) -> tuple[int, int, str]:
    """Returns the modules that were compiled and that were cached, or else why none were."""
    setup, slot = planned.setup, planned.plan.driver_slot
    if not planned.has_gpu or not slot:
        return 0, 0, "give the container its GPU, as with --gpus all, to compile inside it"
    if not (python := python_among(programs_in(setup, planned.facts))):
        return 0, 0, NO_PYTHON
    flags = [*args.flags, Flag("--env", "PRECOMPILE_AGAIN=1")]
    if setup.settings.jobs:
        flags.append(Flag("--env", f"JOBS={setup.settings.jobs}"))
    command = ["-c", Templates().read("precompile.py"), slot.path, *libraries]
    say("compiling inside the container")
    line = args.with_flags(flags).with_command(command, python)
    outcome = run_job(setup, Job(line, planned.docker_flags(), shows_output=False), say)
    counts = re.search(r"compiled (\d+) modules on \d+ cores, (\d+) were", outcome.tail)
    if outcome.problem:
        return 0, 0, f"the container {outcome.problem}"
    return (int(counts[1]), int(counts[2]), "") if counts else (0, 0, "")
