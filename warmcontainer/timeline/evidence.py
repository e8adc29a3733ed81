"""What was seen of one start. Times count from the launch of `docker run`."""

from collections.abc import Sequence
from typing import NamedTuple

from warmcontainer.timeline.processes import Sample


class Entry(NamedTuple):
    """A file that the workload compiled into a cache."""

    at_s: float
    kind: str


class Evidence(NamedTuple):
    """All that the phases are worked out from."""

    preparing_s: float
    """Our own time before the launch."""
    end_s: float
    """The first answer, the exit or the failure."""
    ready_s: float | None = None
    samples: Sequence[Sample] = ()
    imports: Sequence[tuple[float, float]] = ()
    lines: Sequence[tuple[float, str]] = ()
    entries: Sequence[Entry] = ()
