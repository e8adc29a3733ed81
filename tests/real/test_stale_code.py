"""Real libraries must give the answer of the code that is there now."""

import os

import pytest

from tests.support import images
from tests.support.caches import RUN
from tests.support.images import docker

pytestmark = pytest.mark.timeout(1800)
COMMAND = ("python3", "-B", "/src/main.py")
OURS = (*RUN, "--warm-no-precompile")
# Each program prints a number that stands in one other file.
PROGRAMS = {
    "inductor": {
        "main.py": """
import torch
from factor import N
@torch.library.custom_op("test::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor: return x.clone()
same.register_fake(lambda x: torch.empty_like(x))
same.register_autograd(lambda context, gradient: gradient * N)
x = torch.ones(1, requires_grad=True)
torch.compile(lambda x: same(x).sum())(x).backward()
counts = torch._dynamo.utils.counters
print(counts["aot_autograd"]["autograd_cache_hit"], counts["inductor"]["fxgraph_cache_hit"])
print(int(x.grad))
""",
        "factor.py": "N = {n}",
    },
    "numba": {
        "main.py": """
import numba, callee
@numba.njit(cache=True)
def caller(): return callee.answer()
print(caller())
""",
        "callee.py": "import numba\n@numba.njit\ndef answer(): return {n}",
    },
    "torch-extensions": {
        "main.py": """
import ctypes, torch.utils.cpp_extension as extension
path = extension.load("answer", ["/src/answer.cpp"], is_python_module=False)
print(ctypes.CDLL(path).answer())
""",
        "answer.cpp": 'extern "C" int answer() { return {n}; }',
    },
    "warp": {
        "main.py": r"""
import warp as wp
@wp.func_native('return\n#include "/src/answer.h"\n;')
def answer() -> int: ...
@wp.kernel
def store(out: wp.array(dtype=int)): out[0] = answer()
wp.launch(store, 1, [out := wp.zeros(1, dtype=int, device="cpu")], device="cpu")
print(out.numpy()[0])
""",
        "answer.h": "{n}",
    },
}


@pytest.fixture(scope="module")
def base():
    return images.compiler_image()


def write_sources(folder, name, n):
    """With one old time, as in a reproducible build or a checkout that keeps times."""
    images.write_files(folder, {f: t.replace("{n}", str(n)) for f, t in PROGRAMS[name].items()})
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))
    return folder


def build(parent, tag, folder):
    container = docker("create", parent, "true")
    docker("cp", f"{folder}/.", f"{container}:/src")
    docker("commit", container, tag)
    docker("rm", container)
    return tag


@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_mounted_code_that_changed(wc, base, tmp_path, monkeypatch, name, is_enabled):
    if is_enabled:
        monkeypatch.setenv("WARMCONTAINER_ENABLE", name.replace("inductor", "aotautograd"))
    for n in (3, 22):
        folder = write_sources(tmp_path / str(n), name, n)
        said = wc(*OURS, "-v", f"{folder}:/src", base, *COMMAND).stdout.split()
        assert said[-1] == str(n)
    if name == "inductor":
        assert said[:2] == ["0", "1"], "the forward graph is still a hit"


def test_a_rebuilt_tag_has_its_own_gradient_and_then_its_own_hit(wc, base, tmp_path, new_tag):
    tag = new_tag()
    for n in (3, 22):
        build(base, tag, write_sources(tmp_path / str(n), "inductor", n))
        assert wc(*OURS, tag, *COMMAND).stdout.split()[::2] == ["0", str(n)]
    hits = [wc(*OURS, "--warm-enable=aotautograd", tag, *COMMAND).stdout.split() for _ in range(2)]
    assert [said[::2] for said in hits] == [["0", "22"], ["1", "22"]]


@pytest.mark.parametrize("name", ["numba", "torch-extensions"])
def test_the_child_of_a_baked_image(wc, base, tmp_path, new_tag, name):
    image = build(base, new_tag(), write_sources(tmp_path / "3", name, 3))
    changed = write_sources(tmp_path / "22", name, 22)
    wc(
        *OURS,
        f"--warm-enable={name}",
        image,
        "sh",
        "-c",
        f"{' '.join(COMMAND)}; touch $TRITON_CACHE_DIR/entry",
    )
    wc("bake", "--from-store", "--include-private", image, "--tag", baked := new_tag())
    assert docker(*RUN, build(baked, new_tag(), changed), *COMMAND) == "22"
    asked = {"WARMCONTAINER_ENABLE": name}
    wc("bake", "--from-store", "--include-private", image, "--tag", baked := new_tag(), env=asked)
    child = build(baked, new_tag(), changed)
    assert docker(*RUN, child, *COMMAND) == "3"
    assert wc(*OURS, child, *COMMAND).stdout == "22\n"
