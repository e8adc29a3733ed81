"""A timeline as bars, as JSON, and as a trace that Perfetto opens."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from warmcontainer.text.printable import printable
from warmcontainer.timeline.activities import SKIPPED_BY_A_SNAPSHOT, UNATTRIBUTED, cure_for
from warmcontainer.timeline.attribute import Span
from warmcontainer.timeline.observe import Observation

_WIDTH = 40
_RESTORE_S = 3


class PhaseTotal(NamedTuple):
    """All the spans of one name."""

    name: str
    spans: list[Span]
    cure: str

    @property
    def seconds(self) -> float:
        return sum(span.end_s - span.start_s for span in self.spans)


def totals(spans: Sequence[Span], seen: Observation) -> list[PhaseTotal]:
    """Return the phases in the order in which they first appear."""
    found: dict[str, PhaseTotal] = {}
    for span in spans:
        cure = cure_for(span.activity, seen.planned.plan, seen.compiled_modules, seen.has_entries)
        phase = found.setdefault(span.activity.name, PhaseTotal(span.activity.name, [], cure))
        phase.spans.append(span)
        if cure != span.activity.cure:  # This one is particular to the plan, and says more.
            found[phase.name] = phase._replace(cure=cure)
    return _with_snapshot_advice(list(found.values()), seen)


def _with_snapshot_advice(phases: list[PhaseTotal], seen: Observation) -> list[PhaseTotal]:
    """Name a snapshot beside the phases that no cache removes, if they outlast a restore."""
    names = {activity.name for activity in SKIPPED_BY_A_SNAPSHOT}
    if seen.evidence.ready_s is not None:  # A server's start is skipped, whatever it does.
        names.add(UNATTRIBUTED.name)
    if sum(phase.seconds for phase in phases if phase.name in names) < _RESTORE_S:
        return phases
    advice = "`warmcontainer snapshot` skips it"
    return [p._replace(cure=f"{p.cure}; {advice}") if p.name in names else p for p in phases]


def as_text(phases: Sequence[PhaseTotal], seen: Observation, block: str) -> Iterator[str]:
    """Yield a bar for each phase on one time axis, then the cures, then the stray folders."""
    total_s = sum(phase.seconds for phase in phases)
    goal = "its exit" if seen.evidence.ready_s is None else "its first answer"
    yield f"{total_s:.1f} s to {'its failure' if seen.failure else goal}"
    width = max(len(phase.name) for phase in phases)
    for phase in phases:
        share = phase.seconds / total_s
        drawn = _bar(phase, total_s, block)
        yield f"{phase.name:<{width}} |{drawn}| {phase.seconds:6.1f} s {share:4.0%}"
    yield "\nWhat would remove each:"
    for phase in sorted(phases, key=lambda phase: -phase.seconds):
        yield printable(f"{phase.name:<{width}}  {phase.cure}")
    if seen.strays:
        yield "\nCompiled outside every cache:"
    for stray in seen.strays:
        yield printable(f"{stray.folder}: {stray.cure}")
        if stray.config:
            yield printable(f"  in warmcontainer.yaml: {stray.config}")


def _bar(phase: PhaseTotal, total_s: float, block: str) -> str:
    """Fill each column of which the phase has a good share, and at least its fullest one."""
    column_s = total_s / _WIDTH
    filled_s = [
        sum(
            max(0, min(span.end_s, (column + 1) * column_s) - max(span.start_s, column * column_s))
            for span in phase.spans
        )
        for column in range(_WIDTH)
    ]
    least_s = min(max(filled_s), 0.4 * column_s)
    return "".join(block if seconds and seconds >= least_s else " " for seconds in filled_s)


def as_json(phases: Sequence[PhaseTotal], seen: Observation) -> dict[str, Any]:
    return {
        "seconds": sum(phase.seconds for phase in phases),
        "phases": [{"name": p.name, "seconds": p.seconds, "cure": p.cure} for p in phases],
        "outside": [stray._asdict() for stray in seen.strays],
        "status": seen.failure.status if seen.failure else 0,
    }


def as_trace(spans: Sequence[Span], seen: Observation) -> dict[str, Any]:
    """Return Chrome's trace events: the phases, each line of output, and the cores in use."""
    evidence = seen.evidence

    def event(name: str, kind: str, at_s: float, track: int, **more: Any) -> dict[str, Any]:
        return {"name": name, "ph": kind, "ts": round(at_s * 1e6), "pid": 1, "tid": track, **more}

    events = [
        event("thread_name", "M", 0, track, args={"name": name})
        for track, name in ((1, "phases"), (2, "output"))
    ]
    for span in spans:
        length_us = round(span.end_s * 1e6) - round(span.start_s * 1e6)
        events.append(event(span.activity.name, "X", span.start_s, 1, dur=length_us))
    for at_s, text in evidence.lines:
        events.append(event(text[:200], "i", evidence.preparing_s + at_s, 2, s="t"))
    for before, sample in zip(evidence.samples, evidence.samples[1:], strict=False):
        cores = max(0, sample.cpu_s - before.cpu_s) / (sample.at_s - before.at_s)
        at_s = evidence.preparing_s + before.at_s
        events.append(event("cores", "C", at_s, 1, args={"busy": round(cores, 2)}))
    return {"traceEvents": events, "displayTimeUnit": "ms"}
