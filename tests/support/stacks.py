"""TensorFlow 2.1 and MXNet 1.2 as their makers built them for GPUs, and a job for each.

Both have machine code up to sm_70 only. `python -m tests.support.stacks` builds the images, which
take 4 GB, so that `docker save` can carry them to a GPU host with no network.
"""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support import images, tools

JOBS = Path(__file__).with_name("jobs")
AGREES, DIFFERS = "agrees with the CPU\n", "differs from the CPU\n"
_TENSORFLOW_NEEDS = (
    "absl-py astor gast==0.2.2 google-pasta keras-applications keras-preprocessing opt-einsum "
    "protobuf<3.20 six tensorflow-estimator==2.1.0 termcolor wrapt"
)


class Stack(NamedTuple):
    name: str
    version: str
    wheels: str
    cuda_packages: tuple[str, ...]
    cuda_libraries: str
    says_with_opt_in: str
    """On sm_90."""

    @property
    def command(self):
        return ["python3", "-c", (JOBS / f"{self.name}_job.py").read_text()]

    @property
    def opt_in(self):
        return f"{self.name}-no-autotune"

    def image(self):
        return images.built_once(f"warmcontainer-test/{self.name}-gpu:{self.version}", self._build)

    def _build(self, root, tag):
        images.add_busybox(root)
        python = tools.conda_environment("python=3.6", "pip")
        shutil.copytree(python, root / "opt/python", symlinks=True)
        packages = root / "opt/python/lib/python3.6/site-packages"
        pip = [python / "bin/python", "-m", "pip", "install", "-qq", "--no-deps", "--target"]
        subprocess.run([*pip, packages, "numpy<1.19", *self.wheels.split()], check=True)
        images.add_shared_libraries(root, root / "opt/python/bin/python")
        folder = images.add_driver_needs(root)
        cuda = tools.conda_environment(*self.cuda_packages, "--no-deps") / "lib"
        images.write_files(root, {f"{folder}/{n}": cuda / n for n in self.cuda_libraries.split()})
        images.import_folder(root, tag, "ENV PATH=/opt/python/bin:/bin")


STACKS = (
    Stack(
        "tensorflow",
        "2.1",
        f"tensorflow==2.1.0 {_TENSORFLOW_NEEDS}",
        ("cudatoolkit=10.1.243", "cudnn=7.6.5.32=hc0a50b0_1"),
        "libcudart.so.10.1 libcudnn.so.7 libcublas.so.10 libcublasLt.so.10 libcufft.so.10 "
        "libcurand.so.10 libcusolver.so.10 libcusparse.so.10",
        AGREES,
    ),
    Stack(
        "mxnet",
        "1.2",
        "mxnet-cu92==1.2.0 requests==2.18.4 certifi chardet<3.1 idna<2.7 urllib3<1.23",
        ("cudatoolkit=9.2.148",),
        "libcudart.so.9.2 libcublas.so.9.2 libcufft.so.9.2 libcurand.so.9.2 libcusolver.so.9.2",
        DIFFERS,
    ),
)

if __name__ == "__main__":
    print(*(stack.image() for stack in STACKS))
