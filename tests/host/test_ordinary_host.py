"""Snapshots on a host with AppArmor, systemd and every capability. `make test-host` runs these."""

import json
import os
import urllib.request
from pathlib import Path

import pytest

from tests.support import documented_lines, program_states, releases, snapshots
from tests.support.commands import runner
from tests.support.documented_lines import LINES
from tests.support.images import docker
from tests.support.stand_in import wait_for

pytestmark = pytest.mark.timeout(1500)
IMAGE = snapshots.HELPER_IMAGE  # It has a Python.
SERVER = """
import json, os, signal, socket, sys, time
time.sleep(float(sys.argv[1]))
exec(sys.argv[2])
print("afresh", flush=True)
signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
listener = socket.create_server(("", 8000))
while True:
    with listener.accept()[0] as client:
        fields = ("Uid", "Gid", "Cap", "Seccomp", "NoNewPrivs", "Cpus_allowed_list")
        seen = [row for row in open("/proc/self/status") if row.startswith(fields)]
        seen += [open(f"/proc/self/{name}").read() for name in ("attr/current", "limits", "cgroup")]
        if client.recv(999):
            client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + json.dumps(seen).encode())
"""
SLOW_ENOUGH_S = 30
"""For c591ac1, which keeps only a snapshot that is faster."""
DELAY_S = SLOW_ENOUGH_S if os.environ.get("TEST_RELEASE") else 0


@pytest.fixture(autouse=True)
def helper(store_path, monkeypatch):
    snapshots.use_helper(monkeypatch)
    monkeypatch.setenv("WARMCONTAINER_DISABLE", "bytecode")


def server(setup="", delay_s=DELAY_S):
    return [IMAGE, "python3", "-c", SERVER, delay_s, setup]


def observe(container):
    """What the server sees, whether it started afresh, and how `docker stop` ends it."""

    def answer():
        try:
            url = f"http://{docker('port', container, '8000')}/"
            return urllib.request.urlopen(url, timeout=120).read()
        except OSError:
            return None

    seen = json.loads(wait_for(answer, 300))
    docker("stop", "--time=60", container)
    return seen, docker("wait", container), snapshots.logs(container)


def assert_as_fresh(wc, line):
    snapshots.start_agent(wc, line)
    line = ["-d", "-p127.0.0.1::8000", *line]
    *wanted, _ = observe(docker("run", *line))
    *seen, said = observe(wc("run", "--warm-snapshot", *line).stdout.strip())
    assert "docker-default (enforce)\n" in wanted[0] and wanted[1] == "7"
    assert seen == wanted and said == ""


def test_the_host_is_an_ordinary_one():
    said = docker("info", "-f", "{{.CgroupDriver}} {{.CgroupVersion}} {{.SecurityOptions}}")
    assert said.startswith("systemd 2") and "apparmor" in said
    assert "CapBnd:\t000001ffffffffff" in Path("/proc/self/status").read_text()


@pytest.mark.parametrize(
    ("flags", "setup"),
    [
        (["--ulimit=memlock=-1", "--ulimit=rtprio=5", "--ulimit=nofile=1024:1000000"], ""),
        (["--user=1000", "--cap-drop=ALL", "--security-opt=no-new-privileges"], ""),
        ([], "os.setgid(1000); os.setuid(1000); os.sched_setaffinity(0, [0])"),
    ],
    ids=["raised limits", "not root", "drops root"],
)
def test_a_server_is_as_a_fresh_one(wc, flags, setup):
    wc("snapshot", "--ready=tcp:8000", *flags, *server(setup))
    assert_as_fresh(wc, [*flags, *server(setup)])


def test_every_kind_of_state(program):
    busybox = "--volume=/run/busybox-names:/usr/local/bin:ro"
    os.makedirs("/run/busybox-names", exist_ok=True)
    for name in ("sleep", "true"):
        os.symlink("/usr/bin/busybox", f"/run/busybox-names/{name}")
    line = ["--rm", busybox, "--env=PATH=/usr/bin:/usr/local/bin", "--user=1000", IMAGE]
    assert (
        program_states.compare(program, [*line, *program_states.job(program_states.RESTORED)]) == ""
    )


@pytest.mark.parametrize("name", [name for name, line in LINES.items() if line.needs_sys_resource])
def test_a_documented_line_resumes(wc, tmp_path, name):
    documented_lines.check(
        wc, LINES[name], IMAGE, "/usr/bin/python3", tmp_path, before_restore=snapshots.start_agent
    )


def test_a_snapshot_of_c591ac1_resumes_confined(wc):
    line = ["--ulimit=memlock=-1", *server(delay_s=SLOW_ENOUGH_S)]
    runner(releases.program_of("c591ac1"))("snapshot", "--ready=tcp:8000", *line)
    assert_as_fresh(wc, line)
