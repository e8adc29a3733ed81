"""Logs in the shape of public reports."""

from pathlib import Path

import pytest

from warmcontainer.doctor.logs import read_log

TEXT = Path(__file__).with_name("field_logs.txt").read_text(encoding="utf-8")
LOGS = dict(log.split("\n", 1) for log in TEXT.split("\n=== ")[1:])
NO_CURE = {"loading-weights", "graph-capture", "graph-tracing", "downloading"}


@pytest.mark.parametrize("heading", LOGS)
def test_each_silence_gets_its_cause_and_only_compiling_a_cure(heading):
    stalls = [stall for stall in read_log(LOGS[heading]).stalls if stall.seconds >= 10]
    found = [f"{stall.seconds:.0f} {stall.cause.code if stall.cause else '-'}" for stall in stalls]
    assert ", ".join(found) == heading.rpartition(": ")[2]
    for cause in filter(None, (stall.cause for stall in stalls)):
        assert cause.cache_helps is (cause.code not in NO_CURE)
