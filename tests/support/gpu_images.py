"""Images for a real GPU. CONTRIBUTING.md explains the variables that are read here."""

import json
import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import images, real_libraries

GPU_FLAGS = ["--rm", *shlex.split(os.environ.get("GPU_FLAGS", "--gpus all --network none"))]
GPU_SERVICE = json.loads(os.environ.get("GPU_SERVICE", '{"gpus": "all", "network_mode": "none"}'))
FRAMEWORKS = [
    *shlex.split(os.environ.get("HOST_FLAGS", "")),
    os.environ.get("FRAMEWORK_IMAGE", "hostfs:1"),
]
CUBLAS_FILES = ("libcublas.so.10", "libcublasLt.so.10", "libcudart.so.10.1")
PRODUCT_IS_RIGHT = "product is right\n"
RUNS_THE_PRODUCT = 'CMD ["/app/sgemm"]'
LAZY_MODULES = 24


def can_get_cublas():
    return bool(os.environ.get("CUBLAS_DIR") or shutil.which("micromamba"))


def _cublas_folder():
    return Path(os.environ.get("CUBLAS_DIR") or real_libraries.cuda_10_1() / "lib")


def _add_needs(root):
    """What the programs in /app and the driver load."""
    Path(root).chmod(0o755)
    images.add_shared_libraries(root, *Path(root).glob("app/*"))
    images.add_driver_needs(root)


def _add_cublas(root):
    images.write_files(root, {f"app/{name}": _cublas_folder() / name for name in CUBLAS_FILES})
    app = Path(root, "app")
    source = Path(__file__).with_name("sgemm.c")
    link = [f"-L{app}", "-l:libcublas.so.10", "-l:libcudart.so.10.1"]
    link += ["-Wl,--disable-new-dtags,-rpath,$ORIGIN"]
    subprocess.run(["gcc", "-O2", "-o", app / "sgemm", source, *link], check=True)
    _add_needs(root)


def cublas_image():
    """cuBLAS 10.1, which has machine code up to sm_75, and a program that checks one product.

    It has no shell and no Python.
    """

    def build(root, tag):
        _add_cublas(root)
        images.import_folder(root, tag, RUNS_THE_PRODUCT)

    return images.built_once("warmcontainer-test/cublas:10.1", build)


def cublas_with_python():
    """The same for what compiles inside a container, which takes the image's own Python."""

    def build(root, tag):
        _add_cublas(root)
        images.derived(images.python_image("python"), tag, root, {}, RUNS_THE_PRODUCT)

    return images.built_once("warmcontainer-test/cublas-python:10.1", build)


def lazy_image():
    """Built with today's nvcc. `/app/native` needs no JIT.

    `/app/lazy` holds one small module and many large ones, all as PTX alone. It runs the small
    one, and as many others as its argument says. The driver takes about 8 s for each of those.
    """
    small = """
        #include <cstdlib>
        __global__ void answer(int *out) { *out = 42; }
        int (*others[99])(); int count;
        int main(int argc, char **argv) {
          int *on_gpu, got = 0;
          cudaMalloc(&on_gpu, 4);
          answer<<<1, 1>>>(on_gpu);
          cudaMemcpy(&got, on_gpu, 4, cudaMemcpyDeviceToHost);
          for (int n = 0; argc > 1 && n < atoi(argv[1]); n++) if (others[n]()) return 2;
          return got != 42;
        }"""
    large = """
        extern int (*others[])(), count;
        static __global__ void kernel(float *x) {
          if (!x) return;
          #pragma unroll
          for (int i = 0; i < 400; i++) x[i] = sinf(x[i + 1] * (i + NUMBER));
        }
        static int run() { kernel<<<1, 1>>>(nullptr); return cudaGetLastError(); }
        static int registered = (others[count++] = run, 0);"""

    def build(root, tag):
        work = Path(root, "sources")
        images.write_files(work, {"small.cu": small, "large.cu": large})
        Path(root, "app").mkdir()

        def nvcc(*words):
            subprocess.run(["nvcc", *words], cwd=work, check=True)

        ptx = "-gencode=arch=compute_75,code=compute_75"
        objects = [f"{n}.o" for n in range(LAZY_MODULES)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = [
                (ptx, f"-DNUMBER={n}", "-c", "large.cu", "-o", o) for n, o in enumerate(objects)
            ]
            builds += [("-arch=native", "small.cu", "-o", f"{root}/app/native")]
            list(pool.map(lambda words: nvcc(*words), builds))
        nvcc(ptx, "small.cu", *objects, "-o", f"{root}/app/lazy")
        shutil.rmtree(work)
        _add_needs(root)
        images.import_folder(root, tag)

    return images.built_once("warmcontainer-test/lazy:1", build)
