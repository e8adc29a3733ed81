"""Logs in the shape of public reports."""

from pathlib import Path

import pytest

from warmcontainer.doctor.logs import read_log

TEXT = Path(__file__).with_name("field_logs.txt").read_text(encoding="utf-8")
LOGS = dict(log.split("\n", 1) for log in TEXT.split("\n=== ")[1:])
NO_CURE = {"loading-weights", "graph-capture", "graph-tracing", "downloading", "autotuning"}


@pytest.mark.parametrize("heading", LOGS)
def test_each_silence_gets_its_cause_and_only_compiling_a_cure(heading):
    stalls = [stall for stall in read_log(LOGS[heading]).stalls if stall.seconds >= 10]
    found = [f"{stall.seconds:.0f} {stall.cause.code if stall.cause else '-'}" for stall in stalls]
    assert ", ".join(found) == heading.rpartition(": ")[2]
    for cause in filter(None, (stall.cause for stall in stalls)):
        assert cause.cache_helps is (cause.code not in NO_CURE)


@pytest.mark.parametrize(
    "shape",
    [
        "[14/Mar/2026:09:{}:03 +0000] x",
        "Mar 14, 2026 9:{}:03 PM x",
        "Sat Mar 14 09:{}:03 2026 x",
        "14.03.2026 09:{}:03 x",
        "2026-Mar-14 09:{}:03.5 x",
        "20260314 09:{}:03 x",
        "1:M 14 Mar 2026 09:{}:03.120 * x",
        "info: 3/14/26, 9:{}:03 AM x",
        "I, [2026-03-14T09:{}:03.000001 #1]  INFO -- : x",
        "Fra:1 | Time:01:{}:03.20 | x",
        "{}:03.120  render | x",
        " 5%|#  | 1/20 [{}:03<44:11, 77.98s/it]",
    ],
)
def test_times_are_read_by_their_shape(shape):
    (stall,) = read_log(f"{shape.format(20)}\n{shape.format(22)}y\n").stalls
    assert stall.seconds == 120


@pytest.mark.parametrize(
    "shape", ['{{"ts":1770000{}.5}}', "[INFO] [1770000{}.5] [node]: x", "[ {}.5] x"]
)
def test_seconds_are_read_too(shape):
    (stall,) = read_log(f"{shape.format(100)}\n{shape.format(220)}\n").stalls
    assert stall.seconds == 120


def test_kernels_compiled_in_requests_and_a_wait_with_no_cause():
    text = "WARNING 09-04 08:00:04 Triton kernel JIT compilation during inference: gather_kernel."
    found = {finding.code: finding for finding in read_log(text).findings}
    assert "--request" in found["request-jit"].fix
    (unexplained,) = read_log("10:00:00 a\n10:05:00 b").findings
    assert "timeline" in unexplained.fix
