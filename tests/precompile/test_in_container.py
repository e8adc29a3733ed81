"""Precompiling with the image's own Python and libcuda: in deployments, and for `warm`."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import deploying, stand_in, tools
from tests.support.images import REPO
from tests.support.proxy import engine_proxy
from tests.support.stand_in import library, warm

MODULES = [f"m{n} takes 300" for n in range(4)]
NAMES = [module.split()[0] for module in MODULES]


@pytest.fixture
def build(gpu, new_tag, tmp_path):
    return lambda modules=MODULES, **more: stand_in.image_with_driver(
        new_tag(), tmp_path / "files", modules, **more
    )


@pytest.fixture
def up(wc, gpu, monkeypatch):
    monkeypatch.setenv("COMPOSE_PROJECT_NAME", f"wc-test-{os.urandom(4).hex()}")
    compose = [deploying.compose_program(), "--ansi=never"]

    def up(image, *options, **more):
        service = {"image": image, "network_mode": "none", "devices": ["/dev/null:/dev/nvidia0"]}
        service |= {"volumes": [f"{gpu.folder}:/nvidia"], "environment": {"NVIDIA_X": "1"}, **more}
        Path("compose.yaml").write_text(json.dumps({"services": {"app": service}}))
        words = ["--from=compose.yaml", "--force", "-o", "compose.override.yaml", *options]
        wc("generate", "compose", *words)
        # The stand-in keeps its log where a driver's libraries would be, which are read-only.
        override = Path("compose.override.yaml")
        override.write_text(override.read_text().replace(":/nvidia:ro", ":/stand-in"))
        done = subprocess.run([*compose, "up"], capture_output=True, text=True)
        assert "| loaded" in done.stdout or "| load failed" in done.stdout, (
            done.stdout + done.stderr
        )
        return done.stdout + done.stderr

    yield up
    subprocess.run([*compose, "down", "-v", "-t0"], capture_output=True)


@pytest.mark.docker_cli
@pytest.mark.parametrize("options", [[], ["--framework=cuda"]])
def test_a_generated_file_compiles_first_and_once(gpu, build, up, options):
    image = build()
    assert "| loaded" in up(image, *options, environment={"CUDA_DISABLE_PTX_JIT": "1"})
    assert sorted(gpu.modules(by="worker")) == NAMES
    assert len({row.pid for row in gpu.log()}) > (len(os.sched_getaffinity(0)) > 1)
    up(image, *options)
    assert len(gpu.log()) == len(NAMES)


@pytest.mark.docker_cli
def test_the_step_keeps_to_the_services_cpu_limit(gpu, build, up):
    assert "compiled 4 modules on 1 cores" in up(build(), cpus=0.9)


@pytest.mark.docker_cli
def test_the_workload_starts_when_the_step_fails(gpu, build, up):
    assert "did not precompile" in up(build(changes=["ENV STAND_IN_CUINIT=100"]))


def test_a_pods_step_has_its_containers_gpu_and_limits(wc, build):
    resources = {"limits": {"nvidia.com/gpu": "1", "cpu": "8"}}
    container = {"name": "app", "image": build(), "resources": resources}
    pod = {"kind": "Pod", "spec": {"containers": [container]}}
    changed = yaml.safe_load(wc("generate", "k8s", "--from", "-", input=json.dumps(pod)).stdout)
    step = changed["spec"]["initContainers"][-1]
    assert (step["resources"], step["command"][-1]) == (resources, "/lib/libcublas.so.10")


def test_an_image_without_python_gets_a_note_and_no_step(wc, with_modules):
    done = wc("generate", "compose", with_modules("a"))
    assert ("no Python" in done.stderr, "precompile:" in done.stdout) == (True, False)


@pytest.mark.parametrize("words", [["dockerfile"], ["k8s", "--daemonset"]])
def test_a_file_that_never_precompiles_misses_no_python(wc, with_modules, words):
    assert "no Python" not in wc("generate", *words, with_modules("a")).stderr


def test_warm_compiles_with_the_images_own_libcuda(wc, gpu, build):
    image = build([*MODULES, "bad reject"], files={"driver/libcuda.so.590.1.1": library()})
    assert "--gpus all" in warm(wc, image)["not_precompiled"]
    assert [warm(wc, *gpu.flags, image)[key] for key in ("compiled", "cached")] == [4, 4]
    strict = [*gpu.flags, "--warm-strict", image, "workload", "/lib/libcublas.so.10", "4"]
    assert wc("run", *strict).stdout == "loaded\n"


@pytest.mark.docker_cli
def test_warm_fills_a_remote_engines_volume(wc, gpu, build):
    image = build()
    with engine_proxy() as url:
        remote = {"env": {"DOCKER_HOST": url}}
        assert warm(wc, *gpu.flags, image, **remote)["compiled"] == 4
        assert wc("run", *gpu.flags, "--warm-strict", image, **remote).stdout == "loaded\n"
        wc("cache", "rm", image, **remote)
    assert sorted(gpu.modules(by="worker")) == NAMES


@pytest.mark.parametrize("driver", ["new", "old"])
def test_the_script_runs_on_python_2_7_and_outlives_a_crash(gpu, tmp_path, driver):
    gpu.change(driver)
    Path("lib.so").write_bytes(library("a", "b", "c"))
    Path("bad.so").write_bytes(library("x crash"))
    for first, second in itertools.product("0123456789abcdef", repeat=2):
        Path("cache", first, second).mkdir(parents=True)
    python = tools.conda_environment("python=2.7") / "bin/python"
    words = [python, REPO / "templates/precompile.py", tmp_path / "cache"]
    for name in ("bad.so", "lib.so"):
        subprocess.run([*words, tmp_path / name], check=True)
    assert sorted(gpu.modules()) == ["a", "b", "c"]
    assert len(list(Path("cache").glob("?/?/*"))) == 3
