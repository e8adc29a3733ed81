"""`run --warm-from`: pull on a cold cache, without ever holding up or breaking the run for long."""

import os
import time

from warmcontainer.errors import in_words
from warmcontainer.planner.keys import Part, digest
from warmcontainer.prepare.planned import Planned
from warmcontainer.store.attempts import Attempt, taking_turn
from warmcontainer.system import trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_duration

FIRST_ANSWER_S, SILENCE_S, TOTAL_S = 10, 60, 900
# After each failure in a row. The first retry is at once, since someone may just have logged in.
_PAUSES_S = (0, 60, 300, 900, 3600)


def pull_if_cold(planned: Planned, say: Reporter) -> None:
    """Pull from the `from` repository. This never raises, and warns once at most.

    Call it with the cache prepared and held.
    """
    source = planned.setup.settings.from_
    try:
        problem = _share_an_attempt(planned, source, say) if source else ""
    except Exception as error:
        trace.failure(error)
        problem = in_words(error)
    if problem:
        say.warn(f"no cache was pulled: {problem}")


def _share_an_attempt(planned: Planned, source: str, say: Reporter) -> str:
    """Pull, unless another start has just tried or a pause is on. Return any problem."""
    parts = sorted(part.folder_name for part in planned.plan.mounts.values())
    path = os.path.join(planned.cache.path, f"pulled-{digest([source, parts])}")
    with taking_turn(path) as turn:
        last, now = turn.last, time.time()
        if turn.is_shared:
            return last.problem
        if (pause_s := _pause_left_s(last, now)) > 0:
            return last.problem and f"(next try in {format_duration(pause_s)}) {last.problem}"
        problem = ""
        try:
            say(_pull(planned, source))
        except Exception as error:
            trace.failure(error)
            problem = in_words(error)
        # A pull that is needed again so soon did not help, and counts as a failure.
        helped = not problem and now - last.ended > _PAUSES_S[-1]
        turn.record(0 if helped else last.failures + 1, problem)
        return problem


def _pause_left_s(last: Attempt, now: float) -> float:
    """Return how long the next attempt must still wait, after the failures so far."""
    if last.failures <= 0 or last.ended > now:
        return 0
    return last.ended + _PAUSES_S[min(last.failures, len(_PAUSES_S)) - 1] - now


def _pull(planned: Planned, source: str) -> str:
    """Pull the plan's parts, and return what arrived, in words.

    The SDK is imported only here, so that a start which does not pull stays quick.
    """
    from warmcontainer.transfer import pull_images
    from warmcontainer.transfer.cache_access import Wanted
    from warmcontainer.transfer.cache_image import rekeyed
    from warmcontainer.transfer.registry import Timeouts

    facts = planned.facts

    def adopt(part: Part) -> Part | None:
        # The repository is trusted as the image is, and so serves whichever uid runs it.
        part = rekeyed(part, "user", facts.account.uid)
        return part if any(part in (s.part, *s.former) for s in planned.plan.slots) else None

    wanted = Wanted.of(planned.setup, facts.container.image, facts.image, facts.machine)
    timeouts = Timeouts(FIRST_ANSWER_S, SILENCE_S, TOTAL_S)
    return pull_images.pull(planned.setup, wanted, source, timeouts, adopt)
