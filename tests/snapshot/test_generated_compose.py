"""Plain Compose makes containers that resume, from an override of `generate compose --snapshot`."""

import json

import pytest

from tests.support import images, snapshots
from tests.support.images import docker
from tests.support.snapshots import READY, ask, logs
from tests.support.stand_in import wait_for


@pytest.fixture
def project(compose, server, start, tmp_path):
    images.write_files(tmp_path, {"model/weights": "one", ".env": "WORD=hunter2-secret\n"})
    app = {"image": server, "network_mode": "none", "stop_grace_period": "0s", "ipc": "host"}
    app |= {"volumes": ["./model:/model:ro"], "environment": {"ANSWER": "'${WORD}'"}}
    app["healthcheck"] = {"test": "test -n '${WORD}'", "interval": "1s"}

    def write(**changes):
        (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"app": app | changes}}))

    write()
    yield write
    docker("compose", "down", "-v", check=False)


GENERATE = ["generate", "compose", "--from=compose.yaml", "--service=app", "--snapshot"]


def up(*words):
    docker("compose", "up", "-d", "--force-recreate", *words)
    found = docker("compose", "ps", "-q", "app").split()
    return [(ask(container), logs(container)) for container in found]


def test_every_container_resumes_until_its_service_changes(wc, project, server, tmp_path):
    assert "there is no snapshot yet" in wc(*GENERATE, status=1).stderr
    wc("compose", "snapshot", *READY, "app")
    wc(*GENERATE, "-o", "compose.override.yaml")
    assert "hunter2" not in (tmp_path / "compose.override.yaml").read_text()
    started = [*up("--scale=app=2"), *up()]
    assert len({answer["boot"] for answer, _ in started}) == 1, started
    assert not any("starting" in log for _, log in started)
    (container,) = docker("compose", "ps", "-q", "app").split()
    wait_for(lambda: docker("inspect", "-f", "{{.State.Health.Status}}", container) == "healthy")
    assert "resumed" in wc("agent", "status").stdout
    assert "leave that file out" in wc("compose", "snapshot", *READY, "app", status=1).stderr

    for changes, named in (
        ({"environment": {"ANSWER": "2"}}, "the variable ANSWER"),
        ({"command": ["python3", "/server.py", "more"]}, "its command"),
        ({"volumes": ["./model:/model:ro", "./model:/more"]}, "the mount at /more"),
        ({"mem_limit": "1g"}, "its limits on memory and CPU"),
    ):
        project(**changes)
        ((_, log),) = up()
        assert f"since {named} has changed" in log
    project()
    assert "starting" not in up()[0][1]

    docker("compose", "down")
    snapshots.server_image(server, tmp_path / "rebuilt", {"new": ""})
    assert "since its image has changed" in up()[0][1]
    docker("compose", "down")
    wc("cache", "prune", "--max-size=0")
    assert up()[0][0]["weights"] == "one"
