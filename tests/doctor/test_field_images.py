"""Images and files in the shape of public reports."""

import json

import pytest

from tests.support.cuda_files import cubin, library, module, ptx
from tests.support.images import write_files

PACKAGES = "lib/python3.12/site-packages"
NATIVE, PTX, OLD = (library(module(entry)) for entry in (cubin(120), ptx(90, 1), cubin(90)))
TORCH = {
    f"{PACKAGES}/torch-2.8.0.dist-info/METADATA": "",
    f"{PACKAGES}/torch/lib/libtorch_cuda.so": NATIVE,
}


@pytest.fixture
def examine(wc, tmp_path):
    def run(files, *words, status=0):
        write_files(tmp_path / "root", files)
        return json.loads(wc("doctor", "--path=root", "--json", *words, status=status).stdout)

    return run


@pytest.mark.parametrize(
    ("code", "verdict"), [(PTX, "jit"), (OLD, "cannot-run")], ids=["ptx", "old"]
)
@pytest.mark.parametrize(
    "path",
    [
        "onnxruntime/capi/libonnxruntime_providers_cuda.so",
        "ctranslate2.libs/libctranslate2-0a1b2c3d.so.4",
    ],
)
def test_each_runtime_counts_beside_pytorch(examine, path, code, verdict):
    words = ("--arch=RTX 5090", "--fail-on=jit,cannot-run")
    assert examine(TORCH | {f"{PACKAGES}/{path}": code}, *words, status=3)["verdict"] == verdict


def test_any_other_package_gets_a_warning(examine):
    report = examine(TORCH | {f"{PACKAGES}/rare_ops/_C.so": OLD}, "--arch=RTX 5090")
    assert (report["verdict"], report["findings"][0]["evidence"]) == (
        "native",
        ["rare_ops: cannot run"],
    )


@pytest.mark.parametrize(
    "pattern",
    [
        "usr/lib/ollama/cuda_v{}/libggml-cuda.so",
        "bnb/libbitsandbytes_cuda{}0.so",
        "app/cu{}/lib/k.so",
    ],
)
@pytest.mark.parametrize(
    ("arch", "verdict"), [("Quadro P6000", "native"), ("T4", "jit"), ("K80", "cannot-run")]
)
def test_the_newest_build_that_can_run_counts(examine, pattern, arch, verdict):
    builds = {12: module(cubin(61), cubin(75)), 13: module(ptx(75))}
    files = {pattern.format(version): library(code) for version, code in builds.items()}
    assert examine(files, f"--arch={arch}")["verdict"] == verdict


@pytest.mark.parametrize("name", ["cuda_jetpack6", "cuda_v12_sbsa", "cuda-l4t36"])
@pytest.mark.parametrize("arch", ["Jetson AGX Orin", "GH200"])
def test_a_build_for_a_platform_is_an_alternative_too(examine, name, arch):
    builds = {name: module(cubin(87)), "cuda_v12": module(cubin(90))}
    files = {f"ollama/{folder}/libggml-cuda.so": library(code) for folder, code in builds.items()}
    assert examine(files, f"--arch={arch}")["verdict"] == "native"


def test_two_environments_are_no_alternatives(examine):
    files = {f"envs/cu{n}/{PACKAGES}/ops/k.so": code for n, code in ((118, OLD), (128, NATIVE))}
    assert examine(files, "--arch=sm_120")["verdict"] == "cannot-run"


@pytest.mark.parametrize("start", [b"#!/usr/bin/env run-singularity\n\0SIF_MAGIC\0", b"hsqs"])
@pytest.mark.parametrize("path", ["root/job.sif", "root"])
def test_a_sif_or_squashfs_is_reported_as_unread(wc, tmp_path, start, path):
    write_files(tmp_path / "root", {"job.sif": start + bytes(5000)})
    assert "unsquashfs" in wc("doctor", "--path", path, "--arch=H100", status=1).stderr


def test_with_no_gpu_it_says_what_is_there(wc, gpu, examine):
    gpu.change(archs="")
    report = examine(TORCH)
    assert (report["verdict"], report["frameworks"]) == (None, {"pytorch": "2.8.0"})
    assert report["libraries"][0]["built_for"] == "native code for sm_120; no PTX"
    assert "--arch gives a verdict" in wc("doctor", "--path=root").stdout
    wc("doctor", "--path=root", "--fail-on=jit", status=2)
