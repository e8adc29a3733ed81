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

_DAY_S = 86400


def first_difference(earlier: Sequence[str], restored: str) -> str:
    """Describe one stable value that the restored answer lacks, or return nothing."""
    samples = [_values(answer) for answer in earlier]
    if any(sample.keys() != samples[0].keys() for sample in samples):
        return ""  # Not even the shape is stable.
    now = _values(restored)
    for place, value in samples[0].items():
        is_stable = all(sample[place] == value for sample in samples) and not _is_a_time(value)
        if is_stable and now.get(place) != value:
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
