"""`run --warm-from`: pull on a cold cache, without ever holding up or breaking the run for long."""

import os
import time
from typing import NamedTuple

from warmcontainer.errors import in_words
from warmcontainer.planner.keys import Part, digest
from warmcontainer.prepare.plan_container import Planned
from warmcontainer.store.root import read_json, write_json
from warmcontainer.system import locks, trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_duration

FIRST_ANSWER_S, SILENCE_S, TOTAL_S = 10, 60, 900
# After each failure in a row. The first retry is at once, since someone may just have logged in.
_PAUSES_S = (0, 60, 300, 900, 3600)


class _Attempt(NamedTuple):
    ended: float = 0
    failures: int = 0
    problem: str = ""

    def pause_left_s(self, now: float) -> float:
        pause_s = _PAUSES_S[min(self.failures, len(_PAUSES_S)) - 1] if self.failures else 0
        return self.ended + pause_s - now if self.ended <= now else 0


def pull_if_cold(planned: Planned, say: Reporter) -> None:
    """Call it with the cache prepared and held. Never raises, and warns once at most."""
    source = planned.setup.settings.from_
    try:
        problem = _share_an_attempt(planned, source, say) if source else ""
    except Exception as error:
        trace.failure(error)
        problem = in_words(error)
    if problem:
        say.warn(f"no cache was pulled: {problem}")


def _share_an_attempt(planned: Planned, source: str, say: Reporter) -> str:
    parts = sorted(part.folder_name for part in planned.plan.mounts.values())
    path = os.path.join(planned.cache.path, f"pulled-{digest([source, parts])}")
    arrived = time.time()
    with locks.holding(f"{path}.lock"):
        last, now = _recall(path), time.time()
        if arrived < last.ended <= now:
            return last.problem
        if (pause_s := last.pause_left_s(now)) > 0:
            return last.problem and f"(next try in {format_duration(pause_s)}) {last.problem}"
        problem = ""
        try:
            say(_pull(planned, source))
        except Exception as error:
            trace.failure(error)
            problem = in_words(error)
        # A pull that is needed again so soon did not help, and counts as a failure.
        helped = not problem and now - last.ended > _PAUSES_S[-1]
        write_json(path, list(_Attempt(time.time(), 0 if helped else last.failures + 1, problem)))
        return problem


def _recall(path: str) -> _Attempt:
    match read_json(path):
        case [float(ended), int(failures), str(problem)] if failures >= 0:
            return _Attempt(ended, failures, problem)
    return _Attempt()


def _pull(planned: Planned, source: str) -> str:
    """The SDK is imported only here, so that a start which does not pull stays quick."""
    from warmcontainer.transfer import pull_images
    from warmcontainer.transfer.cache_access import Wanted
    from warmcontainer.transfer.cache_image import rekeyed
    from warmcontainer.transfer.registry import Patience

    facts = planned.facts

    def adopt(part: Part) -> Part | None:
        # The repository is trusted as the image is, and so serves whichever uid runs it.
        part = rekeyed(part, "user", facts.account.uid)
        return part if any(part in (s.part, *s.former) for s in planned.plan.slots) else None

    wanted = Wanted.of(planned.setup, facts.container.image, facts.image, facts.machine)
    patience = Patience(FIRST_ANSWER_S, SILENCE_S, TOTAL_S)
    return pull_images.pull(planned.setup, wanted, source, patience, adopt)
