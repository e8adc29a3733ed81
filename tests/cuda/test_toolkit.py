"""Which libcuda NVIDIA's toolkit gives a container, and when it refuses one."""

import pytest

from tests.support.cuda_files import library, surveyed
from warmcontainer.cuda import toolkit

COMPAT = "/usr/local/cuda-12.9/compat/libcuda.so."
LINKS = {
    "/usr/local/cuda": "/etc/alternatives/cuda",
    "/etc/alternatives/cuda": "/usr/local/cuda-12.9",
}
NOTED = library(note=b'\x13\0\0\0{\0\0\0NVIDIA Corporation\0\0{"driver":[535,575]}\0\0')


@pytest.mark.parametrize(
    ("files", "host", "path", "by_toolkit", "is_used"),
    [
        ({f"{COMPAT}575.57.08": NOTED}, "575.51.03", "", True, True),
        ({f"{COMPAT}575.57.08": NOTED}, "535.1", "", True, True),
        ({f"{COMPAT}575.57.08": NOTED}, "545.1", "", True, False),
        ({f"{COMPAT}575.57.08": NOTED}, "580.1", "", True, False),
        ({f"{COMPAT}575.57.08": NOTED}, "535.1", "", False, False),
        ({f"{COMPAT}575.57.08": library()}, "575.51.03", "", True, False),
        ({f"{COMPAT}575.57.08": library()}, "545.1", "", True, True),
        ({f"{COMPAT}575.57.08": NOTED, f"{COMPAT}575.1.1": NOTED}, "535.1", "", True, False),
        ({"/opt/libcuda.so.575.57.08": NOTED}, "535.1", "", True, False),
        ({f"{COMPAT}418.87": library()}, "580.1", "/usr/local/cuda/compat/", False, True),
    ],
)
def test_a_compat_driver_counts_only_if_it_is_loaded(files, host, path, by_toolkit, is_used):
    found = toolkit.compat_in_use(
        surveyed(files | LINKS), {"LD_LIBRARY_PATH": path}, host, by_toolkit
    )
    assert bool(found) is is_used


@pytest.mark.parametrize(
    ("driver", "cuda", "more", "is_refused"),
    [
        ((550, 54), (12, 4), {}, False),
        ((535, 104), (12, 2), {}, False),
        ((545, 23), (12, 3), {}, True),
        ((545, 23), (12, 3), {"NVIDIA_DISABLE_REQUIRE": "true"}, False),
        ((), (), {}, False),
    ],
)
def test_requirements(driver, cuda, more, is_refused):
    env = {"NVIDIA_REQUIRE_CUDA": "cuda>=12.4 brand=tesla,driver>=535,driver<536"} | more
    assert bool(toolkit.unmet_requirements(env, {"driver": driver, "cuda": cuda})) is is_refused
