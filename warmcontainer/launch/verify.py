"""`warmcontainer verify`: prove that a workload compiles nothing."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.errors import UsageError
from warmcontainer.housekeeping.measure import is_entry
from warmcontainer.planner.driver_settings import disabling_setting
from warmcontainer.planner.kinds import CUDA
from warmcontainer.planner.plan import NO_JIT
from warmcontainer.planner.records import Slot
from warmcontainer.planner.warmth import nearest_miss
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.ready_cache import Prepared, report
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import FILLS
from warmcontainer.system import tree
from warmcontainer.text.enums import TextEnum
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.runner import Workload, run_workload
from warmcontainer.workload.server import server_for

_REBUILT = (".o", ".so", ".cubin")

_Snapshot = set[tuple[str, str, int, int]]


class VerifyVerdict(TextEnum):
    """What `verify` concludes."""

    WARM = "warm"
    MISS = "miss"
    WORKLOAD_FAILED = "workload-failed"


class Miss(NamedTuple):
    """A kind that compiled, and why its cache did not serve."""

    kind: str
    reason: str


class Verification(NamedTuple):
    """The verdict, and what it rests on."""

    verdict: VerifyVerdict
    status: int
    """The workload's exit status with the driver's JIT disabled."""
    misses: tuple[Miss, ...]
    filled: tuple[str, ...]
    """The kinds that held entries beforehand."""


def verify(setup: Setup, args: RunArgs, say: Reporter) -> Verification:
    """Run the workload with the driver's JIT off, and report each cache that gained an entry."""
    planned = plan_for_args(setup.open(), args)
    if not planned.storage.is_on_host:
        raise UsageError(
            "verify watches the cache's folders, and cannot see those of a remote engine",
            fix="run it on the engine's host, or use `run --warm-strict`",
        )
    report(planned, say)
    workload = Workload(args, (), server_for(setup, args, planned.facts.image))
    with Prepared(planned) as prepared:
        planned, slots = prepared.planned, prepared.planned.plan.slots
        planned.cache.log(FILLS)
        filled = tuple(planned.cache.filled_kinds(slots))
        reasons = {slot.kind.name: _reason(planned, slot, filled) for slot in slots}
        before = _snapshot(planned, slots)
        flags = [*planned.docker_flags(), *(f"--env={k}={v}" for k, v in NO_JIT.items())]
        outcome = run_workload(setup, workload._replace(added=flags))
        status, problem, was_refused = outcome.status, outcome.failure, outcome.was_refused_jit
        missed = {kind for kind, *_ in _snapshot(planned, slots) - before}
        fails_anyway = False
        if status and not was_refused:
            say(f"the workload {problem}; running it with the JIT on, to tell why")
            was_refused = _needs_jit(planned, workload)
            fails_anyway = not was_refused
    setting = disabling_setting(planned.facts.env)
    if was_refused or (setting and not filled and not fails_anyway):
        missed.add(CUDA.name)
    if setting or CUDA.name not in reasons:
        unkept = next(iter(planned.plan.warnings), "it is in your own mount, which lacks an entry")
        reasons[CUDA.name] = f"it is disabled by {setting}" if setting else unkept
    misses = tuple(Miss(kind, reasons[kind]) for kind in sorted(missed))
    verdict = VerifyVerdict.MISS if misses else VerifyVerdict.WARM
    if fails_anyway:
        verdict = VerifyVerdict.WORKLOAD_FAILED
    return Verification(verdict, status, misses, filled)


def _needs_jit(planned: Planned, workload: Workload) -> bool:
    """Run a workload that failed again, with the JIT on. Return whether the JIT was what it lacked.

    The first new entry settles it, so a cold cache does not cost the whole compile.
    """
    driver = [slot for slot in planned.plan.slots if slot.kind == CUDA]
    before = _snapshot(planned, driver)
    added: _Snapshot = set()

    def has_compiled() -> bool:
        # Once we stop the workload for an entry, it counts even if it is gone by the next look.
        added.update(_snapshot(planned, driver) - before)
        return bool(added)

    flags = [*planned.docker_flags(), *(f"--env={name}=0" for name in NO_JIT)]
    workload = workload._replace(added=flags, shows_output=False, stop_when=has_compiled)
    return run_workload(planned.setup, workload).status == 0 or has_compiled()


def _reason(planned: Planned, slot: Slot, filled: tuple[str, ...]) -> str:
    """Return why the slot's cache would miss, should it turn out to."""
    if slot.kind.name in filled:
        return (
            "it holds entries, but not all that this workload needs: the code, inputs or "
            "environment differ from the runs that filled it, or entries were evicted"
        )
    cache = planned.cache
    others = [
        part
        for part in filter(None, cache.parts().values())
        if part.scope == slot.part.scope
        and part != slot.part
        and cache.is_filled(part, slot.subfolder)
    ]
    miss = nearest_miss([slot.part], others)
    return miss.detail if miss else "it was empty; fill it with `warmcontainer warm`"


def _snapshot(planned: Planned, slots: Iterable[Slot]) -> _Snapshot:
    """Return the kind, path, size and time of each entry in these slots."""

    def take() -> _Snapshot:
        found = set()
        for slot in slots:
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                tree.folder(planned.cache.data_path(slot.part), slot.subfolder) as fd,
            ):
                for file in tree.walk(fd, tree.stop_if_shut_out):
                    if is_entry(slot.part, file):
                        # Frameworks rewrite small records on a hit, but never their build outputs.
                        mtime = file.status.st_mtime_ns if file.path.endswith(_REBUILT) else 0
                        found.add((slot.kind.name, file.path, file.status.st_size, mtime))
        return found

    return reclaiming(planned.setup.engine, planned.setup.store, planned.cache.path, take)
