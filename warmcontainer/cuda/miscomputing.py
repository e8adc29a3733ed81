"""cuDNN 7 and cuBLAS 9 give wrong numbers on later GPUs. docs/limits.md has the experiments."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence

from warmcontainer.binary.fatbin import PTX, Module
from warmcontainer.binary.region import Region

FIRST_AFFECTED_ARCH = 80
# cuDNN's small modules name its namespace, which shows even in their compressed PTX.
_NAMESPACE, _SMALL_BYTES = b"ZN5cudnn", 16 << 10


def found_in(path: str, file: Region, modules: Sequence[Module]) -> str:
    """Name the miscomputing library that this file is or holds, if any.

    MXNet's wheels hold cuDNN.
    """
    entries = [(module, entry) for module in modules for entry in module.entries]
    if not entries or any(entry.arch >= FIRST_AFFECTED_ARCH for _, entry in entries):
        return ""
    if re.match(r"libcublas(-\w+)?\.so\.[789]\b", posixpath.basename(path)):
        return f"the cuBLAS in {path}"
    is_cudnn = re.match(r"libcudnn(-\w+)?\.so\.[1-7]\b", posixpath.basename(path)) or any(
        _NAMESPACE in file.read(module.offset + entry.offset, entry.stored_size, "a module")
        for module, entry in entries
        if entry.kind == PTX and entry.stored_size < _SMALL_BYTES
    )
    return f"the cuDNN in {path}" if is_cudnn else ""


def warnings(
    libraries: str, gpus: Mapping[int, str], frameworks: Mapping[str, str]
) -> Iterator[str]:
    """Yield a warning if the image has such libraries and the host has a newer GPU.

    `libraries` is `Inventory.miscomputing_libraries`, and `gpus` gives names by architecture.
    """
    gpu = next((name for arch, name in gpus.items() if arch >= FIRST_AFFECTED_ARCH), "")
    opt_in = "; WARMCONTAINER_ENABLE=tensorflow-no-autotune helps some models, so check yours"
    helps = "tensorflow" in frameworks and "the cuBLAS" not in libraries
    if libraries and gpu:
        yield (
            f"{libraries} can give wrong numbers on the newer {gpu}, with or without a "
            f"cache; use an image with CUDA 11 and cuDNN 8 or later{opt_in if helps else ''}"
        )
