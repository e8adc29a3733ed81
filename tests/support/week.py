"""Commits of a real `torch.compile` service with mounted weights. Each adds one function."""

from pathlib import Path

from tests.support import images

COMMAND = ("python3", "/service.py")
_SERVICE = """
import torch
from torch._dynamo.utils import counters
weights = torch.tensor([float(word) for word in open("/weights/w").read().split()])
for step in [torch.sin, torch.cos, torch.tanh, torch.exp, torch.erf, torch.atan][:{count}]:
    torch.compile(lambda x, step=step: step(x * weights).sum())(weights)
found = counters["inductor"]
print(found["fxgraph_cache_hit"], "hits,", found["fxgraph_cache_miss"], "misses")
"""


def commit(tag, folder, number):
    """The image of a commit, from 1 on. It compiles `number + 1` functions."""
    files = {"service.py": _SERVICE.format(count=number + 1)}
    changes = ('CMD ["python3", "/service.py"]', "ENV TORCHINDUCTOR_COMPILE_THREADS=1")
    return images.derived(images.compiler_image(), tag, Path(folder, "commit"), files, *changes)


def weights(folder):
    """The flag that mounts the weights."""
    images.write_files(Path(folder, "weights"), {"w": "1 2 3 4"})
    return f"--volume={folder}/weights:/weights:ro"
