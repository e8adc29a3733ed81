"""Whatever a fresh container would find changed ends a snapshot, and every command says so."""

import json
import mmap
import os
import subprocess
import uuid

import pytest

from tests.support import images, snapshots
from tests.support.images import docker
from tests.support.snapshots import READY, ask, job, logs

pytestmark = pytest.mark.docker_cli


@pytest.fixture
def mount():
    points = []

    def make(*words):
        subprocess.run(["mount", *words], check=True)
        points.append(words[-1])

    yield make
    for point in points:
        subprocess.run(["umount", "--lazy", point])


def test_no_kind_of_mount_hides_a_change(wc, server, start, tmp_path, mount):
    places = {"disk": "/data/models/w", "shm": "/dev/shm/m/w", "nfs": "/nfs/w", "ram": "/ram/w"}
    for name in ("data/models", *places):
        (tmp_path / name).mkdir(parents=True)
    mount("--bind", tmp_path / "disk", tmp_path / "data/models")
    mount("-t", "tmpfs", "none", tmp_path / "ram")
    device = f"volume-opt=type=none,volume-opt=o=bind,volume-opt=device={tmp_path}/nfs"
    line = ["--rm", "--network=none", f"--mount=type=volume,dst=/nfs,{device}"]
    line += [f"-v{tmp_path}/{m}:ro" for m in ("data:/data", "shm:/dev/shm/m", "ram:/ram")]
    line += [server, *job(f"seen = ' '.join(open(p).read() for p in {list(places.values())})")]
    images.write_files(tmp_path, {f"{name}/w": "old" for name in places})

    for number, name in enumerate(places):
        wc("snapshot", *line)
        with open(tmp_path / name / "w", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
            view[:] = view[:].replace(b"old", b"new")
        done = wc("run", "--warm-snapshot", *line)
        assert done.stdout.split()[number] == "new" and f"{places[name]} has" in done.stderr


def test_a_seccomp_file_and_the_clis_proxies_count(wc, server, start, tmp_path):
    def write(proxy, *denied):
        rule = {"names": ["reboot", *denied], "action": "SCMP_ACT_ERRNO"}
        profile = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}
        config = {"proxies": {"default": {"httpProxy": proxy}}}
        files = {"filter.json": profile, "cli/config.json": config}
        images.write_files(tmp_path, {name: json.dumps(value) for name, value in files.items()})

    line = ["--rm", "--network=none", "--security-opt=seccomp=filter.json", server]
    line += job("", "print(os.environ['HTTP_PROXY'], os.system('mkdir /tmp/x') == 0)")
    env = {"DOCKER_CONFIG": str(tmp_path / "cli")}
    write("http://old.invalid")
    wc("snapshot", *line, env=env)
    write("http://new.invalid")
    assert wc("run", "--warm-snapshot", *line, env=env).stdout == "http://new.invalid True\n"
    write("http://old.invalid", "mkdir", "mkdirat")
    assert wc("run", "--warm-snapshot", *line, env=env).stdout == "http://old.invalid False\n"


def test_what_the_program_cannot_observe_does_not_count(wc, server, start, new_tag):
    wc("snapshot", *READY, "--network=none", server)
    docker("tag", server, retagged := new_tag("2"))
    relabelled = new_tag("3", server.partition(":")[0])
    recipe, env = f"FROM {server}\nLABEL a=b", {**os.environ, "DOCKER_BUILDKIT": "0"}
    docker("build", "-q", "-t", relabelled, "-", input=recipe, env=env)
    for image in (retagged, relabelled):
        container, _ = start("--network=none", "--log-opt=max-size=1m", "--label=c=d", image)
        assert ask(container) and "starting" not in logs(container)


def test_a_neighbour_that_was_looked_up_must_not_have_moved(wc, server, bridge, image):
    def neighbour(name):
        return docker("run", "-d", bridge, f"--network-alias={name}", image, "sleep", "999")

    def resumes():
        done = wc("run", "--warm-snapshot", *line)
        assert done.stdout.splitlines()[-1] == "True", done.stderr
        return "looked up" not in done.stdout

    before = "address = socket.gethostbyname('db'); print('looked up', flush=True)"
    line = ["--rm", bridge, server, *job(before, "print(address == socket.gethostbyname('db'))")]
    database, other = neighbour("db"), neighbour("other")
    wc("snapshot", *line)
    docker("rm", "-f", other)
    assert resumes()
    docker("rm", "-f", database)
    neighbour("someone-else"), neighbour("db")
    assert not resumes()
    assert "the name db gave" in wc("cache", "ls").stdout


def test_its_own_address_and_a_busy_connection_are_refused_by_name(wc, server, bridge, image):
    docker("run", "-d", bridge, "--network-alias=db", image, "nc", "-ll", "-p80", "-e", "cat")
    before = "own = socket.create_server((socket.gethostbyname(socket.gethostname()), 90))\n"
    before += "other = socket.create_connection(('db', 80))\n"
    before += "if not os.fork():\n    while other.send(b'x'): other.recv(1)"
    said = wc("snapshot", bridge, server, *job(before), status=1).stderr
    assert "bound to the container's address" in said and "port 80 in use" in said


def test_an_idle_connection_comes_back_closed_and_is_listed(wc, server, bridge, image):
    docker("run", "-d", bridge, "--network-alias=hub", image, "nc", "-ll", "-p80", "-e", "cat")
    before = "import select; kept = socket.create_connection(('hub', 80)); kept.send(b'x')"
    after = "print(bool(select.select([kept], [], [], 0)[0]))\n"
    after += "try: kept.send(b'x')\nexcept ConnectionError: print('closed')\n"
    after += "new = socket.create_connection(('hub', 80)); new.send(b'y'); print(new.recv(1))"
    line = ["--rm", bridge, server, *job(before, after)]
    assert "port 80. Each copy finds" in wc("snapshot", *line).stderr
    assert wc("run", "--warm-snapshot", *line).stdout == "True\nclosed\nb'y'\n"


