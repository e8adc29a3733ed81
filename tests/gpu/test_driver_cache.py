"""The real driver, in real containers. These also re-check what we assume of its cache."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.support.gpu_images import (
    GPU_FLAGS,
    LAZY_MODULES,
    PRODUCT_IS_RIGHT,
    cublas_image,
    lazy_image,
)
from tests.support.images import docker
from tests.support.stand_in import helpers_of, wait_for
from warmcontainer.gpu import detect
from warmcontainer.precompile import split_compile
from warmcontainer.precompile.budget import Start
from warmcontainer.precompile.host_pool import Pool
from warmcontainer.precompile.schedule import Job

NO_JIT = "--env=CUDA_DISABLE_PTX_JIT=1"


def entries(store):
    return set(store.glob("caches/*/driver-*/data/?/?/*"))


def warm(wc, *words):
    return json.loads(wc("warm", "--json", *words).stdout)["images"][0]


@pytest.fixture(scope="module")
def warmed(program, tmp_path_factory):
    """A store after a `warm` that was killed halfway and started again, with both counts."""
    store = tmp_path_factory.mktemp("warmed") / "store"
    command = [*program, "warm", "--json", cublas_image()]
    env = {**os.environ, "WARMCONTAINER_HOME": str(store)}
    with subprocess.Popen(command, env=env) as process:
        wait_for(lambda: len(entries(store)) >= 20)
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: not helpers_of(store))
    before = len(entries(store))
    return store, before, json.loads(subprocess.check_output(command, env=env))["images"][0]


@pytest.fixture
def cublas(warmed, store_path):
    subprocess.run(["cp", "-a", warmed[0], store_path], check=True)
    return cublas_image()


def test_a_killed_warm_compiles_only_the_rest(warmed):
    store, before, result = warmed
    assert result["compiled"] > 0
    assert (result["cached"], result["compiled"]) == (before, len(entries(store)) - before)


@pytest.mark.parametrize("options", [[], ["--user=1234", "--read-only"]])
def test_after_warm_the_product_is_right_and_nothing_is_added(wc, cublas, store_path, options):
    before = entries(store_path)
    assert wc("run", *GPU_FLAGS, *options, cublas).stdout == PRODUCT_IS_RIGHT
    assert wc("verify", *GPU_FLAGS, *options, cublas).stdout.startswith("warm: ")
    assert entries(store_path) == before


def test_verify_fails_once_an_entry_is_deleted(wc, cublas, store_path):
    sorted(entries(store_path), key=lambda path: path.stat().st_size)[20].unlink()
    assert "miss: the cuda cache" in wc("verify", *GPU_FLAGS, cublas, status=1).stdout


def test_a_lost_index_is_rebuilt_before_the_driver_can_wipe_the_cache(wc, cublas, store_path):
    before = entries(store_path)
    next(store_path.glob("caches/*/driver-*/data/index")).unlink()
    min(before, key=lambda path: path.stat().st_size).unlink()
    wc("run", "--warm-no-precompile", *GPU_FLAGS, cublas)
    assert entries(store_path) == before


def test_a_look_up_with_the_jit_disabled_tells_a_miss_from_a_hit(tmp_path):
    """The trial of split compiles rests on this."""
    machine = detect.machine()
    source, arch = tmp_path / "probe.ptx", machine.archs[0]
    source.write_text(split_compile._PROBE)
    start = Start(Job("probe", arch, str(source), 0, size := source.stat().st_size, size))
    pool = Pool(machine, str(tmp_path), 0)

    def outcome(**options):
        pool.start(start, str(source), **options)
        return wait_for(lambda: pool.collect(1))[0]

    try:
        filled = outcome().folder
        assert outcome(replaying=filled).error == ""
        assert outcome(replaying=str(tmp_path / "empty")).error == "it is not in the cache"
    finally:
        pool.stop()


def test_a_baked_image_needs_no_jit_under_plain_docker(wc, cublas, new_tag):
    baked = new_tag()
    wc("bake", *GPU_FLAGS, cublas, "--tag", baked)
    for user in ("0", "1234"):
        assert docker("run", *GPU_FLAGS, NO_JIT, "-u", user, baked) == PRODUCT_IS_RIGHT.strip()


def test_merged_caches_keep_every_entry_when_the_driver_writes_another(
    wc, cublas, store_path, tmp_path
):
    wc("cache", "export", cublas, "-o", "cublas.tar.zst")
    shutil.rmtree(store_path)
    lazy = ["--warm-name=warmcontainer-test/cublas", *GPU_FLAGS, lazy_image(), "/app/lazy"]
    wc("run", "--warm-no-precompile", *lazy)
    wc("cache", "import", "cublas.tar.zst")
    merged = entries(store_path)
    wc("run", "--warm-no-precompile", *lazy, 1)
    assert entries(store_path) > merged
    wc("verify", *lazy, 1)
    wc("verify", *GPU_FLAGS, cublas)


def test_a_current_program_finds_precompiled_entries_and_warm_finds_its(wc, store_path):
    words = [*GPU_FLAGS, lazy_image(), "/app/lazy"]
    wc("run", "--warm-no-precompile", *words)
    used = len(entries(store_path))
    result = warm(wc, "--all-libraries", lazy_image())
    assert (result["cached"], result["failed"]) == (used, [])
    assert result["compiled"] >= LAZY_MODULES
    wc("verify", *words, LAZY_MODULES)
