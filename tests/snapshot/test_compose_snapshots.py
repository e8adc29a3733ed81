import json
import uuid

import pytest

from tests.support import deploying, images, snapshots
from tests.support.compose import project, sleeper
from tests.support.images import docker
from tests.support.snapshots import ask, logs

pytestmark = pytest.mark.docker_cli


def test_a_service_is_restored_and_never_recreated_for_it(wc, server, tmp_path, store_path, start):
    service = {"image": server, "network_mode": "none", "stop_grace_period": "0s", "scale": 2}
    service |= {"shm_size": "1g", "cap_add": ["NET_RAW"], "ulimits": {"nofile": 900}}
    service["environment"] = {"ANSWER": "'$$5'"}
    services = {"app": service, "odd": service | {"configs": ["inline"], "scale": 1}}
    document = {"services": services, "configs": {"inline": {"content": "text"}}}
    (tmp_path / "compose.yaml").write_text(json.dumps(document))
    env = deploying.with_plugin(tmp_path) | {"COMPOSE_PROJECT_NAME": f"wc{uuid.uuid4().hex[:8]}"}
    env |= {"WARMCONTAINER_SNAPSHOT": "true", "WARMCONTAINER_READY": "tcp:8080"}

    def up():
        said = wc("compose", "--warm-service=app", "--warm-service=odd", "up", "-d", env=env).stderr
        snapshots.settle(store_path)
        return wc("compose", "ps", "-q", "app", env=env).stdout.split(), said

    try:
        first, said = up()
        assert "odd: starting from the caches, since no snapshot can work" in said
        assert "compose snapshot SERVICE` takes one" in said
        variables = ["-eANSWER='$5'"]
        flags = ["--network=none", "--shm-size=1024m", "--cap-add=net_raw", "--ulimit=nofile=900"]
        wc("snapshot", "--ready=tcp:8080", *flags, *variables, server)
        assert up()[0] == first
        wc("compose", "down", "-v", env=env)
        restored, said = up()
        assert "app: restoring the snapshot" in said
        assert ask(restored[0]) == ask(restored[1])
        assert ask(restored[0])["extra"] == "$5"
        assert "starting" not in logs(restored[0])
        assert up()[0] == restored
        docker("stop", *restored)
        assert up()[0] == restored
        assert ask(restored[0]) and "starting" not in logs(restored[0])
    finally:
        wc("compose", "down", "-v", env=env)


def test_compose_snapshot_takes_a_services_beside_its_running_container(
    wc, compose, server, store_path, start
):
    app = {"image": server, "stop_grace_period": "0s", "volumes": ["./model:/model:ro"]}
    app |= {"network_mode": "none", "tty": True, "stdin_open": True, "ipc": "host"}
    app["healthcheck"] = {"test": "wget -qO- http://127.0.0.1:8080/health", "interval": "10ms"}
    images.write_files(".", {"model/weights": "one"})
    project("other.yaml", app=app, snapshot=sleeper(server))
    line, env = ["-f", "other.yaml", "--warm-service=app"], {"WARMCONTAINER_SNAPSHOT": "true"}
    compose(*line, "up", "-d")
    running = compose(*line, "ps", "-aq").stdout
    assert compose(*line, "--verbose", "ps", "-q", "snapshot").stdout in running
    assert "no such service" in compose(*line, "snapshot", "ap", status=1).stderr
    assert "kept a snapshot" in compose(*line, "snapshot", "--ready", "tcp:8080", "app").stdout
    assert compose(*line, "ps", "-aq").stdout == running

    compose(*line, "up", "-d", "--force-recreate", "app", env=env)
    snapshots.settle(store_path)
    restored = compose(*line, "ps", "-q", "app").stdout.strip()
    assert ask(restored)["weights"] == "one" and "starting" not in logs(restored)
