"""Findings about images, many of them from reports of what went wrong for real users."""

import pytest

from tests.support.cuda_files import NEW, NO_PTX, OLD, cubin, library, module, ptx, surveyed
from warmcontainer.doctor.diagnosis import GpuTarget, Subject, diagnose
from warmcontainer.doctor.findings_image import image_findings

TENSORFLOW = "/site/tensorflow/python/_pywrap_tensorflow_internal.so"
MXNET = {"/site/mxnet_cu80-1.2.0.dist-info": b"", "/site/mxnet/libmxnet.so": library(OLD)}
PTX_9 = {"/app": library(module(cubin(75), ptx(75, version=(9, 0))))}


def examine(files, arch=90, *, env=None, command=(), **host):
    subject = Subject("image", "app:1", surveyed(files), env=env or {}, command=command)
    diagnosis = diagnose(subject, GpuTarget(arch, **host))
    return diagnosis.verdict, {finding.code: finding for finding in image_findings(diagnosis)}


def tensorflow(version):
    return {f"/site/tensorflow-{version}.dist-info": b"", TENSORFLOW: library(OLD)}


def test_tensorflow_2_1_on_an_rtx_3090_is_told_of_the_cache_and_of_2_4():
    verdict, found = examine(tensorflow("2.1.0"), 86)
    assert (verdict, found["jit-compile"].cache_helps) == ("jit", True)
    assert "warmcontainer warm app:1" in found["jit-compile"].fix
    assert "TensorFlow 2.4 or later" in found["no-native-code"].fix


@pytest.mark.parametrize(
    ("version", "arch", "advice"),
    [("2.15.1", 90, "2.17.1"), ("2.18.0", 90, "compute_90"), ("2.18.0", 120, "CUDA 12.8")],
)
def test_the_lasting_fix_is_never_a_version_that_is_there_already(version, arch, advice):
    assert advice in examine(tensorflow(version), arch)[1]["no-native-code"].fix


def test_mxnet_takes_minutes_to_load_and_doctor_names_the_library():
    verdict, found = examine(MXNET, 80)
    assert verdict == "jit"
    assert found["no-native-code"].evidence == (
        "MXNet 1.2.0",
        "/site/mxnet/libmxnet.so: native code for sm_35, sm_60, sm_70; PTX for sm_70",
    )


def test_mxnet_on_a_v100_is_slow_in_ways_that_no_cache_changes():
    verdict, found = examine(MXNET, 70)
    assert verdict == "native"
    assert {code: finding.cache_helps for code, finding in found.items()} == {
        "convolution-search": False,
        "steady-state-speed": False,
    }


def test_no_convolution_search_where_the_image_turns_it_off():
    assert "convolution-search" not in examine(MXNET, env={"MXNET_CUDNN_AUTOTUNE_DEFAULT": "0"})[1]


def test_torch7_takes_ten_minutes_on_volta_and_sets_up_every_gpu():
    files = {
        "/torch/lib/lua/5.1/libcutorch.so": library(needed=["libTHC.so.0"]),
        "/torch/lib/libTHC.so.0": library(module(cubin(61), ptx(61))),
    }
    verdict, found = examine(files, 70)
    assert verdict == "jit"
    assert "--gpus device=0" in found["expose-fewer-gpus"].fix
    assert "TORCH_CUDA_ARCH_LIST=7.0" in found["no-native-code"].fix


@pytest.mark.parametrize(("gpus", "advised"), [(1, False), (4, True)])
def test_a_host_with_several_gpus(gpus, advised):
    assert ("expose-fewer-gpus" in examine(PTX_9, gpu_count=gpus)[1]) == advised


def test_ptx_newer_than_the_driver_is_beyond_any_cache():
    verdict, found = examine(PTX_9, driver_cuda=(12, 2))
    assert (verdict, list(found)) == ("cannot-run", ["ptx-too-new"])
    assert found["ptx-too-new"].cache_helps is False
    assert "CUDA 13.0" in found["ptx-too-new"].fix


@pytest.mark.parametrize(("arch", "driver"), [(90, (13, 0)), (90, ()), (75, (12, 2))])
def test_new_ptx_is_fine_with_a_new_or_unknown_driver_or_when_unused(arch, driver):
    assert "ptx-too-new" not in examine(PTX_9, arch, driver_cuda=driver)[1]


