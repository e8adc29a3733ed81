"""Snapshots and running containers fit one host only, so the release's own code makes them here."""

import json
import uuid

import pytest

from tests.support import deploying, images, releases, snapshots
from tests.support.commands import runner
from tests.support.compose import project
from tests.support.images import docker
from tests.support.snapshots import ask, logs
from tests.support.stand_in import wait_for

pytestmark = pytest.mark.docker_cli


@pytest.fixture
def released():
    return runner(releases.program_of("c591ac1"))


def test_its_snapshot_is_listed_and_resumes(released, wc, new_tag, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMCONTAINER_SNAPSHOT_IMAGE", snapshots.helper_image())
    images.write_files(tmp_path, {"model/weights": "one"})
    image = snapshots.server_image(new_tag(), tmp_path / "image")
    line = ["--network=none", "--shm-size=1g", f"-v{tmp_path}/model:/model:ro", "-eDELAY=6", image]
    hook = "--after-restore=http://localhost:8080/reseed"
    released("snapshot", "--ready=tcp:8080", hook, *line)

    wc("cache", "prune")
    (listed,) = json.loads(wc("cache", "ls", "--json").stdout)["snapshots"]
    assert listed["made_by"]["release"] == "0.3.0" and not listed["stale"]
    container = wc("run", "--warm-snapshot", "-d", *line).stdout.strip()
    snapshots.settle(tmp_path / "store")
    answer = ask(container)
    assert answer["weights"] == "one" and answer["intact"]
    assert "starting" not in logs(container) and "asked /reseed" in logs(container)
    assert docker("exec", container, "cat", "/tmp/starts") == "x"
    docker("stop", "--time=60", container)
    assert docker("wait", container) == "42"

    wc("snapshot", "--ready=tcp:8080", *line, env={"WARMCONTAINER_SNAPSHOT_SPEEDUP": "0"})
    (replaced,) = json.loads(wc("cache", "ls", "--json").stdout)["snapshots"]
    assert replaced["id"] != listed["id"]
    docker("rm", "-f", container)
    wc("cache", "prune", "--max-size=0")


def test_its_running_project_is_left_alone(released, wc, image, tmp_path):
    service = {"image": image, "command": "sleep 300", "network_mode": "none"}
    service["stop_grace_period"] = "0s"
    services = {"db": service, "gpu": service | {"devices": ["/dev/null:/dev/nvidia0"]}}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": services}))
    env = deploying.with_plugin(tmp_path) | {"COMPOSE_PROJECT_NAME": f"wc{uuid.uuid4().hex[:8]}"}
    released("compose", "up", "-d", env=env)
    containers = released("compose", "ps", "-q", env=env).stdout.split()
    assert len(containers) == 2

    for words in (["up", "-d"], ["create"], ["scale", "gpu=2"], ["up", "-d", "--no-deps", "gpu"]):
        assert "up -d --force-recreate gpu`" in wc("compose", *words, env=env, status=1).stderr
    for words in (
        ["up", "-d", "--no-recreate"],
        ["up", "-d", "db"],
        ["run", "--rm", "gpu", "true"],
    ):
        wc("compose", *words, env=env)
    assert wc("compose", "ps", "-aq", env=env).stdout.split() == containers
    wc("compose", "exec", "-T", "gpu", "sh", "-c", "touch $TRITON_CACHE_DIR/entry", env=env)
    assert list(tmp_path.glob("store/caches/*/*/data/triton/entry"))

    wc("compose", "up", "-d", "--force-recreate", "gpu", env=env)
    wc("compose", "up", "-d", env=env)
    wc("compose", "exec", "-T", "gpu", "sh", "-c", "ls $TRITON_CACHE_DIR/entry", env=env)


def test_its_snapshot_of_a_service_resumes(released, compose, new_tag, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMCONTAINER_SNAPSHOT_IMAGE", snapshots.helper_image())
    for name, value in {"SNAPSHOT": "true", "READY": "tcp:8080"}.items():
        monkeypatch.setenv(f"WARMCONTAINER_{name}", value)
    images.write_files(tmp_path, {"model/weights": "one", "more/file": ""})
    app = {"image": snapshots.server_image(new_tag(), tmp_path / "image"), "shm_size": "1g"}
    app |= {"volumes": ["./more:/more:ro", "./model:/model:ro"], "ulimits": {"nofile": 900}}
    app |= {"network_mode": "none", "stop_grace_period": "0s", "healthcheck": {"test": "true"}}
    project("compose.yaml", app=app | {"environment": {"ALWAYS_SLOW": "1", "DELAY": "6"}})
    released("compose", "--warm-service=app", "up", "-d")
    wait_for(lambda: list(tmp_path.glob("store/snapshots/*/snapshot.json")), 180)
    snapshots.settle(tmp_path / "store")

    said = compose("--warm-service=app", "up", "-d", "--force-recreate").stderr
    assert "restoring the snapshot" in said
    snapshots.settle(tmp_path / "store")
    container = compose("ps", "-q").stdout.strip()
    assert ask(container)["weights"] == "one" and "starting" not in logs(container)
