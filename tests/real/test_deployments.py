"""Every profile's Dockerfile, and generated files on what `bake` and `cache push` really make."""

import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import deploying
from tests.support.deploying import CHECK_DRIVER_CACHE
from tests.support.images import docker
from tests.support.registry import Registry
from warmcontainer.workload.profiles import NAMES

RUN = ("run", "--rm", "--network=none", "--pull=never")


def fill(wc, image, entry):
    script = f"echo {entry} >$CUDA_CACHE_PATH/1/2/{entry} && echo t >$TRITON_CACHE_DIR/{entry}"
    wc(*RUN, image, "sh", "-c", script)


@pytest.mark.parametrize("buildkit", ["0", "1"], ids=["classic", "buildkit"])
@pytest.mark.parametrize("framework", NAMES)
def test_every_profiles_dockerfile_builds(wc, image, new_tag, tmp_path, framework, buildkit):
    text = wc("generate", "dockerfile", image, "--framework", framework).stdout
    built = deploying.build(text, new_tag(), tmp_path, buildkit)
    assert (
        docker(*RUN, "--user=1234", built, "sh", "-c", f"{CHECK_DRIVER_CACHE} && echo ok") == "ok"
    )


def test_a_baked_image_and_a_pushed_cache_both_reach_a_service(wc, make_image, new_tag, tmp_path):
    base, other, baked = make_image(), make_image(), new_tag()
    fill(wc, base, "a")
    wc("bake", "--include-private", base, "--tag", baked)
    fill(wc, other, "b")
    compose = [deploying.compose_program(), "-p", baked.partition(":")[0]]
    script = f"{CHECK_DRIVER_CACHE} && cat 1/2/* && ls $TRITON_CACHE_DIR"
    changes = "{deploy: !reset null, network_mode: none, read_only: true}"
    Path("compose.override.yaml").write_text(f"services: {{app: {changes}}}")
    with Registry(tmp_path / "registry") as registry:
        done = wc("cache", "push", "--include-private", other, registry.repository)
        pushed = done.stdout.split()[-1]
        words = [
            "--cache-image",
            pushed,
            "--tools-image",
            base,
            "--user=1234",
            "-o",
            "compose.yaml",
        ]
        wc("generate", "compose", baked, *words, "--command", shlex.join(["sh", "-c", script]))
        try:
            done = subprocess.run([*compose, "run", "--rm", "app"], capture_output=True, text=True)
        finally:
            subprocess.run([*compose, "down", "--volumes"], capture_output=True)
            docker("rmi", pushed, check=False)
    assert done.stdout.split()[-4:] == ["a", "b", "a", "b"], done.stdout + done.stderr
