"""A sample of `compose_cases.Case`. `make test-parity` plays 300, on each Compose in turn."""

import os
import shutil

import pytest

from tests.parity.compose_cases import Case
from tests.support import deploying
from warmcontainer.engine import podman

pytestmark = pytest.mark.docker_cli


@pytest.mark.parametrize("seed", range(int(os.environ.get("COMPOSE_CASES", 6))))
def test_compose_and_warmcontainer_agree(seed, tmp_path, program, base_image, monkeypatch):
    package = ("docker-compose=2", "docker-compose=5")[seed % 2]
    for name, value in deploying.with_plugin(tmp_path, package).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PODMAN_COMPOSE_PROVIDER", str(deploying.compose_program(package)))
    has_contexts = not podman.is_podman(shutil.which("docker"))
    Case(seed, tmp_path / "project", program, base_image, has_contexts).play()
