"""`warmcontainer warm`: fill a cache ahead of time."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.config.warm_up_command import WarmUp
from warmcontainer.cuda import toolkit
from warmcontainer.cuda.inventory import Inventory, Library
from warmcontainer.cuda.library_choice import likely_libraries
from warmcontainer.errors import UsageError, WarmcontainerError, WorkloadFailed
from warmcontainer.planner.driver_settings import disabling_setting
from warmcontainer.precompile import in_container, schedule
from warmcontainer.precompile.host_pool import DriverUnusable
from warmcontainer.precompile.obstacle import obstacle as precompiling_obstacle
from warmcontainer.precompile.precompiler import CompileTarget, Failure, Progress, precompiler
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.ready_cache import Prepared, report
from warmcontainer.prepare.setup import Setup
from warmcontainer.scan.image_scan import scan_image
from warmcontainer.start.before_start import record_image
from warmcontainer.store.cache_folder import FILLS, CacheFolder
from warmcontainer.store.ledger import LedgerState
from warmcontainer.store.root import Store
from warmcontainer.system.small_files import read_json
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_duration, format_size
from warmcontainer.warming.private_container import run_privately
from warmcontainer.workload import bytecode, warm_up
from warmcontainer.workload.server import server_for

RECENT_S = 30 * 86400


Watch = Callable[[Progress], None]


class WarmOptions(NamedTuple):
    """The options of `warm` that are no settings."""

    libraries: tuple[str, ...] = ()
    all_libraries: bool = False
    program: str = ""
    """What the container will execute, where the arguments do not say."""
    skips_lazy: bool = False
    """Whether to leave the lazily loaded libraries to the warm-up."""


class WarmResult(NamedTuple):
    """What `warm` did."""

    planned: Planned
    compiled: int = 0
    cached: int = 0
    failures: tuple[Failure, ...] = ()
    not_precompiled: str = ""
    """Why precompiling was left out."""
    ran_warm_up: bool = False


def warm(
    setup: Setup, args: RunArgs, options: WarmOptions, say: Reporter, watch: Watch
) -> WarmResult:
    """Precompile, then run the warm-up: `--warm-up`, else the command, else the configured one."""
    planned = plan_for_args(setup.open(), args)
    report(planned, say)
    by_flag = any(flag.name == "--warm-up" for flag in args.own)
    workload = (
        WarmUp(args.command) if args.command and not by_flag else warm_up.chosen(planned, say)
    )
    # A known server's image alone is only precompiled, since its line names no model.
    if server_for(setup, args, planned.facts) and (setup.settings.ready or setup.settings.requests):
        workload = workload or WarmUp(())
    with Prepared(planned) as prepared:
        planned = prepared.planned
        record_image(planned)
        planned.cache.log(FILLS)
        _fill_bytecode(planned, say, takes_all=workload is None)
        # A warm-up with the GPU shows which of the lazily loaded modules are needed.
        options = options._replace(skips_lazy=workload is not None and planned.has_gpu)
        try:
            result = _precompile(planned, args, options, say, watch)
        except DriverUnusable as error:
            result = WarmResult(planned, not_precompiled=error.problem)
        if result.not_precompiled:
            say(f"did not precompile: {result.not_precompiled}")
        if workload is None:
            return result
        if planned.facts.machine.gpus and not planned.has_gpu:
            say.warn("the warm-up has no GPU; add your usual options, such as --gpus all")
        say("running the warm-up")
        try:
            warm_up.run_now(planned, workload, partial(run_privately, warm_up.cli_runner(args)))
        except WorkloadFailed as failure:
            fix = "see its output above; what was compiled so far is kept"
            raise WarmcontainerError(f"the warm-up {failure}", fix=fix) from failure
        finally:
            _fill_bytecode(planned, say)
    return result._replace(ran_warm_up=True)


def _fill_bytecode(planned: Planned, say: Reporter, *, takes_all: bool = False) -> None:
    if count := bytecode.fill(planned, say, takes_all=takes_all):
        say(f"compiled the bytecode of {count:,} modules")


def _precompile(
    planned: Planned, args: RunArgs, options: WarmOptions, say: Reporter, watch: Watch
) -> WarmResult:
    """Compile the image's modules: on this host if that works, or else inside the container."""
    facts, slot, machine = planned.facts, planned.plan.driver_slot, planned.facts.machine

    def inside(why: str, libraries: Sequence[str]) -> WarmResult:
        try:
            return WarmResult(planned, *in_container.precompile(planned, args, libraries, say))
        except in_container.NotPrecompiled as error:
            return WarmResult(planned, not_precompiled=f"{why}; {error}")

    reason = precompiling_obstacle(planned)
    if slot and not planned.storage.is_on_host and not disabling_setting(facts.env):
        named = [word if word.startswith("/") else f"*{word}*" for word in options.libraries]
        every = ["*.so*"] if options.all_libraries else []
        return inside(reason, named or every or in_container.USUAL_LIBRARIES)
    if reason or not slot:
        return WarmResult(planned, not_precompiled=reason)
    inventory = scan_image(planned.setup.engine, planned.setup.store, facts.image.id)
    for path, reason in inventory.unreadable:
        say.warn(f"could not read {path}: {reason}")
    libraries = _choose(planned, inventory, options, say)
    # A line that names no GPU is taken to stand for one with `--gpus`.
    by_toolkit = planned.has_toolkit_gpu or not planned.has_gpu
    compat = toolkit.compat_in_use(inventory, facts.env, machine.driver, by_toolkit)
    if compat and libraries:
        reason = f"the image's own {compat.path} replaces the host's driver"
        return inside(reason, [library.path for library in libraries])
    target = CompileTarget(planned.setup, machine, facts.image.id, planned.cache, slot.part)
    with precompiler(target) as compiler:
        compiler.add(libraries)
        if todo := compiler.unfinished:
            say(
                f"compiling {len(todo)} modules ({format_size(sum(j.ptx_bytes for j in todo))} of "
                f"PTX) for {machine.arch_names} on {compiler.budget.cores} cores, estimated "
                f"{format_duration(compiler.progress().left_s)}"
            )
        while compiler.unfinished:
            compiler.step(0.1)
            watch(compiler.progress())
    if libraries and not options.libraries:
        target.ledger.settle(LedgerState.DONE, compiler.failures)
    return WarmResult(
        planned, len(compiler.compiled), len(compiler.cached), tuple(compiler.failures)
    )


