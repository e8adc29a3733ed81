"""Which releases first had native code for each generation of GPU."""

from collections.abc import Mapping
from typing import NamedTuple

from warmcontainer.cuda.architectures import format_architecture
from warmcontainer.cuda.frameworks import TITLES
from warmcontainer.text.units import version_tuple


class _Release(NamedTuple):
    """The first version of a framework with native code for some architectures."""

    framework: str
    archs: range
    version: str
    build: str = ""


_RELEASES = (
    _Release("tensorflow", range(80, 90), "2.4"),
    _Release("tensorflow", range(90, 91), "2.17.1"),
    _Release("pytorch", range(80, 90), "1.7", "built for CUDA 11"),
    _Release("pytorch", range(90, 91), "2.0", "built for CUDA 11.8 or later"),
    _Release("pytorch", range(100, 101), "2.7", "built for CUDA 12.8 or later"),
    _Release("pytorch", range(120, 121), "2.7", "built for CUDA 12.8 or later"),
    _Release("mxnet", range(80, 90), "1.8", "built for CUDA 11"),
)
# The architectures that each toolkit was the first to compile for.
_FIRST_CUDA = {
    "8.0": (60, 61, 62),
    "9.0": (70, 72),
    "10.0": (75,),
    "11.0": (80,),
    "11.1": (86,),
    "11.4": (87,),
    "11.8": (89, 90),
    "12.8": (100, 101, 120),
    "12.9": (103, 121),
    "13.0": (88, 110),
}
# From 9.0 on, cuDNN is forward compatible with newer GPUs.
_FIRST_CUDNN = ((100, "9.0"), (90, "8.6"), (80, "8.0"), (75, "7.3"), (70, "7.0"))


def lasting_fix(frameworks: Mapping[str, str], arch: int) -> str:
    """Return how to get native code for `arch`."""
    name = format_architecture(arch)
    upgrades = [
        f"{TITLES[release.framework]} {release.version} or later"
        + (f", {release.build}," if release.build else "")
        + f" has native code for {name}."
        for release in _RELEASES
        if arch in release.archs
        and release.framework in frameworks
        and version_tuple(frameworks[release.framework]) < version_tuple(release.version)
    ]
    if upgrades:
        return " ".join(upgrades)
    cuda = next((version for version, archs in _FIRST_CUDA.items() if arch in archs), "")
    toolkit = f" with CUDA {cuda} or later" if cuda else ""
    if "torch7" in frameworks:
        return (
            f"Rebuild cutorch and cunn{toolkit} and TORCH_CUDA_ARCH_LIST={arch / 10}. Built with "
            "no GPU present, as in `docker build`, they stop at sm_61."
        )
    return (
        f"Install builds of these libraries for {name}, or rebuild them{toolkit} and "
        f"`-gencode arch=compute_{arch},code={name}`."
    )


def first_cudnn(arch: int) -> str:
    """Return the oldest cuDNN that can be trusted on `arch`; empty if any can."""
    return next((version for oldest, version in _FIRST_CUDNN if arch >= oldest), "")
