"""Remote engines, contexts, a missing CLI, a newer CLI, and images that must be pulled."""

import json
import os
import subprocess

import pytest

from tests.support.caches import RUN, listed, read, repository, write
from tests.support.images import docker
from tests.support.installing import install
from tests.support.proxy import engine_proxy, engine_url
from tests.support.registry import Registry
from tests.support.stand_in import helpers_of, wait_for

CUDA, TRITON = "CUDA_CACHE_PATH", "TRITON_CACHE_DIR"
pytestmark = pytest.mark.docker_cli


def test_a_remote_engine_gets_volumes_that_any_uid_can_write(wc, image, store_path):
    with engine_proxy() as url:
        remote = {"env": {"DOCKER_HOST": url}}
        script = f"{write(TRITON)[2]}; {write(CUDA, 'f/f/1')[2]}; test -w ${CUDA}/index"
        assert (
            "cold: first run" in wc(*RUN, "-u", "1234", image, "sh", "-c", script, **remote).stderr
        )
        assert wc("-H", url, *RUN, "-u", "1234", image, *read(TRITON)).stdout == "compiled\n"
        assert list(store_path.glob("caches/*/*/data")) == []
        assert listed(wc, **remote)[repository(image)]["size_bytes"] > 0
        assert "engine is on another host" in wc("warm", image, **remote).stderr
        wc("cache", "rm", image, **remote)
    assert repository(image) not in docker("volume", "ls", "-q")


def test_contexts_choose_the_engine(wc, image, tmp_path, monkeypatch):
    url = engine_url()
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    docker("context", "create", "there", "--docker", f"host={url}")
    docker("context", "create", "dead", "--docker", "host=unix:///nowhere")
    docker("context", "use", "dead")
    wc("--context", "there", "container", *RUN, image, *write(TRITON))
    for env in ({"DOCKER_CONTEXT": "there"}, {"DOCKER_HOST": url}):
        assert wc(*RUN, image, *read(TRITON), env=env).stdout == "compiled\n"
    docker("context", "use", "there")
    assert wc(*RUN, image, *read(TRITON)).stdout == "compiled\n"
    monkeypatch.undo()


def test_flags_of_a_newer_cli_are_looked_up_and_never_corrupt_the_command(wc, image, tmp_path):
    shim = tmp_path / "bin" / "docker"
    shim.parent.mkdir()
    shim.write_text(
        "#!/bin/sh\n"
        'if [ "$2" = --help ]; then\n'
        "  printf '      --new-switch     Text\\n  -Z, --new-value string   Text\\n'; exit\n"
        "fi\n"
        "printf '%s\\n' \"$@\"\n"
    )
    shim.chmod(0o755)

    def passed(*words):
        return wc("run", "--warm-quiet", *words, env={"PATH": str(shim.parent)}).stdout.split("\n")[
            1:-1
        ]

    for known in (["--new-switch"], ["--new-value", image], ["-iZ", "x"], ["--unlisted=1"]):
        words = passed(*known, image, "true")
        assert (words[: len(known)], words[-2:]) == (known, [image, "true"])
        assert "CUDA_CACHE_MAXSIZE=4294967296" in words
    assert passed("--unlisted", "x", "--warm-cold", image, "true") == [
        "--unlisted",
        "x",
        image,
        "true",
    ]


@pytest.mark.parametrize("flags", [[], ["--pull=always"]])
def test_a_missing_image_is_pulled_and_cached_on_its_first_run(
    wc, make_image, new_tag, tmp_path, flags
):
    with Registry(tmp_path / "registry") as registry:
        image = make_image(tag=new_tag(repository=registry.repository))
        docker("push", image)
        docker("rmi", image)
        assert wc(*RUN, *flags, image, *write(TRITON)).stdout == ""
    assert wc(*RUN, image, *read(TRITON)).stdout == "compiled\n"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(image, source, tmp_path):
    site = install(source, tmp_path)
    words = [site / "bin/warmcontainer", *RUN, image, "printenv", CUDA]
    done = subprocess.run(
        words,
        env={**os.environ, "PYTHONPATH": site, "PYTHONVERBOSE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "/var/cache/warmcontainer/cuda\n"
    assert f"{site}/warmcontainer/launch/run.py" in done.stderr


class TestWithNoCli:
    @pytest.fixture
    def bare(self):
        return {"env": {"PATH": "/nowhere", "DOCKER_HOST": engine_url()}}

    def test_common_flags_go_through_the_sdk(self, wc, image, bare, tmp_path, store_path):
        flags = [
            "-i",
            "-u",
            "1234",
            "-e",
            "A=b",
            "-w",
            "/in",
            "-v",
            f"{tmp_path}:/in:ro",
            "--read-only",
        ]
        script = f"cat; echo $A $PWD; echo aside >&2; {read(TRITON)[2]}; exit 9"
        words = [*RUN, *flags, "--warm-up", write(TRITON)[2], image, "sh", "-c", script]
        done = wc(*words, input="typed\n", status=9, **bare)
        assert done.stdout == "typed\nb /in\ncompiled\n"
        assert "aside" in done.stderr
        wait_for(lambda: not helpers_of(store_path))
        assert docker("ps", "-aq", "--filter", f"ancestor={image}") == ""

    def test_detaching_and_dockers_own_statuses(self, wc, image, bare):
        container = wc("run", "-d", "--network=none", "-l", "a=b", image, "true", **bare).stdout
        assert json.loads(docker("inspect", container.strip()))[0]["Config"]["Labels"] == {"a": "b"}
        wc(*RUN, image, "no-such-program", status=127, **bare)

    def test_other_flags_are_refused_by_name(self, wc, image, bare):
        said = wc(*RUN, "--ulimit=nofile=9", image, "true", status=125, **bare).stderr
        assert "no docker CLI installed, --ulimit is not supported" in said
