"""Choosing a profile, and the built-in workloads as far as they run without their frameworks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import images
from warmcontainer.cuda import frameworks
from warmcontainer.errors import UsageError
from warmcontainer.planner import kinds
from warmcontainer.text.templates import Templates
from warmcontainer.workload import profiles


def words_of(name, programs=None, read=None):
    workload = profiles.workload(profiles.named(name), programs, read or Templates().read)
    return workload and [workload.entrypoint, *workload.command]


def test_every_detected_framework_has_a_profile_of_known_caches():
    assert set(profiles.NAMES) == {*frameworks.TITLES, "cuda"}
    assert {name for kind in kinds.KINDS for name in kind.frameworks or ()} <= {*frameworks.TITLES}


def test_a_named_framework_beats_those_found_and_plain_cuda_is_the_rest():
    found = {"cuda": "12.1", "jax": "0.4", "pytorch": "2.4"}
    assert profiles.choose(found).name == "pytorch"
    assert profiles.choose(found, " MXNet").name == "mxnet"
    assert profiles.choose({"cuda": "12.1", "cudnn": "9"}) == profiles.PLAIN
    with pytest.raises(UsageError, match="pytorch or torch7"):
        profiles.choose(found, "torch")


def test_a_workload_starts_with_what_the_image_has():
    assert words_of("pytorch", ["/bin/sh", "python3", "python"])[0] == "/bin/sh"
    assert words_of("pytorch", ["python3", "python"])[:2] == ["python3", "-c"]
    assert words_of("mxnet", ["/bin/sh", "python"])[:2] == ["python", "-c"]
    assert words_of("cuda", ["/bin/sh"]) is None


@pytest.mark.parametrize(
    ("installed", "chosen"),
    [
        ({"python3": True, "python": True}, "python3"),
        ({"python3": False, "python": True}, "python"),
        ({"python": True}, "python"),
        ({"python3": False}, "python3"),
    ],
)
def test_the_python_that_has_the_framework_is_found(tmp_path, installed, chosen):
    images.write_files(tmp_path, {"packages/mxnet.py": ""})
    for name, has_it in installed.items():
        path = tmp_path / ("packages" if has_it else "none")
        script = f'#!/bin/sh\nNAME={name} PYTHONPATH={path} exec {sys.executable} "$@"\n'
        images.write_files(tmp_path, {f"bin/{name}": script})

    def read(name):
        return "import os; print(os.environ['NAME'])" if "/" in name else Templates().read(name)

    env = {"PATH": str(tmp_path / "bin")}
    assert subprocess.check_output(words_of("mxnet", read=read), env=env).decode() == f"{chosen}\n"


@pytest.mark.parametrize(
    ("env", "output"),
    [
        ({"PACKAGES": "cunn cudnn"}, "cudnn view linear backward gpu\nwarmed Torch7 on the GPU\n"),
        ({"PACKAGES": "cunn"}, "nn view linear backward gpu\nwarmed Torch7 on the GPU\n"),
        ({"PACKAGES": ""}, "nn view linear backward cpu\nwarmed Torch7 on the CPU\n"),
        ({"PACKAGES": "cunn", "NAN": "1"}, "nn view linear backward gpu\n"),
    ],
)
def test_the_torch7_workload_against_a_double(env, output):
    assert shutil.which("luajit"), "install luajit"
    double = Path(images.REPO, "tests/support/torch7_double.lua")
    env = {**os.environ, "LUA_INIT": f"@{double}", **env}
    done = subprocess.run(words_of("torch7"), env=env, capture_output=True, text=True)
    assert done.stdout.splitlines()[-output.count("\n") :] == output.splitlines(), done.stderr
    assert (done.returncode != 0) == ("NAN" in env)
