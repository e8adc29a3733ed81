"""A restored container is not checked, and so is not healthy, until its hooks have ended."""

import json
import shlex
import time
import uuid

import pytest

from tests.support import deploying, snapshots
from tests.support.images import docker
from tests.support.snapshots import HELD_HOOK, READY, logs
from tests.support.stand_in import wait_for

pytestmark = pytest.mark.docker_cli

# Its words show that no shell reads them a second time.
CHECK = ["wget", "-qO-", "http://127.0.0.1:8080/health?$a&b='c'"]
IN_IMAGE = f"HEALTHCHECK --interval=200ms CMD {json.dumps(CHECK)}"
HOOKS = [HELD_HOOK, "http://localhost:8080/wake"]


def health(container):
    return docker("inspect", "-f", "{{.State.Health.Status}}", container)


def assert_checked_only_after_hooks(container, hold):
    wait_for(lambda: "hook waits" in logs(container))
    time.sleep(1)  # Several checks are due meanwhile.
    assert health(container) == "starting"
    hold.unlink()
    wait_for(lambda: health(container) == "healthy")
    said = logs(container).splitlines()
    assert said[:3] == ["hook waits", "asked /wake", "asked /health?$a&b='c'"]


@pytest.fixture
def checked_server(helper, new_tag, tmp_path):
    return snapshots.server_image(new_tag(), tmp_path / "image", changes=[IN_IMAGE])


@pytest.mark.parametrize("own", [[], [f"--health-cmd={shlex.join(CHECK)}"]], ids=["image", "flag"])
def test_run(wc, checked_server, start, tmp_path, own):
    line = ["--network=none", f"-v{tmp_path}/marks:/usr/local/nvidia", *own]
    line += ["-eANSWER=open('/tmp/starts').read()", checked_server]
    (tmp_path / "marks").mkdir()
    wc("snapshot", "--ready=tcp:8080", *(f"--after-restore={hook}" for hook in HOOKS), *line)
    (tmp_path / "marks/hold").touch()
    container, _ = start(*line, waits=False)
    assert_checked_only_after_hooks(container, tmp_path / "marks/hold")

    docker("exec", container, "rm", "/tmp/starts")  # Now the server fails every request.
    wait_for(lambda: health(container) == "unhealthy")
    docker("restart", container)
    wait_for(lambda: health(container) == "healthy")


def test_a_check_that_is_turned_off_stays_off(wc, checked_server, start):
    line = ["--network=none", "--no-healthcheck", checked_server]
    wc("snapshot", *READY, *line)
    container, said = start(*line)
    assert "restoring the snapshot" in said
    assert docker("inspect", "-f", "{{.Config.Healthcheck.Test}}", container) == "[NONE]"


def test_an_image_without_a_shell_still_becomes_healthy(wc, checked_server, new_tag, start):
    image, name = new_tag(), f"wc-{uuid.uuid4().hex[:8]}"
    docker("run", f"--name={name}", "--network=none", checked_server, "rm", "/bin/sh")
    docker("commit", '--change=CMD ["python3", "/server.py"]', name, image)
    docker("rm", name)
    wc("snapshot", *READY, "--network=none", image)
    container, said = start("--network=none", image)
    assert "restoring the snapshot" in said
    wait_for(lambda: health(container) != "starting")
    assert health(container) == "healthy"


@pytest.mark.parametrize(
    ("own", "flags"),
    [
        ({}, []),
        ({"test": shlex.join(CHECK).replace("$", "$$")}, [f"--health-cmd={shlex.join(CHECK)}"]),
        ({"disable": True}, ["--no-healthcheck"]),
    ],
    ids=["image", "service", "disabled"],
)
def test_compose(wc, checked_server, start, tmp_path, own, flags):
    service = {"image": checked_server, "network_mode": "none", "stop_grace_period": "0s"}
    service |= {"volumes": ["./marks:/usr/local/nvidia:ro"], "healthcheck": own}
    (tmp_path / "marks").mkdir()
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"app": service}}))
    config = {"snapshot": True, "ready": "tcp:8080", "after_restore": HOOKS}
    (tmp_path / "warmcontainer.yaml").write_text(json.dumps(config))
    env = deploying.with_plugin(tmp_path) | {"COMPOSE_PROJECT_NAME": f"wc{uuid.uuid4().hex[:8]}"}
    env["WARMCONTAINER_CONFIG"] = str(tmp_path / "warmcontainer.yaml")
    up = ("compose", "--warm-service=app", "up", "-d")
    try:
        line = ["--network=none", *flags]
        wc("snapshot", *line, f"-v{tmp_path}/marks:/usr/local/nvidia:ro", checked_server, env=env)
        (tmp_path / "marks/hold").touch()
        assert "restoring the snapshot" in wc(*up, env=env).stderr
        container = wc("compose", "ps", "-q", env=env).stdout.strip()
        if "disable" in own:
            assert docker("inspect", "-f", "{{.Config.Healthcheck.Test}}", container) == "[NONE]"
        else:
            assert_checked_only_after_hooks(container, tmp_path / "marks/hold")
    finally:
        wc("compose", "down", "-v", env=env)
