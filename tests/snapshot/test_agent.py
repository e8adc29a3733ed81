"""A container resumes however it is started, loses nothing that it wrote, and gets only its own."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import docker as sdk
import pytest

import warmcontainer
from tests.support import images, snapshots
from tests.support.compose import project
from tests.support.engines import own_engine
from tests.support.images import docker
from tests.support.snapshots import HELD_HOOK, READY, agent_of, ask, job, logs
from tests.support.stand_in import wait_for

pytestmark = pytest.mark.docker_cli


def has_resumed(container):
    """Whether it has at each of its starts."""
    return ask(container) and "starting" not in logs(container)


def shell(container, script):
    return docker("exec", container, "sh", "-c", script)


def stop_and_start(container):
    docker("stop", container)
    docker("start", container)


def test_create_start_restart_and_the_commands_of_sablier_and_llama_swap(wc, server, start, listed):
    wc("snapshot", *READY, "--network=none", server)
    assert json.loads(wc("agent", "status", "--json").stdout)["state"] == "absent"
    container = wc("create", "--warm-snapshot", "--network=none", server).stdout.strip()
    docker("start", container)
    boot = ask(container)["boot"]
    docker("restart", container)
    assert ask(container)["boot"] == boot

    # Sablier asks the engine's API. llama-swap keeps `cmd` as its child until `cmdStop` has run.
    api = sdk.from_env().api
    api.stop(container)
    api.start(container)
    assert ask(container)["boot"] == boot
    docker("stop", container)
    with subprocess.Popen(["docker", "start", "--attach", container]) as child:
        wait_for(lambda: docker("ps", "-q", f"--filter=id={container}"))
        assert has_resumed(container), logs(container)
        docker("stop", container)
    assert child.returncode == 42 and listed()[0]["restores"] == 4
    assert "resumed" in wc("agent", "status").stdout


def test_a_restart_policy_resumes_it_until_it_has_crashed_twice(wc, server, start):
    line = ["--network=none", server]
    wc("snapshot", *READY, *line)
    container, _ = start("--restart=always", *line)
    for count in (1, 2):
        assert has_resumed(container), logs(container)
        docker("exec", container, "killall", "-9", "python3", check=False)
        wait_for(lambda: docker("inspect", "-f", "{{.RestartCount}}", container) == str(count))  # noqa: B023
        wait_for(lambda: docker("inspect", "-f", "{{.State.Status}}", container) == "running")
    assert not has_resumed(container) and "crashed soon after each of its last 2" in logs(container)


def test_plain_compose_and_the_python_api(wc, compose, server, start):
    project("compose.yaml", app={"image": server, "network_mode": "none"})
    wc("snapshot", *READY, "--network=none", server)
    compose("--warm-service=app", "create", env={"WARMCONTAINER_SNAPSHOT": "true"})
    for words in (["start"], ["restart"], ["stop"], ["up", "-d"]):
        docker("compose", *words)
        assert words == ["stop"] or has_resumed(docker("compose", "ps", "-q"))

    made = warmcontainer.run(server, detach=True, network_mode="none", warm_snapshot=True)
    assert has_resumed(made.id)
    made.restart()
    assert has_resumed(made.id)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_engine_that_starts_again(wc, server, monkeypatch, how):
    with own_engine(monkeypatch, server, snapshots.helper_image()) as engine:
        line = ["--network=none", server]
        wc("snapshot", *READY, *line)
        done = wc("run", "--warm-snapshot", "-d", "--restart=always", *line)
        assert "resumed in" in done.stderr, done.stderr
        container = done.stdout.strip()
        started = docker("inspect", "-f", "{{.State.StartedAt}}", container)
        engine.restart(how)
        wait_for(lambda: docker("inspect", "-f", "{{.State.StartedAt}}", container) != started)
        assert has_resumed(container), logs(container)


OWN_FILES = """
state["setting"] = open("/etc/setting").read()
state["extra file"] = os.path.exists("/etc/extra")
if not os.path.exists("/volume/db"):
    open("/volume/db", "w").write("empty")
