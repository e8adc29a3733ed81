"""NVIDIA's own runtime and CDI. A way of asking that this engine does not serve is skipped."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import images, tools
from tests.support.gpu_images import (
    GPU_FLAGS,
    PRODUCT_IS_RIGHT,
    RUNS_THE_PRODUCT,
    cublas_image,
    cublas_with_python,
)
from tests.support.stand_in import entries, helpers_of, wait_for, warm
from warmcontainer.gpu import detect

OFFLINE = ("--rm", "--network=none")
WAYS = (
    "--gpus all",
    "--runtime nvidia --gpus all",
    "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=all",
    "-e NVIDIA_VISIBLE_DEVICES=all",
    "--runtime runc --device nvidia.com/gpu=all",
    "--annotation cdi.k8s.io/x=nvidia.com/gpu=all",
)
DOUBTFUL_WAYS = (
    "--runtime nvidia",
    "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=void",
    "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=none",
    "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=0",
    "--runtime nvidia -e CUDA_VERSION=10.1",
    "--runtime nvidia -e CUDA_VERSION=10.1 -e NVIDIA_REQUIRE_CUDA=cuda>=10.1",
    "--runtime runc -e NVIDIA_VISIBLE_DEVICES=all",
    "--gpus 0",
)


def gets_a_gpu(way, image):
    line = ["docker", "run", *OFFLINE, *way.split(), image, "ls", "/dev"]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(done.stderr)
    return any(name.removeprefix("nvidia").isdigit() for name in done.stdout.split())


@pytest.mark.parametrize("way", WAYS)
def test_a_first_start_is_precompiled_and_a_second_compiles_nothing(wc, way, image, store_path):
    if not gets_a_gpu(way, image):
        pytest.skip("this way needs NVIDIA's runtime as the default")
    words = [*OFFLINE, *way.split(), cublas_image()]
    first = wc("run", *words)
    wait_for(lambda: not helpers_of(store_path))
    stored = entries(store_path)
    (ledger,) = store_path.glob("caches/*/driver-*/ledger")
    assert len(ledger.read_text().splitlines()) > len(stored) / 2
    second = wc("run", "--warm-strict", *words)
    assert first.stdout == second.stdout == PRODUCT_IS_RIGHT
    assert (": cold: " in first.stderr, ": warm: " in second.stderr) == (True, True)
    assert entries(store_path) == stored


@pytest.mark.parametrize("way", DOUBTFUL_WAYS)
def test_we_see_a_gpu_where_the_toolkit_gives_one(wc, way, image):
    has_gpu = gets_a_gpu(way, image)
    said = wc("warm", *OFFLINE, *way.split(), image, "true").stderr
    assert ("the warm-up has no GPU" not in said) == has_gpu


def test_an_images_newer_libcuda_is_precompiled_for_inside_the_container(wc, new_tag, tmp_path):
    folder = Path(
        os.environ.get("COMPAT_DIR") or tools.conda_environment("cuda-compat=13.2") / "cuda-compat"
    )
    files = {f"usr/local/cuda/compat/{path.name}": path for path in folder.glob("lib*.so.*.*")}
    image = images.derived(
        cublas_with_python(), new_tag(), tmp_path / "files", files, RUNS_THE_PRODUCT
    )
    loaded = "import ctypes; ctypes.CDLL('libcuda.so.1'); print(open('/proc/self/maps').read())"
    if "/compat/" not in images.docker("run", *GPU_FLAGS, image, "python3", "-c", loaded):
        pytest.skip(f"the toolkit keeps driver {detect.machine().driver}")
    assert warm(wc, *GPU_FLAGS, image)["compiled"] > 100
    assert wc("run", "--warm-strict", *GPU_FLAGS, image).stdout == PRODUCT_IS_RIGHT


def test_doctor_finds_the_toolkit(wc, image):
    if not gets_a_gpu("--gpus all", image):
        pytest.skip("`--gpus all` gives no GPU")
    findings = json.loads(wc("doctor", "--json").stdout)["findings"]
    assert not [finding for finding in findings if "toolkit" in finding["code"]]