def test_a_compat_libcuda_is_named_and_may_compile_newer_ptx():
    files = PTX_9 | {"/usr/local/cuda/compat/libcuda.so.580.65.06": library(NO_PTX)}
    verdict, found = examine(files, driver_cuda=(12, 2), driver="535.1")
    assert (verdict, found["ptx-too-new"].severity) == ("jit", "warning")
    assert "driver 580.65.06" in found["compat-libcuda"].evidence[0]


@pytest.mark.parametrize("version", ["470.1.1", "550.1.1"])
def test_a_compat_libcuda_that_is_too_old_as_well_does_not_help(version):
    files = PTX_9 | {f"/usr/local/cuda/compat/libcuda.so.{version}": library(NO_PTX)}
    assert examine(files, driver_cuda=(12, 2), driver="535.1")[0] == "cannot-run"


def test_an_image_that_the_toolkit_refuses():
    env = {"NVIDIA_REQUIRE_CUDA": "cuda>=12.4"}
    assert "driver-refused" in examine(MXNET, env=env, driver_cuda=(12, 2))[1]


@pytest.mark.parametrize(
    ("version", "arch", "warned"),
    [
        ("7.6.5", 86, True),
        ("7.6.5", 75, False),
        ("8.1.0", 86, False),
        ("8.1.0", 90, True),
        ("8", 90, False),
        ("8", 120, True),
        ("9.1.0", 120, False),
    ],
)
def test_old_cudnn_gives_nans_however_warm(version, arch, warned):
    assert ("old-cudnn" in examine({f"/libcudnn.so.{version}": library(OLD)}, arch)[1]) == warned


@pytest.mark.parametrize(
    ("megabytes", "limit", "advice"),
    [
        (100, "", None),
        (900, "", "raises the limit"),
        (900, "4294967296", None),
        (100, "1000000", "Pass -e CUDA_CACHE_MAXSIZE=4294967296"),
        (3000, "", "4.0 GiB at most"),
    ],
)
def test_a_cache_beyond_the_drivers_limit(megabytes, limit, advice):
    files = {"/big.so": library(*[module(ptx(70, 100))] * (megabytes // 100))}
    finding = examine(files, env={"CUDA_CACHE_MAXSIZE": limit} if limit else {})[1].get(
        "cache-over-limit"
    )
    assert advice in finding.fix if advice else finding is None


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("CUDA_CACHE_DISABLE", "1", "cache-disabled"),
        ("CUDA_CACHE_MAXSIZE", "4G", "cache-disabled"),
        ("CUDA_CACHE_MAX_SIZE", "4294967296", "cache-variable-misspelled"),
    ],
)
def test_the_cache_looked_configured_and_nothing_changed(name, value, code):
    assert examine(PTX_9, env={name: value})[1][code].evidence == (f"{name}={value}",)
    assert code not in examine(PTX_9, env={"CUDA_CACHE_DISABLE": "0"})[1]


@pytest.mark.parametrize(("megabytes", "severity"), [(0, "info"), (10, "warning")])
def test_a_few_bytes_of_ptx_are_not_blamed_for_a_slow_start(megabytes, severity):
    verdict, found = examine({"/a.so": library(module(ptx(70, megabytes)))})
    assert (verdict, found["jit-compile"].severity) == ("jit", severity)


def test_no_kernel_image():
    verdict, found = examine({"/old.so": library(NO_PTX), "/new.so": library(NEW)})
    assert verdict == "cannot-run"
    assert found["no-kernel-image"].evidence == (
        "/old.so: native code for sm_35, sm_60, sm_70; no PTX",
    )


def test_a_few_missing_kernels_are_a_warning():
    verdict, found = examine({"/mixed.so": library(NEW, NEW, NO_PTX)})
    assert (verdict, found["kernels-missing"].evidence) == ("native", ("/mixed.so: 1 module",))


def test_a_library_that_nothing_loads_is_named_but_does_not_decide():
    verdict, found = examine({"/app": library(NEW), "/demo": library(NO_PTX)}, command=("/app",))
    assert (verdict, found["other-libraries"].evidence) == ("native", ("/demo: cannot run",))


def test_relocatable_code_is_compiled_by_warm():
    verdict, found = examine({"/app": library(NO_PTX, relocatable=[OLD])})
    assert verdict == "jit"
    assert "warm app:1" in found["relocatable-code"].fix and "kernels-missing" not in found


def test_every_unreadable_file_is_named():
    verdict, found = examine({f"/{n}.so": library(OLD)[:-1] for n in range(40)})
    assert (verdict, len(found["could-not-read"].evidence)) == ("no-cuda", 40)
