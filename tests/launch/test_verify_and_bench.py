"""`verify`, `--warm-strict` and `bench`, on the stand-in driver and on JAX's real cache."""

import json

import pytest

from tests.support.stand_in import library
from tests.support.workloads import JAX

LIB = "/lib/libkernels.so"


@pytest.fixture
def workload(gpu, make_image):
    image = make_image(files={LIB: library("one", "two", "three"), **gpu.workload})
    return [*gpu.flags, image, "workload", LIB]


def test_verify_passes_after_warm_and_fails_once_an_entry_is_gone(wc, gpu, workload, store_path):
    wc("warm", *workload)
    assert wc("verify", *workload).stdout.startswith("warm: ")
    assert gpu.modules(by="workload") == []
    next(store_path.glob("caches/*/driver-*/data/?/?/*")).unlink()
    assert "miss: the cuda cache: it holds entries, but" in wc("verify", *workload, status=1).stdout


def test_verify_names_a_new_driver_and_a_disabled_cache(wc, gpu, workload):
    wc("warm", *workload)
    gpu.change(driver="590.2.2")
    assert "new driver (590.2.2; " in wc("verify", *workload, status=1).stdout
    said = wc("verify", "-e", "CUDA_CACHE_DISABLE=1", *workload, status=1).stdout
    assert "disabled by CUDA_CACHE_DISABLE=1" in said


def test_verify_tells_a_failing_workload_from_a_miss(wc, image):
    done = wc("verify", "--json", "--network=none", image, "sh", "-c", "exit 7", status=3)
    result = json.loads(done.stdout)
    assert (result["verdict"], result["status"], result["misses"]) == ("workload-failed", 7, [])


def test_a_workload_stopped_for_a_passing_entry_is_a_miss_and_no_failure(wc, gpu, make_image):
    flicker = "cd $CUDA_CACHE_PATH; while :; do touch x; usleep 5000; rm x; usleep 60000; done"
    script = f"[ $CUDA_DISABLE_PTX_JIT = 1 ] && exit 7; {flicker}"
    words = ["--json", *gpu.flags, make_image(), "sh", "-c", script]
    assert json.loads(wc("verify", *words, status=1).stdout)["verdict"] == "miss"


def test_verify_sees_a_refusal_that_the_workload_swallowed(wc, image):
    words = ["echo", "CUDA_ERROR_JIT_COMPILATION_DISABLED, using the CPU"]
    assert "the cuda cache" in wc("verify", "--network=none", image, *words, status=1).stdout


def test_strict_fails_instead_of_compiling(wc, gpu, workload):
    assert wc("run", "--warm-strict", *workload, status=1).stdout == "load failed\n"
    assert gpu.modules() == []
    wc("warm", *workload)
    assert wc("run", "--warm-strict", *workload).stdout == "loaded\n"
    gpu.change(driver="590.2.2")
    assert "new driver" in wc("run", "--warm-strict", *workload, status=125).stderr


def test_verify_and_ls_on_a_real_compile_cache(wc, jax_image):
    words = ["--rm", "--network=none", jax_image, "python3", "-c", JAX]
    assert "miss: the jax cache: it was empty" in wc("verify", *words, status=1).stdout
    assert "entries in jax" in wc("verify", *words).stdout
    wc("run", "--warm-no-precompile", *words)
    (cache,) = json.loads(wc("cache", "ls", "--json").stdout)["caches"]
    assert (list(cache["kinds"]), cache["runs"], cache["last_run_compiled"]) == (["jax"], 1, False)


def test_bench_gives_the_warm_starts_a_real_cache_and_leaves_the_users_alone(
    wc, jax_image, tmp_path, store_path
):
    note = "import os; d = os.getenv('JAX_COMPILATION_CACHE_DIR')\n"
    note += "print(d and bool(os.listdir(d)), file=open('/out/log', 'a'))\n"
    words = ["-v", f"{tmp_path}:/out", "--network=none", jax_image, "python3", "-c", note + JAX]
    result = json.loads(wc("bench", "--json", "--repeat=1", *words).stdout)
    assert (tmp_path / "log").read_text().split() == ["None"] * 3 + ["False", "True"]
    assert result["warm_speedup"] == result["plain_seconds"] / result["warm_seconds"]
    assert list(store_path.glob("caches/*")) == []


def test_bench_says_so_when_warm_is_no_faster(wc, image):
    slower_with_a_cache = '[ -z "$CUDA_CACHE_PATH" ] || sleep 3'
    said = wc(
        "bench", "--repeat=1", "--network=none", image, "sh", "-c", slower_with_a_cache
    ).stdout
    assert [line[:11] for line in said.splitlines()[:4]] == [
        "docker run ",
        "-v by hand ",
        "first start",
        "warm start ",
    ]
    assert "no cache reaches" in said


def test_bench_refuses_to_time_a_failing_workload(wc, image):
    words = ["--network=none", image, "sh", "-c", "echo broken; exit 4"]
    assert "status 4: broken" in wc("bench", *words, status=1).stderr


def test_bench_keeps_the_default_folders_for_its_row_by_hand(wc, image, tmp_path):
    script = (
        "mkdir -p ~/.triton/cache; ls ~/.triton/cache | wc -l >> /out/log; touch ~/.triton/cache/k"
    )
    line = ("--repeat=1", "--network=none", f"-v{tmp_path}:/out", image, "sh", "-c", script)
    assert json.loads(wc("bench", "--json", *line).stdout)["by_hand_seconds"] > 0
    assert (tmp_path / "log").read_text().split() == ["0", "0", "1", "0", "0"]