def _choose(
    planned: Planned, inventory: Inventory, options: WarmOptions, say: Reporter
) -> list[Library]:
    """Return the libraries to precompile: the named ones, all, or those that the command loads."""
    facts, archs = planned.facts, planned.facts.machine.archs
    every = schedule.needing_jit(inventory.libraries, archs)
    if options.libraries:
        for pattern in options.libraries:
            if not schedule.named(inventory.libraries, pattern):
                raise UsageError(
                    f"no CUDA library in the image matches {pattern!r}",
                    fix=f"see `warmcontainer doctor {facts.container.image}` for their names",
                )
        return [lib for lib in every if any(schedule.named([lib], p) for p in options.libraries)]
    if options.all_libraries:
        return every
    if options.skips_lazy:
        every = [lib for lib in every if schedule.loads_eagerly(lib, archs, facts.env)]
    if not every:
        return every
    words = (*facts.argv, options.program, planned.setup.settings.warm_up)
    likely = likely_libraries(inventory, words, facts.env, facts.workdir)
    if not likely:
        say("cannot tell which libraries the command loads, so taking all; --library chooses")
        return every
    chosen = [library for library in every if library in likely]
    if len(chosen) < len(every):
        left_out = len(every) - len(chosen)
        say(f"leaving out {left_out} not seen to be loaded; --all-libraries adds them")
    return chosen


def recent(store: Store, options: RunArgs) -> Iterator[tuple[RunArgs, str]]:
    """Yield, for each recently used image, the arguments that warm it and the program it ran."""
    for cache in CacheFolder.all_in(store):
        for name in sorted(os.listdir(cache.path)):
            path = os.path.join(cache.path, name)
            with contextlib.suppress(OSError, TypeError, KeyError):
                if name.startswith("used-") and time.time() - os.stat(path).st_mtime < RECENT_S:
                    record = read_json(path)
                    user = [Flag("--user", record["user"])] if record["user"] else []
                    flags = [*user, Flag("--pull", "never"), *options.flags]
                    own = (Flag("--warm-name", record["name"]), *options.own)
                    args = options.with_flags(flags)._replace(operands=(record["image"],), own=own)
                    yield args, record["program"]
