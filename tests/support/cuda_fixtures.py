"""Small CUDA binaries from the real nvcc, which is installed into .build/ on first use."""

import functools
import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.images import BUILD, one_at_a_time

TOOLKIT = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-cuobjdump==13.2.86",
)

# Exits 0 only if the kernel really ran.
SOURCE = r"""
extern "C" int puts(const char *);
__global__ void answer(int *out) { *out = 42; }
int main() {
    int *out, result = 0;
    cudaMalloc(&out, sizeof result);
    answer<<<1, 1>>>(out);
    cudaError_t error = cudaGetLastError();
    cudaMemcpy(&result, out, sizeof result, cudaMemcpyDeviceToHost);
    puts(cudaGetErrorString(error));
    return result != 42;
}
"""


def gencode(virtual, *codes):
    return f"-gencode=arch=compute_{virtual},code=[{','.join(codes)}]"


FIXTURES = {
    "cubin": (gencode(80, "sm_80"),),
    "ptx": (gencode(75, "compute_75"), "--compress-mode=none"),
    "both": (gencode(75, "sm_75", "compute_75"), gencode(80, "sm_80", "compute_80")),
    "exact": (gencode("90a", "sm_90a", "compute_90a"),),
    "family": (gencode("100f", "sm_100f", "compute_100f"),),
    "lz4": (gencode(75, "sm_75", "compute_75"), "--compress-mode=speed", "-Xfatbin=-compress-all"),
    "zstd": (gencode(75, "sm_75", "compute_75"), "--compress-mode=size", "-Xfatbin=-compress-all"),
    "rdc": (gencode(75, "sm_75", "compute_75"), "-rdc=true"),
}


def built_once(name, recipe, build):
    """`build(path)` makes a file or folder, which is kept under .build/ until `recipe` changes."""
    path = BUILD / "cuda" / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}"
    with one_at_a_time(path.name):
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as work:
                build(Path(work, name))
                Path(work, name).rename(path)
    return path


def pip_install(folder, *words):
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", folder, *words], check=True)


@functools.cache
def toolkit():
    return built_once("toolkit", TOOLKIT, lambda path: pip_install(path, *TOOLKIT)) / "nvidia/cu13"


def compile_cuda(output, *flags, source=SOURCE, nvcc=None):
    """Build `source` with the pinned nvcc, or with `nvcc` on a host that cannot download it."""
    assert shutil.which("g++"), "nvcc needs g++: install it"
    root = Path(nvcc).resolve().parents[1] if nvcc else toolkit()
    code = Path(f"{output}.cu")
    code.write_text(source)
    command = [nvcc or root / "bin/nvcc", f"-L{root}/lib", *flags, "-o", output, code]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    code.unlink()
    return Path(output)


@functools.cache
def fixture(name):
    """The path of one of the programs in `FIXTURES`."""
    flags = FIXTURES[name]
    return built_once(name, (TOOLKIT, SOURCE, flags), lambda path: compile_cuda(path, *flags))


def cuobjdump(*words, **options):
    command = [toolkit() / "bin/cuobjdump", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout
