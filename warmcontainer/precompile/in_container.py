"""Precompile inside the user's image, where this host cannot: templates/precompile.py does it."""

import contextlib
import json
from collections.abc import Sequence

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.cuda.library_choice import likely_libraries
from warmcontainer.planner.facts import Facts
from warmcontainer.precompile.schedule import FIRST_LAZY_PTX
from warmcontainer.prepare.planned import Planned
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.templates import Templates
from warmcontainer.workload import profiles
from warmcontainer.workload.built_in import programs_in
from warmcontainer.workload.runner import Workload, run_workload

USUAL_LIBRARIES = (
    *("libcublas*.so*", "libcudnn*.so*", "libcurand.so*", "libtensorflow*.so*"),
    *("_pywrap_tensorflow*.so", "libmxnet.so", "libTHC*.so*", "libtorch*.so"),
)
"""What the script looks for in an image that was not scanned."""
NO_PYTHON = "the image has no Python to compile with inside the container"


class NotPrecompiled(Exception):
    """Nothing could be compiled inside the container. The text says why."""


def eager_libraries(inventory: Inventory, facts: Facts) -> list[str]:
    """Return the paths of the likely libraries that compile all their modules when they load."""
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
    """Return the name of a Python among these programs, or nothing.

    None stands for unknown ones.
    """
    return next((p for p in profiles.PLAIN.interpreters if programs is None or p in programs), "")


def precompile(
    planned: Planned, args: RunArgs, libraries: Sequence[str], say: Reporter
) -> tuple[int, int]:
    """Return how many modules were compiled, and how many were cached already."""
    setup, slot = planned.setup, planned.plan.driver_slot
    if not planned.has_gpu or not slot:
        raise NotPrecompiled("give the container its GPU, as with --gpus all, to compile inside it")
    if not (python := python_among(programs_in(setup, planned.facts))):
        raise NotPrecompiled(NO_PYTHON)
    flags = [*args.flags, Flag("--env", "PRECOMPILE_AGAIN=1")]
    if setup.settings.jobs:
        flags.append(Flag("--env", f"JOBS={setup.settings.jobs}"))
    command = ["-c", Templates().read("precompile.py"), slot.path, *libraries]
    say("compiling inside the container")
    line = args.with_flags(flags).with_command(command, python)
    result = run_workload(setup, Workload(line, planned.docker_flags(), shows_output=False))
    if result.failure:
        raise NotPrecompiled(f"the container {result.failure}")
    # The script prints one JSON line. The driver and the engine may print more around it.
    for printed in reversed(result.tail.splitlines()):
        with contextlib.suppress(ValueError):
            match json.loads(printed):
                case {"compiled": int(compiled), "cached": int(cached)}:
                    return compiled, cached
    raise NotPrecompiled("the container did not say what it had compiled")
