"""Real CUDA libraries, downloaded once into .build/. Together they take about 3 GB."""

import subprocess

from tests.support.cuda_fixtures import built_once, pip_install
from tests.support.images import docker
from tests.support.tools import conda_environment

_OLD_PYTHON = (
    *("--only-binary=:all:", "--python-version=3.6"),
    *("--platform=manylinux2010_x86_64", "--platform=manylinux1_x86_64"),
)


def _wheel(name, *words):
    return built_once(name, words, lambda path: pip_install(path, *words))


def tensorflow():
    return _wheel("tensorflow", "tensorflow==2.1.0", *_OLD_PYTHON)


def mxnet():
    return _wheel("mxnet", "mxnet-cu92==1.2.0", *_OLD_PYTHON)


def cuda_13_library():
    """A large library that today's cuobjdump accepts."""
    return _wheel("cublas", "nvidia-cublas==13.0.2.14") / "nvidia/cu13/lib/libcublasLt.so.13"


def cuda_10_1():
    return conda_environment("cudatoolkit=10.1.243")


def image_of_all(tag):
    """An image of 2.7 GB with no shell: TensorFlow 2.1, MXNet 1.2 and CUDA 10.1."""
    command = ["tar", "-c"]
    for folder in (tensorflow(), mxnet(), cuda_10_1()):
        command += ["-C", folder.parent, folder.name]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tar:
        docker("import", "-", tag, stdin=tar.stdout)
    return tag


def torch_2_8():
    return _wheel("torch", "torch==2.8.0", "--only-binary=:all:")


def onnxruntime(version):
    return _wheel(f"onnxruntime-{version}", f"onnxruntime-gpu=={version}", "--only-binary=:all:")
