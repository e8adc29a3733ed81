"""The frameworks' own compile caches are warm on the second run."""

import json

import pytest

from tests.support import servers, workloads
from tests.support.gpu_images import FRAMEWORKS, GPU_FLAGS

ON_GPU = "\nassert jax.default_backend() == 'gpu'"


@pytest.mark.parametrize(
    ("kind", "script", "user"),
    [
        ("jax", workloads.JAX + ON_GPU, "0"),
        ("cupy", workloads.CUPY, "0"),
        ("inductor", workloads.TORCH_COMPILE, "0"),
        ("inductor", workloads.TORCH_COMPILE, "54321"),
    ],
    ids=["jax", "cupy", "torch.compile", "torch.compile without a passwd entry"],
)
def test_the_second_run_compiles_nothing(wc, kind, script, user, monkeypatch):
    monkeypatch.setenv("WARMCONTAINER_ENABLE", "cupy,aotautograd")
    words = [*GPU_FLAGS, "--user", user, *FRAMEWORKS, "python3", "-c", script]
    assert ": cold: " in wc("run", *words).stderr
    (cache,) = json.loads(wc("cache", "ls", "--json").stdout)["caches"]
    assert cache["kinds"][kind] > 0
    assert wc("verify", *words).stdout.startswith("warm: ")


@pytest.mark.timeout(900)  # Baking passes the whole image through the engine.
def test_a_server_is_warmed_verified_and_baked(wc, new_tag):
    servers.check_jax_server(wc, [*GPU_FLAGS, *FRAMEWORKS[:-1]], FRAMEWORKS[-1], new_tag())
