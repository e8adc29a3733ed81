"""A restored container is an ordinary container. Real CRIU, on real CPU processes."""

import json
import signal
import subprocess
import urllib.request
import uuid

import pytest

from tests.support import images, snapshots
from tests.support.images import docker
from tests.support.snapshots import READY, ask, logs
from tests.support.stand_in import wait_for

pytestmark = pytest.mark.docker_cli

SETUP = """
import shutil
open("/etc/changed", "w").write("new")
os.unlink("/etc/deleted")
shutil.rmtree("/opt/tree")
for folder in ("/dev/shm", "/scratch", "/volume"):
    open(folder + "/kept", "w").write(folder)
os.unlink("/volume/shipped")
"""
FILES = {"etc/changed": "old", "etc/deleted": "", "opt/tree/a/b": "b", "volume/shipped": ""}
SANDBOX = "grep -hE '^(Cap|Seccomp:|NoNewPrivs|Uid|SigIgn)' /proc/$(pidof python3)/status"


def shell(container, script):
    return docker("exec", container, "sh", "-c", script)


def test_it_has_its_files_sandbox_logs_signals_and_status(
    wc, helper, new_tag, tmp_path, start, listed
):
    image = snapshots.server_image(new_tag(), tmp_path / "image", FILES, ["VOLUME /volume"])
    line = ["--network=none", "--tmpfs=/scratch", "--memory=1g", f"-eSETUP={SETUP}"]
    line += ["--health-cmd=wget -qO- 127.0.0.1:8080", "--health-interval=200ms", "-ea.b=1", image]
    taken = json.loads(wc("snapshot", "--json", *READY, *line).stdout)
    assert taken["size_bytes"] == listed()[0]["size_bytes"] > 1 << 20

    name = f"wc-{uuid.uuid4().hex[:8]}"
    first, _ = start(f"--name={name}", "--label=a=b", *line, waits=False)
    second, said = start(*line)
    assert "restoring the snapshot" in said and "resumed in" in said
    assert ask(name) == ask(second), logs(first)
    assert ask(first)["starts"] == "x"
    assert "starting" not in logs(first) and "asked /" in logs(first)
    wait_for(lambda: listed()[0]["restores"] == 2)
    wait_for(lambda: docker("inspect", "-f", "{{.State.Health.Status}}", first) == "healthy")

    files = "cat /etc/changed /dev/shm/kept /scratch/kept /volume/kept; ls /opt /volume /etc/del*"
    plain = docker("run", "-d", "-eTRITON_CACHE_DIR=/tmp", *line)
    ask(plain)
    for script in (f"{files} 2>&1 || true", SANDBOX):
        assert shell(first, script) == shell(plain, script)
    cgroups = "cat /proc/1/cgroup /proc/$(pidof python3)/cgroup | sort | uniq -u"
    assert shell(first, cgroups) == ""
    environment = "tr '\\0' '\\n' </proc/$(pidof python3)/environ"
    assert "a.b=1" in shell(first, environment) and "SHLVL" not in shell(first, environment)

    docker("kill", "--signal=USR1", first)
    wait_for(lambda: "got USR1" in logs(first))
    docker("stop", "--time=60", first)
    assert docker("wait", first) == "42"
    docker("exec", second, "killall", "-9", "python3", check=False)
    assert docker("wait", second) == "137"
    assert "Killed" not in logs(second)


def test_a_restart_runs_the_program_even_without_the_store(wc, server, start, store_path):
    line = ["--network=none", "--init", server]
    wc("snapshot", *READY, *line)
    container, _ = start(*line)
    boot = ask(container)["boot"]
    assert "starting" not in logs(container)
    subprocess.run(["rm", "-rf", store_path], check=True)
    docker("restart", container)
    assert ask(container)["boot"] != boot
    assert logs(container).count("warning") == 1


def ask_published(container):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return json.load(opener.open(f"http://{docker('port', container, '8080')}/", timeout=30))


def test_a_published_port_on_a_bridge(wc, server, start, bridge):
    wc("snapshot", *READY, bridge, server)
    container, _ = start(bridge, "-p127.0.0.1::8080", server)
    assert ask_published(container) == ask(container)
    assert "starting" not in logs(container)


JOB = """
import os, subprocess, sys, time
marks = os.environ["TRITON_CACHE_DIR"]
print("searching", flush=True)
subprocess.run(os.environ.get("WARMCONTAINER_POINT", "true"))
open(f"{marks}/worked-{time.time()}", "w").close()
print("working")
sys.exit(7)
"""


def test_a_job_resumes_at_its_point_and_runs_once(wc, server, start, store_path):
    line = ["--rm", "--network=none", server, "python3", "-c", JOB]
    wc("snapshot", *line)
    assert not list(store_path.glob("caches/*/*/data/triton/worked-*"))
    assert wc("run", "--warm-snapshot", *line, status=7).stdout == "working\n"
    assert len(list(store_path.glob("caches/*/*/data/triton/worked-*"))) == 1
    assert wc("run", *line, status=7).stdout == "searching\nworking\n"


BUSY_THREADS = """
def start_threads():
    while True:
        threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGWINCH)).start()
        time.sleep(0.001)
signal.signal(signal.SIGWINCH, lambda *_: state.update(signalled=True))
threading.Thread(target=start_threads, daemon=True).start()
"""


def test_no_request_is_served_while_the_gpu_is_away(wc, gpu, server, start, tmp_path):
    driver = tmp_path / "driver"
    line = ["--network=none", *snapshots.driver_flags(driver), f"-eSETUP={BUSY_THREADS}", server]
    wc("snapshot", *READY, *line)
    (driver / "calls").write_text("")
    (driver / "hang-restore").touch()
    container, _ = start(*line, waits=False)
    wait_for(lambda: (driver / "calls").read_text())
    assert not shell(container, "timeout 1 wget -qO- http://127.0.0.1:8080/early || true")
    assert "asked" not in logs(container)

    (driver / "hang-restore").unlink()
    assert ask(container)["signalled"] and "starting" not in logs(container)


