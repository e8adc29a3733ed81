import json
import uuid

import pytest

from tests.support import deploying, snapshots
from tests.support.images import docker
from tests.support.snapshots import ask, logs

pytestmark = pytest.mark.docker_cli


def test_a_service_is_restored_and_never_recreated_for_it(wc, server, tmp_path, store_path, start):
    service = {"image": server, "network_mode": "none", "stop_grace_period": "0s", "scale": 2}
    service["environment"] = {"ALWAYS_SLOW": "1", "DELAY": "6", "ANSWER": "'$$5'"}
    services = {"app": service, "odd": service | {"volumes": ["/anonymous"], "scale": 1}}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": services}))
    env = deploying.with_plugin(tmp_path) | {"COMPOSE_PROJECT_NAME": f"wc{uuid.uuid4().hex[:8]}"}
    env |= {"WARMCONTAINER_SNAPSHOT": "true", "WARMCONTAINER_READY": "tcp:8080"}

    def up():
        said = wc("compose", "--warm-service=app", "--warm-service=odd", "up", "-d", env=env).stderr
        snapshots.settle(store_path)
        return wc("compose", "ps", "-q", "app", env=env).stdout.split(), said

    try:
        first, said = up()
        assert "odd: starting from the caches, since no snapshot can work" in said
        variables = [f"-e{name}" for name in ("ALWAYS_SLOW=1", "DELAY=6", "ANSWER='$5'")]
        wc("snapshot", "--ready=tcp:8080", "--network=none", *variables, server)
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
        assert ask(restored[0]) and "starting" in logs(restored[0])
    finally:
        wc("compose", "down", "-v", env=env)
