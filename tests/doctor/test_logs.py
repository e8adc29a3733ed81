import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from warmcontainer.doctor.logs import read_log

TENSORFLOW = """\
2020-11-02 09:14:03.100000: I tensorflow/stream_executor/dso_loader.cc:44] Opened libcuda.so.1
2020-11-02 09:14:03.500000: I tensorflow/core/gpu/gpu_device.cc:1697] Adding visible gpu devices: 0
2020-11-02 09:16:51.500000: I tensorflow/core/gpu/gpu_device.cc:1096] Device interconnect
"""
SEARCH = (
    "src/operator/nn/./cudnn/./cudnn_algoreg-inl.h:107: Running performance tests to find the "
    "best convolution algorithm, this can take a while..."
)


def seconds(*lines):
    return [stall.seconds for stall in read_log("\n".join(lines)).stalls]


def found(*lines):
    return {finding.code: finding for finding in read_log("\n".join(lines)).findings}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2020-12-31 23:59:30.250000: I a.cc:1] x", "2021-01-01 00:01:00.250000: W a.cc:1] x"),
        ("I1231 23:59:30.000000  7 a.cc:1] x", "W0101 00:01:00.000000  7 a.cc:1] x"),
        ("I0228 23:59:30.000000  7 a.cc:1] x", "I0301 00:01:00.000000  7 a.cc:1] x"),
        ("I0228 23:59:30.000000  7 a.cc:1] x", "I0229 00:01:00.000000  7 a.cc:1] x"),
        ("I20240228 23:59:30.000000 7 a.cc:1] x", "I20240229 00:01:00.000000 7 a.cc:1] x"),
        ("W0000 00:00:1753232013.5  7 a.cc:1] x", "I0000 00:00:1753232103.5  7 a.cc:1] x"),
        ("[23:59:30] src/a.cc:1: x", "[00:01:00] src/a.cc:1: x"),
        ("Loading...[23:59:30] src/a.cc:1: x", "2019-03-01 00:01:00,000 INFO x"),
        ("2019-03-01 23:59:30,000 - INFO - x", "[00:01:00] src/a.cc:1: x"),
        ("2024-05-01T23:59:30.123456789Z [09:00:00] a", "2024-05-02T00:01:00.123456789Z b"),
        ("2024-03-31T01:59:30+01:00 x", "2024-03-31T03:01:00+02:00 x"),
        ("web-1  | 2024-05-01T10:00:00Z x", "web-1  | 2024-05-01T10:01:30Z x"),
        ("INFO 05-01 10:00:00 engine.py:1] x", "(Worker pid=7) INFO 05-01 10:01:30 [a.py:1] x"),
        ("[2024-05-01 10:00:00,000] x", "INFO:root:2024/05/01 10:01:30 x"),
        ('time="2024-05-01T10:00:00Z" x', '{"level": "info", "ts": "2024-05-01T10:01:30Z"}'),
        (
            '{"log":"2020-01-01 01:00:00.0: I x\\n","time":"2024-05-01T10:00:00.5Z"}',
            '{"log":"x\\n","time":"2024-05-01T10:01:30.5Z"}',
        ),
        ("\x1b[32m2024-05-01 10:00:00\x1b[0m x", "\x1b[1;31m2024-05-01 10:01:30\x1b[0m x"),
    ],
)
def test_timestamp_formats_across_midnight(first, second):
    assert seconds(first, "no time here", second) == [90]


def test_stalls_come_longest_first_with_the_lines_around_them():
    report = read_log("[10:00:00] a\n[10:00:05] b\nplain\n[10:01:05] c\n[10:01:06] d\n")
    assert [stall.seconds for stall in report.stalls] == [60, 5]
    assert report.stalls[0].before == ((1, "[10:00:00] a"), (2, "[10:00:05] b"))
    assert report.stalls[0].after == ((4, "[10:01:05] c"), (5, "[10:01:06] d"))


