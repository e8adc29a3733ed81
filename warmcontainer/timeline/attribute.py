"""Divide a start's time between its phases, by the evidence. Each moment goes to exactly one."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.doctor.log_marks import PhaseMarks
from warmcontainer.doctor.log_times import printed_seconds
from warmcontainer.timeline import activities
from warmcontainer.timeline.activities import Activity
from warmcontainer.timeline.evidence import Evidence

_STEP_S = 0.01
_BUSY_CORES = 0.5


class Span(NamedTuple):
    """A stretch of time, and what was going on in it."""

    activity: Activity
    start_s: float
    end_s: float


def attribute(evidence: Evidence) -> list[Span]:
    """Return spans in order, with no gap and no overlap. Times count from our own start.

    Where two signs cover one moment, the more direct one counts.
    """
    steps: list[Activity | None] = [None] * max(1, math.ceil(evidence.end_s / _STEP_S))

    def claim(span: Span) -> None:
        first, last = (max(0, round(at_s / _STEP_S)) for at_s in (span.start_s, span.end_s))
        steps[first:last] = [known or span.activity for known in steps[first:last]]

    for span in itertools.chain(_from_processes(evidence), _from_log(evidence)):
        claim(span)
    for start_s, end_s in evidence.imports:
        claim(Span(activities.IMPORTS, start_s, end_s))
    claim(Span(activities.ENGINE, 0, _first_sign_s(evidence)))
    is_busy = _busy_steps(evidence, len(steps))
    for entry in evidence.entries:
        # The work on an entry is the unexplained computing that leads up to it.
        step = min(len(steps), math.floor(entry.at_s / _STEP_S)) - 1
        while step >= 0 and steps[step] is None and is_busy[step]:
            steps[step] = activities.compiling(entry.kind)
            step -= 1
    if evidence.ready_s is not None:
        claim(Span(activities.REQUEST, evidence.ready_s, math.ceil(evidence.end_s)))
    return list(_joined(steps, evidence))


def _first_sign_s(evidence: Evidence) -> float:
    """Return when the container was first seen to run."""
    signs = [sample.at_s for sample in evidence.samples[:1]] + [at for at, _ in evidence.lines[:1]]
    return min([*signs, evidence.end_s])


def _from_processes(evidence: Evidence) -> Iterator[Span]:
    """Yield the waits for the driver, and the runs of compilers, named by the next entry."""
    times = [entry.at_s for entry in evidence.entries]
    for before, sample in itertools.pairwise(evidence.samples):
        if sample.awaits_driver:
            yield Span(activities.DRIVER_JIT, before.at_s, sample.at_s)
        elif sample.runs_compiler:
            position = bisect.bisect_left(times, sample.at_s)
            kind = evidence.entries[position].kind if position < len(times) else ""
            yield Span(activities.compiling(kind), before.at_s, sample.at_s)


def _from_log(evidence: Evidence) -> Iterator[Span]:
    """Yield the phases that known messages mark. A phase that is only likely does not count."""
    times = [at_s for at_s, _ in evidence.lines]
    marks = PhaseMarks([text for _, text in evidence.lines])
    for index, at_s in enumerate(times):
        finding = marks.cause(index - 1, index) if index else None
        if index in marks.ends and (seconds := printed_seconds(evidence.lines[index][1])):
            finding, start_s = marks.ends[index].finding, at_s - seconds
        else:
            start_s = times[index - 1]
        if finding and (activity := activities.BY_FINDING.get(finding.code)):
            yield Span(activity, start_s, at_s)


def _busy_steps(evidence: Evidence, count: int) -> list[bool]:
    """Return for each step whether the container was computing then, or just before."""
    is_busy = [False] * count
    for before, sample in itertools.pairwise(evidence.samples):
        length_s = sample.at_s - before.at_s
        if sample.cpu_s - before.cpu_s > _BUSY_CORES * length_s:
            # An entry is written as the work ends, in a sample that is only partly busy.
            first, last = (round(at_s / _STEP_S) for at_s in (before.at_s, sample.at_s + length_s))
            is_busy[first:last] = [True] * len(is_busy[first:last])
    return is_busy


def _joined(steps: list[Activity | None], evidence: Evidence) -> Iterator[Span]:
    """Yield our own time before the launch, and then a span for each run of equal steps."""
    start_s, end_s = evidence.preparing_s, evidence.preparing_s + evidence.end_s
    yield Span(activities.PREPARING, 0, start_s)
    for activity, run in itertools.groupby(steps):
        until_s = min(end_s, start_s + len(list(run)) * _STEP_S)
        yield Span(activity or activities.UNATTRIBUTED, start_s, until_s)
        start_s = until_s