def test_the_gpu_is_left_and_entered_and_hooks_reseed(wc, gpu, server, start, tmp_path):
    driver = tmp_path / "driver"
    line = ["--network=none", *snapshots.driver_flags(driver), server]
    hooks = ["--before-snapshot=touch /tmp/asleep", "--after-restore=http://localhost:8080/reseed"]
    wc("snapshot", "--ready=tcp:8080", *hooks, *line)
    assert (driver / "calls").read_text().split() == ["lock", "checkpoint", "restore", "unlock"]

    first, _ = start(*line)
    (driver / "other-gpu").touch()
    second, _ = start(*line)
    assert (driver / "calls").read_text().split()[-2] == f"restore:{'a' * 16}{'b' * 16}"
    assert ask(first)["boot"] == ask(second)["boot"]
    assert len({0, ask(first)["seed"], ask(second)["seed"]}) == 3
    assert shell(second, "ls /tmp/asleep")


def test_the_helper_loads_nothing_of_the_image(wc, helper, new_tag, tmp_path, start):
    """Each planted file leaves a mark in the cache if it runs with the helper's capabilities."""
    source = tmp_path / "planted.c"
    source.write_text(
        "#include <fcntl.h>\n#include <sys/prctl.h>\n"
        "__attribute__((constructor)) void f(void) {\n"
        '  if (prctl(PR_CAPBSET_READ, 21)) creat("/var/cache/warmcontainer/tag/ran", 0666);\n'
        "}\n"
    )
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", tmp_path / "planted.so", source], check=True)
    script = "#!/bin/sh\ntouch /var/cache/warmcontainer/tag/ran\n"
    files = {"lib/planted.so": tmp_path / "planted.so", "etc/ld.so.preload": "/lib/planted.so"}
    files |= {"etc/criu/default.conf": "action-script /bin/iptables\n", "bin/iptables": script}
    image = snapshots.server_image(new_tag(), tmp_path / "image", files)
    wc("snapshot", *READY, "--network=none", image)
    container, _ = start("--network=none", image)
    assert ask(container) and "starting" not in logs(container)
    assert "ran" not in shell(container, "ls /var/cache/warmcontainer/tag")
    marks = tmp_path / "marks"
    mount = f"-v{marks}:/var/cache/warmcontainer/tag"
    images.docker(
        "run", "--rm", "--network=none", "--cap-add=SYS_ADMIN", mount, image, "python3", "-V"
    )
    assert (marks / "ran").exists()


def test_docker_ps_latest_never_names_the_agent(wc, server, start, store_path):
    wc("snapshot", *READY, "--network=none", server)
    container, _ = start("--network=none", server)
    rows = docker("ps", "-a", "--no-trunc", "--format={{.ID}} {{.Mounts}}").splitlines()
    assert next(row for row in rows if str(store_path) in row).startswith(container)


TLS_HELLO = """
import ssl
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
def hello():
    sent = ssl.MemoryBIO()
    try:
        tls.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a").do_handshake()
    except ssl.SSLWantReadError:
        return [sent.read().hex(), ssl.RAND_bytes(8).hex(), os.urandom(8).hex()]
"""


def test_copies_share_no_secret_random_state(wc, server, start):
    line = ["--network=none", f"-eSETUP={TLS_HELLO}", "-eANSWER=hello()", server]
    wc("snapshot", *READY, *line)
    first, second = (ask(start(*line)[0]) for _ in range(2))
    assert first["boot"] == second["boot"]
    assert not set(first["extra"]) & set(second["extra"])


SIGNALS = ("TSTP", "TTIN", "TTOU", "CONT", "WINCH", "PIPE", "XCPU")
NOTES_SIGNALS = f"""
for name in {SIGNALS}:
    signal.signal(getattr(signal, "SIG" + name), lambda n, _: os.write(1, b"got signal %d\\n" % n))
"""


def test_signals_reach_it_as_they_reach_a_first_process(wc, server, start):
    line = ["--network=none", f"-eSETUP={NOTES_SIGNALS}", server]
    wc("snapshot", *READY, *line)
    container, _ = start(*line)
    docker("kill", "--signal=HUP", container)  # PID 1 ignores what it has no handler for.
    ask(container)
    for name in SIGNALS:
        before, said = logs(container), f"got signal {getattr(signal, 'SIG' + name):d}\n"
        docker("kill", f"--signal={name}", container)
        wait_for(lambda: logs(container).count(said) > before.count(said))  # noqa: B023


def test_an_image_that_is_committed_from_it_starts(wc, server, start, new_tag):
    line = ["--network=none", "--health-cmd=true", "--health-interval=100ms", server]
    wc("snapshot", *READY, *line)
    docker("commit", start(*line)[0], committed := new_tag())
    assert docker("run", "--rm", "--network=none", committed, "cat", "/tmp/starts") == "x"
    container = docker("run", "-d", "--network=none", committed)
    wait_for(lambda: docker("inspect", "-f", "{{.State.Health.Status}}", container) == "healthy")


def test_a_server_that_sends_itself_its_stop_signal_is_kept(wc, server, start):
    again = "signal.signal(15, signal.SIG_DFL), signal.raise_signal(15), os._exit(0)"
    line = ["--network=none", f"-eSETUP=sys.exit = lambda _: ({again})", server]
    assert "exits with 143 on its stop signal" in wc("snapshot", *READY, *line).stderr
