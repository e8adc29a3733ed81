"""A new tag of a repository uses what the last one compiled, if its Python is the same."""

import pytest

from tests.support import images
from tests.support.caches import RUN, WARM, read, repository, write
from tests.support.registry import Registry
from tests.support.workloads import JAX_TRAINING_STEP

TRITON = "TRITON_CACHE_DIR"


@pytest.fixture
def tagged(make_image, new_tag):
    name = repository(new_tag())
    return lambda tag, python="3.11": make_image(
        files={"commit": tag, "bin/python3": python}, tag=new_tag(tag, name)
    )


def test_who_shares(wc, tagged, make_image):
    wc(*RUN, tagged("a1"), *write(TRITON))
    wc(*RUN, tagged("a1"), *write("FLASHINFER_WORKSPACE_BASE"))
    assert wc(*RUN, tagged("d4"), *read(TRITON)).stdout == "compiled\n"
    assert wc(*RUN, tagged("d4"), *read("FLASHINFER_WORKSPACE_BASE")).stdout == "missing\n"
    assert wc(*RUN, tagged("e5", "3.12.1"), *read(TRITON)).stdout == "missing\n"
    other_repository = make_image(files={"bin/python3": "3.11"})
    assert wc(*RUN, other_repository, *read(TRITON)).stdout == "missing\n"


def test_what_was_kept_under_a_tag_is_found(wc, tagged, make_image, new_tag, tmp_path):
    image = tagged("a1")
    make_image(tag=image)  # With no Python, the key is the tag, as it always was at first.
    wc(*WARM, image, *write(TRITON))
    with Registry(tmp_path / "registry") as registry:
        wc("cache", "push", image, registry.repository)
        tagged("a1")
        other = {"WARMCONTAINER_HOME": str(tmp_path / "other")}
        pulled = wc(*RUN, "--warm-from", registry.repository, image, *read(TRITON), env=other)
    assert pulled.stdout == wc(*RUN, image, *read(TRITON)).stdout == "compiled\n"


def test_the_next_commit_compiles_nothing_with_a_real_jax(wc, jax_image, new_tag, tmp_path):
    name, command = repository(new_tag()), ("python3", "-c", JAX_TRAINING_STEP.format(layers=2))
    first, second = (
        images.derived(jax_image, new_tag(tag, name), tmp_path / tag, {"commit": tag})
        for tag in ("a1b2c3", "d4e5f6")
    )
    wc(*WARM, first, *command)
    assert "entries in jax" in wc("verify", "--network=none", second, *command).stdout
    other = {"WARMCONTAINER_HOME": str(tmp_path / "other")}
    with Registry(tmp_path / "registry") as registry:
        wc("cache", "push", first, registry.repository)
        wc("cache", "pull", second, registry.repository, env=other)
    assert "entries in jax" in wc("verify", "--network=none", second, *command, env=other).stdout


def test_sglangs_kernels_are_kept_beside_a_data_mount_and_its_model_data_stays(wc, image, tmp_path):
    line = [*RUN, "-v", f"{tmp_path}:/models", image, "sh", "-c"]
    folders = "$SGLANG_DG_CACHE_DIR $SGLANG_JIT_CACHE_DIR $SGLANG_CACHE_DIR/paged_experts"
    files = [f"{folder}/file" for folder in folders.split()]
    wc(*line, f"mkdir {folders}; " + "; ".join(f"echo x > {file}" for file in files))
    count = f"cat {' '.join(files)} || true"
    assert wc(*line, count).stdout == "x\n" * 3
    wc("cache", "export", image, "-o", "archive")
    wc("cache", "rm", image)
    wc("cache", "import", "archive")
    assert wc(*line, count).stdout == "x\n" * 2
