"""`run --warm-from`: pull for a new build or a cold cache, and never hold the run up for long."""

import os
import time
from typing import NamedTuple

from warmcontainer.errors import in_words
from warmcontainer.planner.keys import Part, digest, machine_key
from warmcontainer.prepare.planned import Planned
from warmcontainer.store.attempts import Attempt, taking_turn
from warmcontainer.store.root import read_record
from warmcontainer.system import trace
from warmcontainer.system.small_files import write_json
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_duration

FIRST_ANSWER_S, SILENCE_S, TOTAL_S = 10, 60, 900
# After each failure in a row. The first retry is at once, since someone may just have logged in.
_PAUSES_S = (0, 60, 300, 900, 3600)
_FAILURES_OF_A_RATE_LIMIT = 3


class Look(NamedTuple):
    """How a look at the registry went."""

    was_due: bool
    has_this_build: bool = False
    """Whether a push for this build, or any new entry, was found."""


def pull_if_due(planned: Planned, is_warm: bool, say: Reporter) -> Look:
    """Pull from the `from` repository, unless the cache is warm and this build has had its look.

    This warns once at most, and raises only for a signature under `--warm-strict`. Call it with
    the cache prepared and held.
    """
    settings = planned.setup.settings
    facts = planned.facts
    wanted = [
        facts.image.build,
        facts.account.uid,
        machine_key(facts.machine),
        settings.enabled_kinds,
    ]
    name = digest([settings.from_, settings.signed_by, *wanted])
    path = os.path.join(planned.cache.path, f"pulled-{name}")
    last = read_record(path, Attempt)
    if is_warm and last and not last.problem:
        return Look(was_due=False)
    try:
        problem = _share_an_attempt(planned, path, is_warm, say)
    except Exception as error:
        trace.failure(error)
        if settings.strict and settings.signed_by:
            raise
        problem = in_words(error)
    if problem:
        say.warn(f"no cache was pulled: {problem}")
    return Look(True, os.path.exists(f"{path}.current"))


def _share_an_attempt(planned: Planned, path: str, is_warm: bool, say: Reporter) -> str:
    """Pull, unless another start has just tried or a pause is on. Return any problem."""
    from warmcontainer.transfer.registry import Missing, RateLimited
    from warmcontainer.transfer.signing import SigningError

    settings = planned.setup.settings
    with taking_turn(path) as turn:
        last, now = turn.last, time.time()
        must_know = bool(settings.strict and settings.signed_by and last.problem)
        if turn.is_shared and not must_know:
            return last.problem
        if (pause_s := _pause_left_s(last, now)) > 0 and not must_know:
            return last.problem and f"(next try in {format_duration(pause_s)}) {last.problem}"
        problem, failures = "", last.failures + 1
        try:
            if _pull(planned, say):
                write_json(f"{path}.current", True)
        except Exception as error:
            trace.failure(error)
            if settings.strict and isinstance(error, SigningError):
                raise
            problem = "" if is_warm and isinstance(error, Missing) else in_words(error)
            if isinstance(error, RateLimited):
                failures = max(failures, _FAILURES_OF_A_RATE_LIMIT)
        # A pull that is needed again so soon did not help, and counts as a failure.
        helped = not problem and now - last.ended > _PAUSES_S[-1]
        turn.record(0 if helped else failures, problem)
        return problem


def _pause_left_s(last: Attempt, now: float) -> float:
    """Return how long the next attempt must still wait, after the failures so far."""
    if last.failures <= 0 or last.ended > now:
        return 0
    return last.ended + _PAUSES_S[min(last.failures, len(_PAUSES_S)) - 1] - now


def _pull(planned: Planned, say: Reporter) -> bool:
    """Pull the plan's parts. Return whether the registry has had a push for this build.

    The SDK is imported only here, so that a start which does not pull stays quick.
    """
    from warmcontainer.transfer import pull_images
    from warmcontainer.transfer.cache_access import Wanted
    from warmcontainer.transfer.cache_image import build_tag, parse_reference, rekeyed
    from warmcontainer.transfer.registry import Timeouts
    from warmcontainer.transfer.repository import Repository

    facts, source = planned.facts, planned.setup.settings.from_

    def adopt(part: Part) -> Part | None:
        # The repository is trusted as the image is, and so serves whichever uid runs it.
        part = rekeyed(part, "user", facts.account.uid)
        return part if any(part in (s.part, *s.former) for s in planned.plan.slots) else None

    wanted = Wanted.of(planned.setup, facts.container.image, facts.image, facts.machine)
    timeouts = Timeouts(FIRST_ANSWER_S, SILENCE_S, TOTAL_S, pauses_s=(1,))
    pulled = pull_images.pull(planned.setup, wanted, source, timeouts, adopt)
    say(pulled.said)
    repository, version = parse_reference(source)
    if pulled.new_files or version:
        return True
    tag = build_tag(wanted.name, wanted.keys()[0])
    return bool(Repository(planned.setup, repository, timeouts).digest_of(tag))
