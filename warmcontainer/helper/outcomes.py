"""Compare a restored server's answers with those of ordinary starts.

Answers hold IDs, times and samples, which differ anyway. So a value counts only if all the
earlier answers agree on it.
"""

import contextlib
import json
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from warmcontainer.helper.protocol import Failure, Obstacle

WAKE_CURE = "if it must be woken first, give that request as --after-restore"
_DAY_S = 86400


def compare(rounds: Sequence[Sequence[str]], restored: Sequence[str]) -> list[str]:
    """Fail if a restored server's answers differ from the ordinary ones. Return warnings."""
    warnings = []
    for index, answer in enumerate(restored):
        samples = [answers[index] for answers in rounds]
        if difference := first_difference(samples, answer):
            problem = f"restored, it answers request {index + 1} otherwise: {difference}"
            raise Failure([Obstacle(problem, WAKE_CURE)])
        if any(samples) and not stable_values(samples):
            text = f"the answers to request {index + 1} always differ, so they were not compared"
            warnings.append(text)
    return warnings


def stable_values(answers: Sequence[str]) -> dict[str, str]:
    """Return the values that all these answers have at the same place, by that place."""
    samples = [_values(answer) for answer in answers]
    is_aligned = all(sample.keys() == samples[0].keys() for sample in samples)
    stable = {}
    for place, value in samples[0].items():
        if all(sample.get(place) == value for sample in samples):
            stable[place] = value
        elif not is_aligned and place.startswith("word "):
            break  # From here on, words could agree only by chance.
    return {place: value for place, value in stable.items() if not _is_a_time(value)}


def first_difference(earlier: Sequence[str], restored: str) -> str:
    """Describe one stable value that the restored answer lacks, or return nothing."""
    now = _values(restored)
    for place, value in stable_values(earlier).items():
        if now.get(place) != value:
            return f"{place} is {now.get(place, 'missing')[:80]}, and was {value[:80]}"
    return ""


def _values(answer: str) -> dict[str, str]:
    """Return an answer's values by their place: the leaves of JSON, or else the words."""
    with contextlib.suppress(ValueError, RecursionError):
        return dict(_leaves(json.loads(answer), "answer"))
    return {f"word {number}": word for number, word in enumerate(answer.split(), 1)}


def _leaves(value: Any, place: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{place}.{name}")
    else:
        yield place, json.dumps(value)


def _is_a_time(value: str) -> bool:
    """Return whether a value looks like the present time, on which answers can agree by chance."""
    seconds = re.match(r"\d{10}", value)
    is_now = bool(seconds and abs(int(seconds[0]) - time.time()) < _DAY_S)
    return is_now or bool(re.search(r"\d\d:\d\d|\d{4}-\d\d-\d\d", value))
