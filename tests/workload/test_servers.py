"""Workloads that never exit."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.caches import RUN, listed, repository
from tests.support.images import docker
from tests.support.servers import PORT
from tests.support.stand_in import helpers_of, wait_for

URL = f"http://localhost:{PORT}"
OFFLINE = ("--network=none", "--health-cmd=test -e /tmp/up", "--health-interval=1h")
REQUEST = ("--request", f"POST {URL}/compile @body")
TCP = ("--network=none", f"--ready=tcp:{PORT}")


@pytest.fixture
def image(new_tag, tmp_path, store_path):
    Path("body").write_text("[kernel]")
    image = servers.server_image(new_tag(), tmp_path / "files")
    yield image
    wait_for(lambda: not helpers_of(store_path))
    assert docker("ps", "-aq", "--filter", f"ancestor={image}") == ""


@pytest.mark.parametrize("probe", ["health", "log:listening since \\d", f"tcp:{PORT}", f"{URL}/up"])
def test_all_four_commands_finish(wc, image, new_tag, probe):
    served = (*OFFLINE, "--ready", probe, *REQUEST)
    assert "miss: the triton cache" in wc("verify", *served, image, status=1).stdout
    wc("cache", "rm", image)
    wc("warm", *served, image)
    wc("verify", *served, image)
    wc("bake", *served, image, "--tag", baked := new_tag())
    assert docker(*RUN, baked, "sh", "-c", "ls $TRITON_CACHE_DIR") == "kernel"
    times = json.loads(wc("bench", "--json", "--repeat=1", *served, image).stdout)
    assert all(0 < s < times[f"{name}_seconds"] for name, s in times["ready_seconds"].items())


def test_a_real_server_with_a_real_compile_cache(wc, jax_image, new_tag):
    servers.check_jax_server(wc, ["--rm", "--network=none"], jax_image, new_tag())


def test_it_is_stopped_gently_after_commands_and_requests_from_the_config(wc, image, store_path):
    requests = ["sh -c 'touch $TRITON_CACHE_DIR/command'", f"{URL}/compile @body"]
    Path("c.yaml").write_text(json.dumps({"ready": f"tcp:{PORT}", "requests": requests}))
    wc("warm", "--network=none", "-e", "FAREWELL=1", image, env={"WARMCONTAINER_CONFIG": "c.yaml"})
    found = {path.name for path in store_path.glob("caches/*/tag-*/data/triton/*")}
    assert found == {"command", "kernel", "farewell"}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["-e", "DELAY=99", "--timeout=2s"], "had not become ready when the timeout of 2.0 s"),
        (["-e", "DELAY=-1"], "exited with status 1 before it had become ready: out of memory"),
        (["--request", f"{URL}/missing"], "request 1 got status 404"),
        (["--request", "true", "--request", "ls /nothing"], "request 2 exited with status 1"),
    ],
)
def test_a_failure_says_which_it_is(wc, image, words, said):
    assert said in wc("warm", *TCP, "--stop-timeout=0", *words, image, status=1).stderr
    wc("verify", *TCP, "--stop-timeout=0", *words, image, status=3)


@pytest.mark.parametrize(
    "words",
    [
        ["--ready=tcp:0"],
        ["--ready=log:("],
        ["--ready=http://example.com/"],
        ["--ready=health"],
        ["--ready=tcp:1", "--timeout=soon"],
        ["--ready=tcp:1", "--request=POST http://localhost/ body"],
        ["--request=true"],
    ],
)
def test_a_bad_option_is_refused_before_anything_starts(wc, image, words):
    assert "Fix: " in wc("warm", *words, image, status=2).stderr
    assert not listed(wc)


def test_an_option_after_the_image_gets_a_hint(wc, image):
    assert "write it before the image" in wc("warm", image, "--warm-up", "x", status=2).stderr


def test_ctrl_c_leaves_nothing(program, image):
    line = [*program, "verify", "--network=none", image]
    # A job in a shell's background starts with SIGINT ignored.
    line = ["env", "--default-signal=INT", *line]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        assert any("listening" in text for text in process.stderr)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def test_a_live_replica_keeps_its_name_and_port(wc, image):
    line = ["--name", repository(image), "--network=host", "-e", "DELAY=0", image]
    live = docker("run", "-d", *line)
    try:
        wait_for(lambda: "listening" in docker("logs", live))
        assert "compiled" in wc("warm", f"--ready=tcp:{PORT}", *REQUEST, *line).stderr
        assert "compiled" not in docker("logs", live)
    finally:
        docker("rm", "-f", live)


def test_a_generated_file_gets_no_step_that_cannot_end(wc, image):
    done = wc("generate", "compose", image, "--warm-up", "python3 /server.py")
    assert ("app-warm-up" in done.stdout, "would never end" in done.stderr) == (False, True)
