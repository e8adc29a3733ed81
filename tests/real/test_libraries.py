"""The libraries that start slowly in the field, whole. The first run downloads them."""

import json
import os
import subprocess
import tempfile

import pytest

from tests.support import real_libraries
from tests.support.cuda_fixtures import cuobjdump
from warmcontainer.scan.path_scan import scan_path

pytestmark = pytest.mark.timeout(1800)

# Modules that are native, need JIT and are unusable on sm_70, then on sm_90, then its PTX in MB.
EXPECTED = {
    "libcublas.so.10.2.1.243": ((147, 0, 39), (0, 145, 41), 58),
    "_pywrap_tensorflow_internal.so": ((233, 0, 0), (0, 232, 1), 135),
    "libmxnet.so": ((233, 8, 25), (0, 233, 33), 591),
}


def diagnose(wc, *words):
    return json.loads(wc("doctor", *words, "--arch=sm_70", "--arch=sm_90", "--json").stdout)


def counts(report, name):
    volta, hopper = (
        next(found for found in part["libraries"] if os.path.basename(found["path"]) == name)
        for part in report["architectures"]
    )
    modules = [tuple(found["modules"].values()) for found in (volta, hopper)]
    return (*modules, round(hopper["ptx_bytes"] / 1e6))


@pytest.mark.parametrize(
    ("folder", "path", "name"),
    [
        (real_libraries.cuda_10_1, "lib/libcublas.so.10", "libcublas.so.10.2.1.243"),
        (real_libraries.tensorflow, ".", "_pywrap_tensorflow_internal.so"),
        (real_libraries.mxnet, "mxnet/libmxnet.so", "libmxnet.so"),
    ],
    ids=["cublas", "tensorflow", "mxnet"],
)
def test_counts_by_path(wc, folder, path, name):
    report = diagnose(wc, "--path", folder() / path)
    assert counts(report, name) == EXPECTED[name]
    assert (report["verdict"], report["unreadable"]) == ("jit", [])


def test_counts_from_inside_an_image(wc, new_tag):
    report = diagnose(wc, real_libraries.image_of_all(new_tag()))
    assert {name: counts(report, name) for name in EXPECTED} == EXPECTED
    assert report["frameworks"] == {"tensorflow": "2.1.0", "mxnet": "1.2.0"}
    assert (report["verdict"], report["cuda"], report["unreadable"]) == ("jit", "10.1.243", [])


def test_all_of_cuda_10_1_is_native_on_volta_and_compiles_on_hopper(wc):
    report = diagnose(wc, "--path", real_libraries.cuda_10_1())
    verdicts = [{found["verdict"] for found in p["libraries"]} for p in report["architectures"]]
    assert verdicts == [{"native"}, {"jit"}]


@pytest.mark.parametrize("arch", ["T4", "A100", "RTX 4090", "H100", "B200", "RTX 5090"])
def test_current_cublas_raises_no_alarm_on_the_gpus_that_it_supports(wc, arch):
    folder = real_libraries.cuda_13_library().parent
    done = wc("doctor", "--path", folder, "--arch", arch, "--json", "--fail-on=warning")
    assert len(json.loads(done.stdout)["libraries"]) == 2


def test_a_current_library_agrees_with_cuobjdump():
    path = real_libraries.cuda_13_library()
    (library,) = scan_path(path).libraries
    kinds = [entry.kind for module in library.modules for entry in module.entries]
    listing = cuobjdump("-lelf", "-lptx", path)
    assert kinds.count("cubin") == listing.count("ELF file") > 1000
    assert kinds.count("ptx") == listing.count("PTX file")


@pytest.mark.parametrize(("version", "verdict"), [("1.24.1", "jit"), ("1.23.0", "cannot-run")])
def test_onnx_runtime_counts_beside_pytorch(wc, tmp_path, version, verdict):
    torch, arch = real_libraries.torch_2_8(), "--arch=RTX 5090"
    assert json.loads(wc("doctor", "--path", torch, arch, "--json").stdout)["verdict"] == "native"
    with tempfile.TemporaryDirectory(dir=torch.parent) as both:
        for folder in (torch, real_libraries.onnxruntime(version)):
            subprocess.run(["cp", "-al", f"{folder}/.", both], check=True)
        done = wc("doctor", "--path", both, arch, "--json", "--fail-on=jit,cannot-run", status=3)
    assert json.loads(done.stdout)["verdict"] == verdict
