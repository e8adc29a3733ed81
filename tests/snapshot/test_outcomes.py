import json
import time

import pytest

from warmcontainer.helper.outcomes import first_difference


def completion(name, text="warm", created=0):
    return json.dumps({"id": name, "created": int(time.time()) + created, "choices": [text]})


@pytest.mark.parametrize(
    ("earlier", "restored", "difference"),
    [
        ([completion(n) for n in "abc"], completion("d", created=9), ""),
        ([completion(n) for n in "abc"], completion("d", "!!"), 'answer.choices.0 is "!!"'),
        ([completion(n) for n in "abc"], "{}", "answer.choices.0 is missing"),
        (["sum 12 at 10:15"] * 3, "sum 12 at 10:16", ""),
        (["sum 12"] * 3, "sum nan", "word 2 is nan"),
        (["a b", "a b c", "a"], "z", "word 1 is z"),
        (["a x the", "a y the end", "a z the"], "a w an", ""),
        (['{"ok": 1, "a": [1]}', '{"ok": 1, "a": []}'], '{"ok": 0}', "answer.ok is 0"),
    ],
    ids=lambda value: "",  # The values hold the time, which differs between workers.
)
def test_only_what_ordinary_starts_agree_on_counts(earlier, restored, difference):
    assert first_difference(earlier, restored).partition(", and was")[0] == difference
