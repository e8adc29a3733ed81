"""Compose projects, and the fixture that runs `warmcontainer compose` on them."""

import json
import os
from pathlib import Path

import pytest

from tests.support import deploying
from tests.support.images import docker

GPU = ["/dev/null:/dev/nvidia0"]


@pytest.fixture
def compose(wc, tmp_path, monkeypatch):
    for name, value in deploying.with_plugin(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("COMPOSE_PROJECT_NAME", f"wc-test-{os.urandom(4).hex()}")
    yield lambda *words, **options: wc("compose", *words, **options)
    docker("compose", "--profile=*", "down", "-t0", "--remove-orphans", check=False)


def project(name, **services):
    Path(name).write_text(json.dumps({"services": services}))


def service(image, *command, **more):
    words = [word.replace("$", "$$") for word in command]
    return {"image": image, "network_mode": "none", "command": words, **more}


def sleeper(image, **more):
    return service(image, "sleep", "999", devices=GPU, stop_grace_period="0s", **more)
