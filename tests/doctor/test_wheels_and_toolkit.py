import json
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.cuda_files import OLD, library
from tests.support.images import write_files
from warmcontainer.doctor.examine_host import lack_for_gpus_flag

WHEEL = "ops-1.0-py3-none-linux_x86_64.whl"


def wheel(content):
    with zipfile.ZipFile(WHEEL, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ops/libops.so", content)


@pytest.mark.parametrize("path", [WHEEL, "."])
@pytest.mark.parametrize(("content", "verdict"), [(library(OLD), "jit"), ("text", "no-cuda")])
def test_a_wheel_is_judged_as_if_unpacked(wc, path, content, verdict):
    wheel(content)
    assert (
        json.loads(wc("doctor", "--path", path, "--arch=H100", "--json").stdout)["verdict"]
        == verdict
    )


def test_an_archive_that_cannot_be_read_is_never_free_of_cuda(wc):
    wheel(library(OLD))
    with tarfile.open("packed", "w:gz") as archive:
        archive.add(WHEEL)
    Path(WHEEL).write_bytes(Path(WHEEL).read_bytes()[:-30])
    for path in (WHEEL, "packed", "."):
        assert "cannot tell whether" in wc("doctor", "--path", path, "--arch=H100", status=1).stderr


@pytest.mark.parametrize(
    ("programs", "engine", "specs", "works"),
    [
        ("ctk", {}, [], False),
        ("container-runtime-hook", {}, [], False),
        ("container-runtime-hook container-cli", {}, [], True),
        ("container-runtime-hook", {"DefaultRuntime": "nvidia"}, [], True),
        ("cdi-hook", {"ServerVersion": "28.5.2"}, ["nvidia.yaml"], False),
        ("cdi-hook", {"ServerVersion": "29.2.0"}, ["nvidia.yaml"], True),
    ],
)
def test_what_the_gpus_flag_needs(tmp_path, monkeypatch, programs, engine, specs, works):
    write_files(tmp_path, {f"nvidia-{name}": "" for name in programs.split()})
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (not lack_for_gpus_flag(engine | {"Name": os.uname().nodename}, specs)) is works
