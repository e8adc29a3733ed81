"""Tell which phase of a start a silence in its log falls in."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from warmcontainer.doctor.findings import Finding
from warmcontainer.doctor.log_phases import PHASES


class PhaseMarks:
    """The lines of a log at which known phases begin and end."""

    def __init__(self, lines: Sequence[str]) -> None:
        lowered = [line.lower() for line in lines]
        self.lower = "\n".join(lowered)
        self._line_ends = list(itertools.accumulate(len(line) + 1 for line in lowered))
        self.ends = {i: phase for phase in PHASES for i in self._lines_with(phase.ends)}
        self.begins = {
            index: phase
            for phase in PHASES
            for index in self._lines_with(phase.begins)
            if self.ends.get(index) != phase or set(phase.begins) & set(phase.ends)
        }
        self._marks = sorted({*self.begins, *self.ends})

    def cause(self, start: int, end: int) -> Finding | None:
        """Return the finding that explains the silence between two lines, or None."""
        position = bisect.bisect_left(self._marks, end)
        mark = self._marks[position - 1] if position else -1
        opened = self.begins.get(mark)
        if opened and start - mark >= opened.reach:
            opened = None
        if end in self.ends and not (opened and opened.is_inner):
            return self.ends[end].finding
        if mark > start and not (opened and opened.finding):
            # A line with no time may have come after the silence just as well as before it.
            return self.ends[mark].finding if mark in self.ends else self.cause(start, start + 1)
        return opened.finding if opened else None

    def _lines_with(self, phrases: Sequence[str]) -> Iterator[int]:
        """Yield the index of each line that holds one of the phrases."""
        for phrase in phrases:
            position = self.lower.find(phrase)
            while position >= 0:
                yield (index := bisect.bisect_right(self._line_ends, position))
                position = self.lower.find(phrase, self._line_ends[index])
