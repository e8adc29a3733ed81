"""The built-in warm-ups reach the GPU, and check their own results there."""

import pytest

from tests.support import images
from tests.support.gpu_images import FRAMEWORKS, GPU_FLAGS

# PyTorch's wheels bring cuBLAS and cuDNN, in folders that the loader does not search.
WHEEL_LIBRARIES = """
import glob, os, nvidia
folders = [found for root in nvidia.__path__ for found in glob.glob(root + "/*/lib")]
print(":".join([*filter(None, [os.environ.get("LD_LIBRARY_PATH")]), *folders]))
"""


def warm_up(wc, framework, *flags):
    options = [f"--warm-up=auto:{framework}", "--warm-no-precompile", *GPU_FLAGS, *flags]
    return wc("run", *options, *FRAMEWORKS, "true").stderr.splitlines()


@pytest.mark.parametrize(("framework", "title"), [("pytorch", "PyTorch"), ("jax", "JAX")])
def test_a_framework_is_warmed_on_the_gpu(wc, framework, title):
    said = warm_up(wc, framework)
    assert any(s.startswith(f"warmed {title} ") and s.endswith(" on the GPU") for s in said), said


def test_plain_cuda_runs_a_product_and_a_convolution(wc):
    path = images.docker("run", *GPU_FLAGS, *FRAMEWORKS, "python3", "-c", WHEEL_LIBRARIES)
    said = warm_up(wc, "cuda", "-e", f"LD_LIBRARY_PATH={path}")
    assert "warmed CUDA, cuBLAS, cuDNN on the GPU" in said, said
