"""WARMCONTAINER_DEBUG and --warm-verbose say what a run did."""

import json

from tests.support.caches import RUN, write
from tests.support.stand_in import LIB, helpers_of, wait_for
from warmcontainer.planner.kinds import KINDS

DEBUG = {"WARMCONTAINER_DEBUG": "trace"}


def events(folder, name):
    rows = map(json.loads, (folder / "trace").read_text().splitlines())
    return [row for row in rows if row["event"] == name]


def test_a_miss_can_be_read_from_the_trace(wc, image, tmp_path):
    wc(*RUN, image, *write("TRITON_CACHE_DIR"))
    wc(*RUN, "--user=77", image, "true", env=DEBUG)
    assert events(tmp_path, "warmth")[0]["state"] == "other-user"
    decisions = {row["kind"]: row["decision"] for row in events(tmp_path, "decision")}
    assert set(decisions) == {kind.name for kind in KINDS}
    assert "user=77" in decisions["triton"] and "--warm-enable numba" in decisions["numba"]
    assert all(events(tmp_path, name) for name in ("facts", "engine", "lock-held", "exec"))


def test_background_processes_write_to_it_too(wc, gpu, with_modules, tmp_path, store_path):
    wc("run", *gpu.flags, with_modules("a", "b"), "sh", "-c", f"workload {LIB}; sleep 2", env=DEBUG)
    wait_for(lambda: not helpers_of(store_path))
    assert len({row["pid"] for row in events(tmp_path, "lock-held")}) > 1


def test_it_has_tracebacks_and_no_value_of_a_variable(wc, image, tmp_path):
    flags = ("-eTOKEN=hunter2", "-eTRITON_CACHE_DIR=/private-place")
    assert "/private-place" in wc(*RUN, *flags, image, "true", env=DEBUG).stderr
    wc(*RUN, *flags, image, "true", env=DEBUG | {"WARMCONTAINER_HOME": "/proc/nowhere"})
    assert "Traceback" in events(tmp_path, "failure")[0]["traceback"]
    text = (tmp_path / "trace").read_text()
    assert "TOKEN" in text and "hunter2" not in text and "private-place" not in text


def test_a_trace_that_cannot_be_written_fails_nothing(wc, image):
    done = wc(*RUN, image, "echo", "ran", env={"WARMCONTAINER_DEBUG": "/proc/nowhere/trace"})
    assert done.stdout == "ran\n" and "warning" not in done.stderr


def test_verbose_shows_each_decision(wc, image):
    said = wc(*RUN, "--warm-verbose", image, "true").stderr
    assert "warmcontainer: triton: kept at " in said and "warmcontainer: cupy: off: " in said


def test_cache_dir_prints_the_folder(wc, image, store_path):
    assert "there is no cache" in wc("cache", "dir", image, status=2).stderr
    wc(*RUN, image, "true")
    assert [wc("cache", "dir", image).stdout.strip()] == list(map(str, store_path.glob("caches/*")))