state["db"] = open("/volume/db").read()
open("/etc/output", "w").write("first")
log = open("/volume/app.log", "a", buffering=1)
os.path.exists("/opt/junk") and __import__("shutil").rmtree("/opt/junk")
"""


@pytest.fixture
def keeper(wc, helper, new_tag, tmp_path, gpu):
    """The line of a server with files of its own, whose snapshot has been taken."""
    files = {"etc/setting": "one", "opt/junk/a": ""}
    image = snapshots.server_image(new_tag(), tmp_path / "image", files, ["VOLUME /volume"])
    line = ["--network=none", *snapshots.driver_flags(tmp_path / "driver"), f"-eSETUP={OWN_FILES}"]
    wc("snapshot", "--ready=tcp:8080", *line, "-eANSWER=print('asked', file=log)", image)
    return [*line, "-eANSWER=print('asked', file=log)", image]


def test_what_it_wrote_stays_through_a_resume_and_through_a_failed_one(keeper, start, tmp_path):
    container, _ = start(*keeper)
    ask(container)
    shell(container, "echo a >/volume/new; echo b >/etc/new; echo later >/etc/output")
    written = "cat /volume/new /etc/new /etc/output /volume/db /volume/app.log"
    stop_and_start(container)
    assert has_resumed(container), logs(container)
    assert shell(container, written).split() == ["a", "b", "later", "emptyasked", "asked"]

    (tmp_path / "driver/fail-restore").touch()
    stop_and_start(container)
    assert not has_resumed(container)
    assert shell(container, written).split() == ["a", "b", "firstemptyasked", "asked", "asked"]
    (tmp_path / "driver/fail-restore").unlink()
    stop_and_start(container)
    assert ask(container) and logs(container).count("starting\n") == 1


@pytest.mark.parametrize(
    ("change", "path", "seen"),
    [
        ("printf row >/volume/db", "/volume/db", {"db": "row"}),
        ("printf two >/etc/setting", "/etc/setting", {"setting": "two"}),
        ("touch /etc/extra", "/etc/extra", {"extra file": True}),
        ("mkdir /opt/junk; touch /opt/junk/mine", "/opt/junk", {}),
    ],
)
def test_a_change_to_what_it_depends_on_starts_it_afresh(keeper, start, listed, change, path, seen):
    container, _ = start(*keeper)
    shell(container, change)
    stop_and_start(container)
    assert seen.items() <= ask(container).items()
    assert f"the container has changed its file {path}" in logs(container)
    assert not listed()[0]["stale"] and "resumed in" in start(*keeper)[1]


def test_a_device_in_the_place_of_its_log_is_not_opened_for_it(keeper, start):
    container, _ = start(*keeper)
    shell(container, "rm /volume/app.log; mknod /volume/app.log c 1 3")
    stop_and_start(container)
    assert not has_resumed(container) and "/volume/app.log has been replaced" in logs(container)


def test_each_line_keeps_its_own_limit(wc, server, start):
    answer = "-eANSWER=__import__('resource').getrlimit(8)[1]"
    for size in (1 << 16, 1 << 20):
        line = ["--network=none", f"--ulimit=memlock={size}", answer, server]
        wc("snapshot", *READY, *line)
        container, said = start(*line)
        assert "resumed in" in said and ask(container)["extra"] == size


def test_a_line_with_low_limits_keeps_no_other_from_resuming(wc, server, start):
    low = ["--ulimit=memlock=4096", "--ulimit=core=0", "--ulimit=nofile=4096"]
    wc("snapshot", *READY, "--network=none", server)
    wc("snapshot", *READY, "--network=none", *low, server)
    assert "resumed in" in start("--network=none", *low, server)[1]
    assert "resumed in" in start("--network=none", server)[1]


def test_a_line_resumes_with_a_limit_above_the_engines_default(wc, server, store_path, monkeypatch):
    low = {"default-ulimits": {"memlock": {"Name": "memlock", "Soft": 4096, "Hard": 4096}}}
    with own_engine(monkeypatch, server, snapshots.helper_image(), settings=low):
        line, agents = ["--network=none", "--ulimit=memlock=65536", server], set()
        wc("snapshot", *READY, *line)
        for _ in range(2):
            assert "resumed in" in wc("run", "--warm-snapshot", "-d", *line).stderr
            agents.add(docker("inspect", "-f", "{{.Id}}", agent_of(store_path)))
        assert len(agents) == 1


def test_a_snapshot_that_is_taken_again_serves_the_same_container(wc, server, start, tmp_path):
    images.write_files(tmp_path, {"model/weights": "one"})
    line = ["--network=none", f"-v{tmp_path}/model:/model:ro", server]
    wc("snapshot", *READY, *line)
    container, _ = start(*line)
    images.write_files(tmp_path, {"model/weights": "two"})
    wc("snapshot", *READY, *line)
    stop_and_start(container)
    assert ask(container)["weights"] == "two" and has_resumed(container)


@pytest.mark.parametrize("trouble", ["stop", "pause", "rm"])
def test_without_a_working_agent_it_starts_afresh_and_says_so_once(
    wc, server, start, store_path, trouble
):
    wc("snapshot", *READY, "--network=none", server)
    container, _ = start("--network=none", server)
    if trouble == "stop":
        assert "removed the agent" in wc("agent", "stop").stdout
    else:
        docker(*{"pause": ["pause"], "rm": ["rm", "-f"]}[trouble], agent_of(store_path))
    assert ("agent does not run" in wc("doctor", status=None).stdout) == (trouble != "stop")
    assert has_resumed(container), logs(container)
    stop_and_start(container)
    assert ask(container)["starts"] == "xx" and logs(container).count("no agent has answered") == 1
    assert "resumed in" in start("--network=none", server)[1]


def test_an_upgrade_replaces_it_and_the_last_snapshot_takes_it_along(
    wc, program, server, start, store_path, tmp_path
):
    wc("snapshot", *READY, "--network=none", server)
    container, _ = start("--network=none", server)
    before = docker("inspect", "-f", "{{.Id}}", agent_of(store_path))
    subprocess.run(["cp", "-r", images.REPO / "warmcontainer", images.REPO / "templates", tmp_path])
    with open(tmp_path / "warmcontainer/helper/agent.py", "a") as file:
        file.write("# A later release.\n")
    assert "resumed in" in start("--network=none", server, env={"PYTHONPATH": str(tmp_path)})[1]
    assert docker("inspect", "-f", "{{.Id}}", agent_of(store_path)) != before
    assert "upgrades it" in wc("agent", "status").stdout and has_resumed(container)
    stop_and_start(container)
    assert has_resumed(container), logs(container)
    assert docker("inspect", "-f", "{{.HostConfig.NetworkMode}}", agent_of(store_path)) == "none"

    wc("cache", "prune", "--max-size=0")
    assert "There is no agent" in wc("agent", "status").stdout and has_resumed(container)


def test_anothers_ticket_and_nonsense_get_a_container_nothing(wc, server, start, store_path):
    line = ["--network=none", "-eTOKEN=hunter2", server]
    wc("snapshot", *READY, *line)
    container, _ = start(*line)
    token = docker(
        "inspect", "-f", '{{index .Config.Labels "io.warmcontainer.snapshot"}}', container
    )
    copy = ["run", "-d", "--init", "--network=none", f"--volumes-from={container}"]
    copy += ["--tmpfs=/var/cache/warmcontainer/.state", "-eTRITON_CACHE_DIR=/tmp"]
    others = [
        docker(*copy, f"-eWARMCONTAINER_INIT=restore {ticket}", server)
        for ticket in (token, "0" * 24, f"../tickets/{token}")
    ]
    assert all(ask(other)["boot"] != ask(container)["boot"] for other in others)
    assert "its snapshot is another container's" in logs(others[0])

    # It claims to wait again, to be halfway through a restore, and then says rubbish.
    ring = "for n in $(seq 200); do cat /var/cache/warmcontainer/.bell/bell; done"
    pid = shell(container, "pidof python3")
    for word in ("waiting", "changing", "$(head -c 9999 /dev/urandom)", "resumed"):
        shell(container, f'echo "{word}" >/var/cache/warmcontainer/.state/state; {ring}')
        docker("restart", agent_of(store_path))
    assert "resumed in" in start(*line)[1]
    assert shell(container, "pidof python3") == pid and has_resumed(container)
    assert "hunter2" not in docker("logs", agent_of(store_path))


@pytest.mark.parametrize("hooks", [[], [HELD_HOOK, "http://localhost:8080/reseed"]])
def test_clients_wait_through_the_restore_and_its_hooks(
    wc, gpu, server, start, bridge, tmp_path, hooks
):
    driver = tmp_path / "driver"
    line = [bridge, *snapshots.driver_flags(driver), server]
    wc("snapshot", "--ready=tcp:8080", *(f"--after-restore={hook}" for hook in hooks), *line)
    for name in ("hang-restore", "hold"):
        (driver / name).touch()
    (driver / "calls").write_text("")
    container, _ = start("-p127.0.0.1::8080", *line, waits=False)
    address = docker("port", container, "8080").rpartition(":")

    def client():
        with socket.create_connection((address[0], int(address[2])), 60) as link:
            link.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return json.loads(link.makefile().read().partition("\n\n")[2])

    with ThreadPoolExecutor(8) as pool:
        wait_for(lambda: (driver / "calls").read_text())
        waiting = [pool.submit(client) for _ in range(4)]
        (driver / "hang-restore").unlink()
        if hooks:
            wait_for(lambda: "hook waits" in logs(container))
            waiting += [pool.submit(client) for _ in range(4)]
            wait_for(lambda: shell(container, "netstat -tn | grep -c :8080 || true") == "8")
        (driver / "hold").unlink()
    assert {bool(each.result()["seed"]) for each in waiting} == {bool(hooks)}
    assert shell(container, "cat /proc/sys/net/ipv4/tcp_migrate_req") == "0"


def test_it_waits_for_the_last_model_to_leave_the_gpu(wc, gpu, server, start, tmp_path):
    own = os.urandom(6).hex()
    setup = f"open('/proc/self/comm', 'w').write('{own}')\n"
    setup += f"print('{own} {100 << 20}', file=open('/usr/local/nvidia/memory', 'w'), flush=True)"
    line = ["--network=none", *snapshots.driver_flags(gpu.folder), f"-eSETUP={setup}", server]
    wc("snapshot", *READY, *line)
    (gpu.folder / "memory").write_text(f"another {(80 << 30) - (1 << 20)}\n")
    (gpu.folder / "calls").write_text("")
    container, _ = start(*line, waits=False)
    wait_for(lambda: own in docker("top", container, "-o", "pid,comm"))
    assert not shell(container, "timeout 1 wget -qO- http://127.0.0.1:8080/ || true")
    assert (gpu.folder / "calls").read_text() == ""
    (gpu.folder / "memory").write_text("")
    assert has_resumed(container), logs(container)


def test_a_job_that_is_started_again_runs_once_each_time(wc, server, start):
    line = ["--network=none", server, *job("print('afresh', flush=True)", "print('worked')")]
    wc("snapshot", *line)
    container = wc("create", "--warm-snapshot", *line).stdout.strip()
    assert [docker("start", "--attach", container) for _ in range(4)] == ["worked"] * 4