def test_lines_out_of_order_are_not_a_day_of_silence():
    assert seconds("[10:00:01] a", "[10:00:00] b", "[10:00:02] c") == []
    assert seconds("[10:10:00] a", "[10:00:00] buffered", "[10:10:01] c") == []


def test_a_date_in_a_message_is_not_the_time_of_its_line():
    lines = ["Model saved at 2019-01-01 00:00:00", "2024-13-45 10:00:00 x", "ETA: 00:10:00"]
    assert seconds(*lines, "2024-05-01 10:00:00 a", "2024-05-01 10:00:30 b") == [30]


@pytest.mark.parametrize("hour", ["01", "09", "17"])
def test_tensorflow_mixes_local_time_with_utc(hour):
    nine_utc = 1714554000
    assert seconds(
        f"2024-05-01 {hour}:00:00.000000: I a.cc:1] x",
        f"W0000 00:00:{nine_utc + 1}.0 7 a.cc:1] x",
        f"2024-05-01 {hour}:03:01.000000: I a.cc:1] x",
    ) == [180]


def test_tensorflow_2_1_pauses_168_seconds_on_an_rtx_3090():
    report = read_log(TENSORFLOW)
    assert [(s.seconds, s.cause.code) for s in report.stalls] == [(168, "tensorflow-jit-pause")]
    assert [(f.code, f.cache_helps) for f in report.findings] == [("tensorflow-jit-pause", True)]


def test_a_healthy_tensorflow_start_is_not_blamed():
    assert found(TENSORFLOW.replace("09:16:51", "09:14:06")) == {}


def test_a_log_that_is_still_hanging():
    assert (
        "ends at line 2" in found(*TENSORFLOW.split("\n")[:2])["tensorflow-jit-pause"].evidence[0]
    )


def test_the_convolution_search_runs_at_every_start_and_cannot_be_saved():
    finding = found(f"[17:51:46] {SEARCH}", "[17:52:40] done")["convolution-search"]
    assert finding.cache_helps is False
    assert "54 s" in finding.evidence[0]
    assert "MXNET_CUDNN_AUTOTUNE_DEFAULT=0" in finding.fix and "throughput" in finding.fix


def test_540_images_a_second_is_steady_state_speed_which_no_cache_changes():
    finding = found("INFO:root:Epoch[0] Batch [20] Speed: 540.12 samples/sec")["steady-state-speed"]
    assert finding.cache_helps is False


@pytest.mark.parametrize(
    ("line", "code", "cache_helps"),
    [
        ("CUDA kernels will be jit-compiled from PTX, which", "tensorflow-jit-warning", True),
        ("CUDA error: no kernel image is available for execution", "no-kernel-image", False),
        ("the provided PTX was compiled with an unsupported toolchain", "ptx-too-new", False),
        ("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "ptx-too-new", False),
        ("Adding visible gpu devices: 0, 1, 2, 3", "expose-fewer-gpus", False),
    ],
)
def test_known_messages(line, code, cache_helps):
    finding = found("first", line, "last")[code]
    assert (finding.cache_helps, finding.evidence) == (cache_helps, (f"line 2: {line}",))


DATES = [
    "",
    "0000-01-01 ",
    "9999-12-31T",
    "2023-02-29 ",
    "2024-02-29 ",
    "I0229 ",
    "I0000 ",
    "01-01 ",
]
TIMES = ["00:00:00", "23:59:60.9", "12:00:00Z", "01:00:00-19:59", "00:00:9999999999.9", "1:1:1"]


@seed(20240)
@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(DATES), st.sampled_from(TIMES), st.text(max_size=3))))
def test_any_mix_of_odd_times_gives_ordered_stalls(lines):
    stalls = seconds(*(f"{date}{time} {text}" for date, time, text in lines))
    assert stalls == sorted(stalls, reverse=True) and all(stall >= 2 for stall in stalls)


def test_what_cannot_be_told_is_said():
    assert list(found("")) == list(found("no", "times")) == ["no-timestamps"]
    assert list(found("[10:00:00] a", "[10:09:00] b")) == ["unexplained-stall"]