@pytest.mark.parametrize(
    "ending",
    ["kept.send(b'x'); kept.recv(1); kept.send(b'y')", "kept.shutdown(socket.SHUT_WR)"],
    ids=["reset", "shut by both"],
)
def test_a_connection_that_has_ended_is_no_obstacle(wc, server, bridge, image, ending):
    docker("run", "-d", bridge, "--network-alias=hub", image, "nc", "-ll", "-p80", "-e", "true")
    before = f"""
import contextlib, select
kept = socket.create_connection(('hub', 80))
with contextlib.suppress(ConnectionError):
    {ending}
time.sleep(0.5)
print('afresh', flush=True)
"""
    after = "print(bool(select.select([kept], [], [], 0)[0]))\n"
    after += "try: kept.send(b'x')\nexcept ConnectionError: print('closed')\n"
    line = ["--rm", bridge, server, *job(before, after)]
    wc("snapshot", *line)
    docker("run", "-d", bridge, image, "sleep", "999")  # It takes the old address.
    assert wc("run", "--warm-snapshot", *line).stdout == "True\nclosed\n"


def test_it_talks_to_itself_and_knows_its_old_name_at_a_new_address(wc, server, bridge):
    before = "name = socket.gethostname(); me = os.getenv('VLLM_HOST_IP', name)\n"
    before += "own = socket.create_server((me, 90)); near = socket.create_connection((me, 90))\n"
    before += "far = own.accept()[0]; print('afresh', flush=True)"
    after = "address = socket.gethostbyname\n"
    after += "print(near.send(b'x'), far.recv(1), address(name) == address(socket.gethostname()))"
    line = ["--rm", bridge, server, *job(before, after)]
    wc("snapshot", *line)
    assert wc("run", "--warm-snapshot", *line).stdout == "1 b'x' True\n"


def test_every_command_shows_a_stale_snapshot_and_it_is_removed_alone(
    wc, server, start, tmp_path, listed
):
    images.write_files(tmp_path, {"model/weights": "one"})
    line = ["--network=none", f"-v{tmp_path}/model:/model:ro", server]
    other = ["--network=none", server, "python3", "/server.py", "--api-key", "hunter2-secret"]
    stale_id = json.loads(wc("snapshot", "--json", *READY, *line).stdout).get("id")
    wc("snapshot", *READY, *other)
    assert "resumed in" in start(*line)[1]
    (tmp_path / "model/weights").write_text("two")
    assert "stale: the mounted file /model/weights has changed" in wc("cache", "ls").stdout

    assert "warning: starting from the caches, since the snapshot no longer fits" in start(*line)[1]
    said = start(*line)[1]
    assert "its snapshot is stale" in said and "restoring" not in said
    (stats,) = json.loads(wc("stats", "--json").stdout)["caches"]
    assert (stats["restores"], stats["afresh_starts"], stats["stale_snapshots"]) == (1, 2, 1)
    assert "what `snapshot` measured" in stats["saved_method"]
    assert f"{stale_id}, of {server}: stale" in wc("doctor", status=None).stdout

    wc("cache", "rm", stale_id)
    (left,) = listed()
    assert left["command"] == "python3 /server.py --api-key ***" and not left["stale"]
    assert left["made_by"]["criu"].startswith("4.") and left["made_by"]["kernel"]


def test_it_outlives_its_helper_image(wc, server, start, new_tag, tmp_path, store_path):
    mark = {"etc/packages-from": uuid.uuid4().hex}
    own = images.derived(snapshots.helper_image(), new_tag(), tmp_path / "helper", mark)
    wc("snapshot", *READY, "--network=none", server, env={"WARMCONTAINER_SNAPSHOT_IMAGE": own})
    docker("rmi", "-f", image_id := docker("images", "-q", own))
    container, _ = start("--network=none", server)
    assert ask(container) and "starting" not in logs(container)
    docker("rm", "-f", container)
    wc("cache", "prune", "--max-size=0")
    docker("rmi", "-f", image_id, check=False)
    assert not [*store_path.glob("snapshots/*/*"), *store_path.glob("agent/notes/*")]


def test_an_added_field_is_accepted_and_a_newer_format_is_listed_and_kept(
    wc, server, start, store_path, listed
):
    wc("snapshot", *READY, "--network=none", server)
    (path,) = store_path.glob("snapshots/*/snapshot.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"added": 1}))
    wc("cache", "prune")
    assert "resumed in" in start("--network=none", server)[1]

    path.write_text(json.dumps(record | {"format": 99}))
    wc("cache", "prune", "--max-size=0")
    (row,) = listed()
    assert row["problem"] == "a newer release made it" and row["size_bytes"] > 1 << 20
    wc("cache", "rm", row["id"])
    assert listed() == []


def test_one_failed_up_of_three_replicas_is_one_attempt(
    wc, compose, gpu, server, start, tmp_path, store_path, listed
):
    flags = snapshots.driver_flags(driver := tmp_path / "driver")
    app = {"image": server, "network_mode": "none", "stop_grace_period": "0s", "scale": 3}
    app |= {"devices": ["/dev/null:/dev/nvidia0"], "volumes": [f"{driver}:/usr/local/nvidia"]}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"app": app}}))
    wc("snapshot", *READY, "--network=none", *flags, server)
    (driver / "fail-restore").touch()
    assert "restoring" in compose("up", "-d", env={"WARMCONTAINER_SNAPSHOT": "true"}).stderr
    snapshots.settle(store_path)
    assert not listed()[0]["set_aside"] and listed()[0]["afresh_starts"] == 3
