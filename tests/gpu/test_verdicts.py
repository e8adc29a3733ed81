"""Verdicts against what the driver really does. Needs a GPU newer than sm_75, and nvcc 13."""

import json
import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import images
from tests.support.cuda_fixtures import compile_cuda, gencode
from warmcontainer.gpu import detect

GPU_FLAGS = shlex.split(os.environ.get("GPU_FLAGS", "--gpus all"))
VERDICTS = {
    "native": "native",
    "ptx": "jit",
    "old-with-ptx": "jit",
    "rdc": "jit",
    "old-without-ptx": "cannot-run",
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    archs = detect.machine().archs
    assert len(archs) == 1 and archs[0] >= 80, f"needs GPUs of one kind, sm_80 or later: {archs}"
    flags = {
        "native": [gencode(archs[0], f"sm_{archs[0]}", f"compute_{archs[0]}")],
        "ptx": [gencode(75, "compute_75")],
        "old-with-ptx": [gencode(75, "sm_75", "compute_75")],
        "rdc": [gencode(75, "sm_75", "compute_75"), "-rdc=true"],
        "old-without-ptx": [gencode(75, "sm_75")],
    }
    folder = tmp_path_factory.mktemp("programs")
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    with ThreadPoolExecutor() as pool:
        built = pool.map(lambda name: compile_cuda(folder / name, *flags[name], nvcc=nvcc), flags)
        return dict(zip(flags, built, strict=True))


@pytest.mark.parametrize("name", VERDICTS)
def test_the_verdict_is_what_happens(name, programs, wc, new_tag, tmp_path):
    root = tmp_path / "root"
    images.add_busybox(root)
    images.write_files(root, {"app": programs[name]})
    images.add_shared_libraries(root, programs[name])
    images.add_driver_needs(root)
    image = images.import_folder(root, new_tag(), "ENV PATH=/bin", 'CMD ["/app"]')

    verdict = json.loads(wc("doctor", image, "--json").stdout)["verdict"]
    script = "mkdir /cache; /app; echo status=$?; find /cache -type f ! -name index"
    options = ["--rm", "--pull=never", *GPU_FLAGS, "-e", "CUDA_CACHE_PATH=/cache"]
    output = images.docker("run", *options, image, "sh", "-c", script)

    assert verdict == VERDICTS[name]
    assert ("status=0" in output) == (verdict != "cannot-run"), output
    assert ("no kernel image" in output) == (verdict == "cannot-run"), output
    assert ("/cache/" in output) == (verdict == "jit"), output
    if verdict == "jit":
        assert json.loads(wc("warm", "--json", image).stdout)["images"][0]["compiled"]
        assert wc("verify", *GPU_FLAGS, image).stdout.startswith("warm")


def test_the_host_check_sees_the_driver_and_gpus(wc):
    report = json.loads(wc("doctor", "--json").stdout)
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
    assert [(report["driver"], found["arch"]) for found in report["gpus"]] == [
        (driver, f"sm_{capability.replace('.', '')}") for driver, capability in rows
    ]
