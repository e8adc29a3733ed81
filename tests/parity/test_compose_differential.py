"""A sample of `compose_cases.Case`. `make test-parity` plays 300, on each Compose in turn."""

import os
import shutil

import pytest

from tests.parity.compose_cases import Case
from tests.support import deploying
from tests.support.compose import GPU, project, service
from warmcontainer.engine import podman
from warmcontainer.planner import kinds

pytestmark = pytest.mark.docker_cli


def use_compose(package, folder, monkeypatch):
    for name, value in deploying.with_plugin(folder, package).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PODMAN_COMPOSE_PROVIDER", str(deploying.compose_program(package)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("COMPOSE_CASES", 6))))
def test_compose_and_warmcontainer_agree(seed, tmp_path, program, base_image, monkeypatch):
    use_compose(("docker-compose=2", "docker-compose=5")[seed % 2], tmp_path, monkeypatch)
    has_contexts = not podman.is_podman(shutil.which("docker"))
    Case(seed, tmp_path / "project", program, base_image, has_contexts).play()


def test_ours_adds_caches_even_where_podman_runs_no_service(wc, tmp_path, base_image, monkeypatch):
    use_compose("docker-compose=2", tmp_path, monkeypatch)
    if podman.is_podman(shutil.which("docker")):
        monkeypatch.delenv("DOCKER_HOST")
    project("compose.yaml", app=service(base_image, "env", devices=GPU))
    done = wc("compose", "-p", f"wc{os.urandom(4).hex()}", "run", "--rm", "-T", "app")
    assert f"TRITON_CACHE_DIR={kinds.ROOT}" in done.stdout
