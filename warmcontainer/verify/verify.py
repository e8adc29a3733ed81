"""`warmcontainer verify`: prove that a workload compiles nothing."""

from typing import NamedTuple

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.engine.cache_users import OtherUse
from warmcontainer.planner import places, strays
from warmcontainer.planner.driver_settings import disabling_setting
from warmcontainer.planner.kinds import BYTECODE, CUDA
from warmcontainer.planner.plan import NO_JIT
from warmcontainer.planner.records import Slot
from warmcontainer.planner.strays import Stray
from warmcontainer.planner.warmth import nearest_miss
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.ready_cache import Prepared, report
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import FILLS
from warmcontainer.system import trace
from warmcontainer.text.enums import TextEnum
from warmcontainer.text.reporter import Reporter
from warmcontainer.verify.watched_caches import WatchedCaches, watching
from warmcontainer.workload import bytecode
from warmcontainer.workload.runner import Result, Workload, run_workload, started
from warmcontainer.workload.server import server_for

_MAYBE_ANOTHERS = (
    "another container or command used the cache meanwhile, so the new entries may not be this "
    "workload's; verify again once that one is idle. If they are: "
)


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


class _Findings(NamedTuple):
    """What the workload did with the JIT off."""

    result: Result
    missed: set[str]
    """The kinds that gained entries, unless those are known to be another container's."""
    in_doubt: set[str]
    """Those of them whose entries may be another container's."""
    strays: list[Stray]
    compiled_modules: int


def verify(setup: Setup, args: RunArgs, say: Reporter) -> Verification:
    """Run the workload with the driver's JIT off, and report whatever it compiled, anywhere."""
    planned = plan_for_args(setup.open(), args)
    report(planned, say)
    workload = Workload(args, (), server_for(setup, args, planned.facts))
    with Prepared(planned) as prepared:
        planned, slots = prepared.planned, prepared.planned.plan.slots
        bytecode.fill(planned, say)  # What earlier runs have missed is not this one's doing.
        filled = tuple(planned.cache.filled_kinds(slots))
        reasons = {slot.kind.name: _reason(planned, slot, filled) for slot in slots}
        result, missed, in_doubt, outside, modules = _run_watched(planned, workload, say)
        if modules:
            missed.add(BYTECODE.name)
            reasons[BYTECODE.name] = f"it lacked {modules:,} modules, which it has now"
        was_refused, fails_anyway = result.was_refused_jit, False
        if result.failure and not was_refused:
            say(f"the workload {result.failure}; running it with the JIT on, to tell why")
            was_refused = _needs_jit(planned, workload)
            fails_anyway = not was_refused
    setting = disabling_setting(planned.facts.env)
    if was_refused or (setting and not filled and not fails_anyway):
        missed.add(CUDA.name)
        in_doubt.discard(CUDA.name)  # This miss does not rest on a new entry.
    if setting or CUDA.name not in reasons:
        unkept = next(iter(planned.plan.warnings), "it is in your own mount, which lacks an entry")
        reasons[CUDA.name] = f"it is disabled by {setting}" if setting else unkept
    reasons |= {kind: _MAYBE_ANOTHERS + reasons[kind] for kind in in_doubt}
    misses = [Miss(kind, reasons.get(kind) or _unkept(planned, kind)) for kind in sorted(missed)]
    misses += [_miss_of(stray) for stray in outside if stray.name not in missed]
    verdict = VerifyVerdict.MISS if misses else VerifyVerdict.WARM
    if fails_anyway:
        verdict = VerifyVerdict.WORKLOAD_FAILED
    return Verification(verdict, result.status, tuple(misses), filled)


def _run_watched(planned: Planned, workload: Workload, say: Reporter) -> _Findings:
    """Run the workload with the JIT off, and find what it has compiled."""
    planned.cache.log(FILLS)
    other_use = OtherUse(planned.setup.engine, planned.cache)
    with watching(planned, "verify") as caches:
        watched = _without_jit(workload, caches)._replace(keeps_container=True)
        with started(planned.setup, watched) as running:
            result = running.finish()
            outside = caches.strays(running.container_id(stopped_too=True))
        examples = {entry.kind: entry.path for entry in caches.new_entries()}
        folders = [stray.folder for stray in outside]
        trace.event("compiled", examples=examples, outside=folders, refused=result.was_refused_jit)
        modules = bytecode.fill(planned, say, own=caches.missed_modules)
        missed, in_doubt = set(examples), set[str]()
        if shared := caches.shared_meanwhile(missed, other_use):
            say("something else used the cache meanwhile; running the workload again, on a copy")
            own = _compiled_alone(planned, workload, caches.copy_as_before(shared), result.status)
            if own is None:
                in_doubt = shared
            else:
                missed -= shared - own
                # The copy lacks a lost entry, which may be all that the workload has compiled.
                in_doubt = caches.with_lost_entries(shared & own)
    return _Findings(result, missed, in_doubt, outside, modules)


def _compiled_alone(
    planned: Planned, workload: Workload, copies: dict[str, str], first_status: int
) -> set[str] | None:
    """Run the workload on copies of some kinds, and return the kinds that it compiled.

    None if that shows nothing: there are no copies, or it did not end as it did at first.
    """
    if not copies:
        return None
    with watching(planned, "verify", copies) as caches:
        again = _without_jit(workload, caches)._replace(shows_output=False)
        if run_workload(planned.setup, again).status != first_status:
            return None
        return {entry.kind for entry in caches.new_entries()}


def _without_jit(workload: Workload, caches: WatchedCaches) -> Workload:
    variables = [f"--env={name}={value}" for name, value in NO_JIT.items()]
    return workload._replace(added=[*caches.docker_flags(), *variables])


def _miss_of(stray: Stray) -> Miss:
    config = f"; this line of warmcontainer.yaml keeps it: {stray.config}" if stray.config else ""
    return Miss(stray.name, stray.cure + config)


def _unkept(planned: Planned, kind: str) -> str:
    """Return why a kind that is not in our folders has compiled."""
    if any(row.kind == kind and row.reason == places.BY_HAND for row in planned.plan.left_out):
        return "it is in your own mount, which lacked an entry"
    return strays.why_not_kept(kind, planned.plan)


def _needs_jit(planned: Planned, workload: Workload) -> bool:
    """Run a workload that failed again, with the JIT on. Return whether that was what it lacked.

    The first new entry settles it, so a cold cache does not cost the whole compile.
    """
    seen_compiling = False
    with watching(planned, "verify") as caches:

        def has_compiled() -> bool:
            # Once we stop the workload for an entry, it counts even if it is gone by the next look.
            nonlocal seen_compiling
            seen_compiling = seen_compiling or bool(caches.new_entries(CUDA.name))
            return seen_compiling

        flags = [*caches.docker_flags(), *(f"--env={name}=0" for name in NO_JIT)]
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
