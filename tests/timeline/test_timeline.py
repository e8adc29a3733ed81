"""`timeline`: the attribution from fixed evidence, and the command on a real engine."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import servers
from tests.support.caches import RUN
from warmcontainer.timeline.attribute import attribute
from warmcontainer.timeline.evidence import Entry, Evidence
from warmcontainer.timeline.imports import ImportFilter
from warmcontainer.timeline.processes import Sample
from warmcontainer.timeline.report import totals

TIMELINE = ("timeline", "--network=none")


def seconds(evidence):
    found = Counter()
    for span in attribute(evidence):
        found[span.activity.name] += span.end_s - span.start_s
    return {name: round(total) for name, total in found.items() if round(total)}


def samples(cpu_at, compiler=(), waiting=()):
    times = [n / 10 for n in range(10, 301)]
    return [Sample(t, cpu_at(t), int(t) in compiler, int(t) in waiting) for t in times]


def test_each_moment_goes_to_the_most_direct_sign():
    lines = [(10, "Starting to load model a"), (13, "Model loading took 1 GiB and 3.0 seconds")]
    evidence = Evidence(
        2,
        30,
        ready_s=28,
        samples=samples(lambda t: 0, compiler=range(15, 20), waiting=range(4, 6)),
        imports=[(1, 8), (12, 13)],
        lines=lines,
        entries=[Entry(20.5, "flashinfer")],
    )
    assert seconds(evidence) == {
        "warmcontainer": 2,
        "engine": 1,
        "imports": 5,
        "driver JIT": 2,
        "loading weights": 3,
        "compiling flashinfer": 5,
        "request": 2,
        "unattributed": 12,
    }


def test_an_entry_gets_the_computing_before_it_and_not_the_waiting():
    busy_from_10_to_20 = samples(lambda t: min(max(t - 10, 0), 10))
    evidence = Evidence(0, 30, samples=busy_from_10_to_20, entries=[Entry(20, "jax")])
    assert seconds(evidence) == {"engine": 1, "compiling jax": 10, "unattributed": 19}


@pytest.mark.parametrize(("importing_s", "is_named"), [(9, True), (0.5, False)])
def test_a_snapshot_is_named_where_it_would_save_time(importing_s, is_named):
    evidence = Evidence(0, importing_s, imports=[(0, importing_s)])
    planned = SimpleNamespace(plan=SimpleNamespace(left_out=(), slots=()))
    seen = SimpleNamespace(planned=planned, evidence=evidence, compiled_modules=0, has_entries=True)
    (phase,) = (each for each in totals(attribute(evidence), seen) if each.name == "imports")
    assert ("`warmcontainer snapshot`" in phase.cure) == is_named


@pytest.mark.parametrize("cut", range(0, 90, 7))
def test_reports_of_imports_leave_the_output_wherever_it_is_cut(cut):
    data = b"a\nimport time:  5 |  900 |   inner\nimport time:  7 |  2000000 | outer\nimportant\n"
    found = ImportFilter()
    assert found(data[:cut], 3) + found(data[cut:], 3) == b"a\nimportant\n"
    assert found.spans == [(1, 3)]


def test_a_server_to_its_first_answer(wc, new_tag, tmp_path):
    image = servers.server_image(new_tag(), tmp_path / "files")
    Path("ask").write_text("[kernel]")
    ask = f"--request=http://localhost:{servers.PORT}/ @ask"
    done = wc(*TIMELINE, "--json", "--trace=t.json", "--ready=log:listening", ask, image)
    record, events = json.loads(done.stdout), json.loads(Path("t.json").read_text())["traceEvents"]
    names = {phase["name"] for phase in record["phases"]}
    assert {"warmcontainer", "engine", "imports", "request"} <= names
    assert sum(phase["seconds"] for phase in record["phases"]) == pytest.approx(record["seconds"])
    assert sum(e["dur"] for e in events if e["ph"] == "X") / 1e6 == pytest.approx(record["seconds"])
    assert "listening" in done.stderr and "import time" not in done.stderr


@pytest.mark.parametrize(("end", "said"), [("exit 7", "status 7"), ("sleep 99", "timeout")])
def test_a_failure_still_gets_its_timeline_and_its_strays(wc, make_image, end, said):
    image = make_image(files={"bin/ptxas": "#!/bin/sh\nsleep 1.5\n"})
    script = (
        f"ptxas; echo x > $TRITON_CACHE_DIR/k; mkdir -p /var/sim; echo x > /var/sim/a.spv; {end}"
    )
    done = wc(*TIMELINE, "--timeout=6s", "--stop-timeout=0", image, "sh", "-c", script, status=3)
    assert "compiling triton" in done.stdout and said in done.stderr
    assert 'kinds: {sim: {path: "/var/sim"}}' in done.stdout


def test_another_containers_entry_names_no_phase(wc, make_image, tmp_path):
    image = make_image(files={"bin/ptxas": "#!/bin/sh\nsleep 1\n"})
    line = (f"-v{tmp_path}/signs:/signs", image, "sh", "-c")
    awaits = "until [ -e /signs/{} ]; do sleep 0.1; done".format
    wc(*RUN, "-d", *line, f"{awaits('began')}; echo x > $TRITON_CACHE_DIR/k; touch /signs/compiled")
    done = wc(*TIMELINE, *line, f"ptxas; touch /signs/began; {awaits('compiled')}")
    assert "compiling" in done.stdout and "something else used the cache" in done.stderr
    assert "triton" not in done.stdout and "no cache gained" not in done.stdout


def test_a_trace_that_cannot_be_written_is_refused_first(wc):
    assert "--trace" in wc("timeline", "--trace=missing/t.json", "app", status=2).stderr
