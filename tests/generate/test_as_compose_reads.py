"""Valid projects that are easy to misread, with Compose installed and without."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import deploying
from tests.support.images import write_files
from warmcontainer.planner.kinds import ROOT

pytestmark = pytest.mark.docker_cli
APP = "services:\n  app:\n    image: app\n    runtime: nvidia\n"
OURS, ENV = f"{ROOT}/tag/triton", "    environment:\n      "
THEIRS = f"{APP}{ENV}TRITON_CACHE_DIR: /x\n"
SECOND = "---\nservices:\n  app:"
BY_ANYONE = {
    "reset variable": (f"{APP}{ENV}TRITON_CACHE_DIR: !reset null\n", OURS),
    "reset mapping": (f"{THEIRS}{SECOND}\n    environment: !reset {{}}\n", OURS),
    "overridden service": (f"{THEIRS}{SECOND} !override {{image: app, runtime: nvidia}}\n", OURS),
    "whole item": (f"{APP}{ENV}- ${{E:-TRITON_CACHE_DIR=/x}}\n", "/x"),
    "reset service": (f"{APP}  old: !reset null\n", OURS),
    "reset resources": (f"{APP}    deploy:\n      resources: !reset null\n", OURS),
    "two on a line": (f"{APP}    env_file: pairs.env\n", "/x"),
    "user": (f"{APP}    user: ${{U}}\n    working_dir: ${{W}}\n{ENV}NUMBA_CACHE_DIR: n\n", OURS),
}
BY_COMPOSE = {
    "include": ("include: [other.yaml]\n", OURS),
    "anchor twice": (f"x-a: &a 1\nx-b: &a 2\n{APP}", OURS),
    "anchor with a dot": (f"x-a: &a.b app\n{APP}", OURS),
    "tab before a comment": (f"# what\n\t# why\n{APP}", OURS),
}
CASES = [(name, True) for name in BY_ANYONE | BY_COMPOSE] + [(name, False) for name in BY_ANYONE]


@pytest.mark.parametrize(("name", "has_compose"), CASES)
def test_compose_agrees_with_the_override(wc, tmp_path, monkeypatch, name, has_compose):
    text, triton = (BY_ANYONE | BY_COMPOSE)[name]
    pairs = 'A="x" TRITON_CACHE_DIR="/x"\n'
    write_files(tmp_path, {"compose.yaml": text, "other.yaml": APP, "pairs.env": pairs})
    program, plugin = (
        deploying.compose_program("docker-compose" if "dot" in name else "docker-compose=2"),
        Path("docker/cli-plugins/docker-compose"),
    )
    plugin.parent.mkdir(parents=True)
    plugin.symlink_to(program if has_compose else "/bin/false")
    for variable, value in {"DOCKER_CONFIG": tmp_path / "docker", "U": 4321, "W": "/hush"}.items():
        monkeypatch.setenv(variable, str(value))
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    override = wc("generate", "compose", "--from=compose.yaml", env=no_engine).stdout
    assert not any(word in override for word in ("4321", "hush", ":/null"))
    Path("compose.override.yaml").write_text(override)
    merged = json.loads(subprocess.check_output([program, "config", "--format=json"]))
    app = merged["services"]["app"]
    assert app["environment"]["TRITON_CACHE_DIR"] == triton
    assert app["environment"]["CUDA_CACHE_PATH"] in [volume["target"] for volume in app["volumes"]]
