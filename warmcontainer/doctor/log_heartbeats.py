"""Find the lines that a program repeats while it waits. They do not end the wait."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

Times = Sequence[tuple[int, float]]

_SAYS_IT_WAITS = re.compile(
    r"waiting|still |so far|no available|not (yet )?(ready|available)|retry|pending|in progress"
    r"|heartbeat|loading model|starting up"
)
_TIME = re.compile(r".*?\d:\d\d:\d\d[\d.,]*(\]? \[[\d,]+ms\])?")
_MIN_BEATS = 3


def without_heartbeats(
    lines: Sequence[str], times: Times, milestones: Collection[int], min_gap_s: float
) -> Times:
    """Return the times of the other lines. One of the `milestones` is never a heartbeat."""
    by_shape: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for index, time in times:
        if index not in milestones:
            by_shape[re.sub(r"\d+", "0", lines[index][:400].lower())].append((index, time))
    beats = {
        index
        for shape, found in by_shape.items()
        if _is_a_heartbeat(shape, [lines[i] for i, _ in found], found, min_gap_s)
        for index, _ in found
    }
    kept: list[tuple[int, float]] = []
    for position, (index, time) in enumerate(times):
        following = times[position + 1] if position + 1 < len(times) else None
        # The last beat ends the wait if the log ends there, or goes on at once.
        is_last = not following or (following[0] not in beats and following[1] - time < min_gap_s)
        if index not in beats or not kept or is_last:
            kept.append((index, time))
    return kept


def _is_a_heartbeat(shape: str, texts: Sequence[str], found: Times, min_gap_s: float) -> bool:
    """A heartbeat says that it waits, or comes word for word at even intervals.

    Lines that differ in their numbers, such as a training's steps, are progress.
    """
    if len(found) < _MIN_BEATS:
        return len(found) == 2 and "no available shared memory" in shape
    if _SAYS_IT_WAITS.search(shape):
        return True
    gaps = [now - before for (_, before), (_, now) in itertools.pairwise(found)]
    is_even = min_gap_s <= min(gaps) and max(gaps) <= 1.25 * min(gaps)
    return is_even and len({_TIME.sub("", text[:400], count=1) for text in texts}) == 1
