"""Tell frameworks, CUDA and cuDNN from the names of files, so that nothing has to be run."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from warmcontainer.text.units import version_tuple

TITLES = {
    "tensorflow": "TensorFlow",
    "mxnet": "MXNet",
    "pytorch": "PyTorch",
    "torch7": "Torch7",
    "jax": "JAX",
}

_PACKAGES = {
    "tensorflow": r"(?:intel_)?tensorflow(?:[-_](?:gpu|cpu|base|aarch64|cpu[-_]aws|rocm))?"
    r"|tf_nightly(?:_gpu|_cpu)?",
    "mxnet": r"(?:lib|py-)?mxnet(?:[-_](?:cu\d+)?(?:mkl|native)?)?",
    "pytorch": r"(?:py)?torch",
    "jax": r"jax(?:lib)?",
    "cuda": r"nvidia_cuda_runtime(?:_cu\d+)?|cudatoolkit|cuda-cudart",
    "cudnn": r"nvidia_cudnn(?:_cu\d+)?|(?:lib)?cudnn",
}
_FILES = {
    "tensorflow": r"libtensorflow(?:_framework|_cc)?|_pywrap_tensorflow_internal",
    "mxnet": r"libmxnet",
    "pytorch": r"libtorch_(?:cpu|cuda|python)|libc10|libcaffe2_gpu",
    "torch7": r"libcutorch|libluaT",
    "cuda": r"libcudart",
    "cudnn": r"libcudnn",
}


def _any_of(patterns: dict[str, str]) -> str:
    """Return one pattern with a named group for each of these."""
    return "|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items())


_PACKAGE = re.compile(rf"(?:{_any_of(_PACKAGES)})-(?=\d)")
# auditwheel puts a hash in the names of the libraries that it bundles.
_FILE = re.compile(rf"(?:{_any_of(_FILES)})(?:-[0-9a-f]{{8}})?\.so(?=$|\.\d)")
_VERSION = re.compile(r"\d{1,9}(?:\.\d{1,9})*")


class Clue(NamedTuple):
    """A sign that `subject` (a framework, `cuda` or `cudnn`) is installed under `folder`."""

    subject: str
    version: str
    folder: str
    is_package: bool


def clue_in(path: str) -> Clue | None:
    """Return what a path shows to be installed, or None.

    A scan calls this for every file and folder.
    """
    folder, _, name = path.rpartition("/")
    if ".so" in name:
        match, is_package = _FILE.match(name), False
    elif name.endswith((".dist-info", ".egg-info", ".egg")):
        match, is_package = _PACKAGE.match(name), True
    elif folder.endswith("/conda-meta"):
        match, is_package = _PACKAGE.match(name), True
        folder = folder.removesuffix("/conda-meta")
    elif name == "init.lua" and "/lua/" in folder and folder.endswith(("/torch", "/cutorch")):
        return Clue("torch7", "", folder, False)
    else:
        return None
    if not match or not match.lastgroup:
        return None
    version = _VERSION.search(name, match.end())
    # The number after .so is the release only for these, and an ABI number for the rest.
    numbered = is_package or match.lastgroup in ("tensorflow", "cuda", "cudnn")
    return Clue(match.lastgroup, version[0] if version and numbered else "", folder, is_package)


def detect_versions(clues: Iterable[Clue]) -> dict[str, str]:
    """Return the version of each subject.

    Of several installations the oldest counts, and an unknown version is the oldest of all: `run`
    sets flags by these versions, and an older TensorFlow dies on a flag that it lacks.
    """
    found = set(clues)
    packages = [clue for clue in found if clue.is_package]
    versions: dict[str, set[str]] = {}
    for clue in found:
        described = not clue.is_package and any(
            package.subject == clue.subject and f"{clue.folder}/".startswith(f"{package.folder}/")
            for package in packages
        )
        # libcudart.so.10 and libcudart.so.10.1.243 side by side are one installation.
        abbreviated = any(
            (other.subject, other.folder) == (clue.subject, clue.folder)
            and other.version != clue.version
            and other.version.startswith(f"{clue.version}." if clue.version else "")
            for other in found
        )
        if not described and not abbreviated and (clue.version or clue.subject in TITLES):
            versions.setdefault(clue.subject, set()).add(clue.version)
    return {subject: min(versions[subject], key=version_tuple) for subject in sorted(versions)}


def describe(name: str, version: str) -> str:
    """Return a framework's title with its version."""
    return f"{TITLES[name]} {version}".strip()
