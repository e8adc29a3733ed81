"""Scheduling, resuming, crashes and clean-up, against the stand-in driver."""

import os
import signal
import struct
import subprocess

import pytest

from tests.support.caches import repository
from tests.support.images import docker
from tests.support.stand_in import LIB, entries, helpers_of, library, wait_for, warm

MODULES = ("small", "large " + "x" * 900, "medium " + "x" * 400, "small")


def test_distinct_modules_are_compiled_largest_first_and_the_workload_finds_them(
    wc, gpu, with_modules, store_path
):
    image = with_modules(*MODULES)
    assert warm(wc, "--jobs", "1", image)["compiled"] == 3
    done = wc("run", *gpu.flags, "-u", "1234", image)
    assert (done.stdout, gpu.modules()) == ("loaded\n", ["large", "medium", "small"])
    assert ": warm: " in done.stderr
    (index,) = store_path.glob("caches/*/driver-*/data/index")
    total_bytes = sum(entry.stat().st_size - 28 for entry in entries(store_path))
    assert struct.unpack("<IIQ", index.read_bytes()[:16]) == (0x41, 3, total_bytes)


def test_workers_run_side_by_side_up_to_the_limit(program, gpu, with_modules):
    image = with_modules(*(f"m{n} gate open" for n in range(5)))
    workers = min(2, len(os.sched_getaffinity(0)))
    with subprocess.Popen([*program, "warm", "--jobs", "2", image]) as process:
        wait_for(lambda: len(gpu.log("started")) == workers)
        (gpu.folder / "open").touch()
    assert process.returncode == 0
    assert len({row.pid for row in gpu.log()}) == workers


def test_what_the_workload_compiled_is_skipped_and_a_deleted_entry_is_not(
    wc, gpu, with_modules, store_path
):
    image = with_modules(*MODULES)
    wc("run", "--warm-no-precompile", *gpu.flags, image, "workload", LIB, "2")
    result = warm(wc, image)
    assert (result["compiled"], result["cached"]) == (1, 2)
    assert gpu.modules(by="worker") == ["medium"]
    entries(store_path)[0].unlink()
    assert warm(wc, image)["compiled"] == 1


def test_a_killed_warm_leaves_no_worker_and_resumes_with_the_rest(
    wc, program, gpu, with_modules, store_path
):
    image = with_modules("first " + "x" * 99, "second gate open", "third")
    with subprocess.Popen([*program, "warm", "--jobs=1", image]) as process:
        wait_for(lambda: "second" in gpu.modules("started"))
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: not helpers_of(store_path))
    (gpu.folder / "open").touch()
    assert warm(wc, image)["cached"] == 1
    assert sorted(gpu.modules()) == ["first", "second", "third"]
    assert list((store_path / "scratch").iterdir()) == []


def test_a_module_that_crashes_or_is_rejected_is_reported_and_the_rest_compile(
    wc, gpu, with_modules
):
    image = with_modules("a crash xxxxxxxxxxxxxxxx", "b reject xxxxxxxx", "c", "d")
    result = warm(wc, "--jobs=1", image, status=1)
    assert [(f["library"], f["reason"]) for f in result["failed"]] == [
        (LIB, "the worker crashed (SIGABRT)"),
        (LIB, "cuLibraryLoadData gave error 218"),
    ]
    assert sorted(gpu.modules()) == ["c", "d"]


def test_a_driver_before_cuda_12_compiles_in_a_context(wc, gpu, with_modules):
    gpu.change(libraries="old", driver="470.1.1")
    assert warm(wc, with_modules(*MODULES))["compiled"] == 3


def test_each_architecture_of_the_host_gets_its_entries(wc, gpu, with_modules):
    gpu.change(archs="90 75 90")
    warm(wc, with_modules("only"))
    assert sorted(row.arch for row in gpu.log()) == ["75", "90"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["used"]),
        (["--library", "other"], ["unused"]),
        (["--all-libraries"], ["unused", "used"]),
    ],
)
def test_libraries_are_chosen_by_the_command_by_name_or_all(
    wc, gpu, with_modules, options, expected
):
    warm(wc, *options, with_modules("used", files={"/lib/libother.so": library("unused")}))
    assert sorted(gpu.modules()) == expected


def test_an_unknown_library_name_is_an_error(wc, gpu, with_modules):
    assert "matches 'cudnn'" in wc("warm", "--library=cudnn", with_modules("a"), status=2).stderr


def test_with_a_compat_driver_and_no_python_only_the_workload_warms(wc, gpu, with_modules):
    files, changes = {"/compat/libcuda.so.590.1.1": library()}, ["ENV LD_LIBRARY_PATH=/compat"]
    result = warm(wc, *gpu.flags, with_modules("a", files=files, changes=changes), "workload", LIB)
    assert "compat/libcuda.so.590.1.1" in result["not_precompiled"]
    assert [row.by for row in gpu.log()] == ["workload"]


def test_a_driver_that_does_not_start_is_named(wc, gpu, with_modules):
    gpu.change(cuinit=100)
    assert "cuInit gave error 100" in warm(wc, with_modules("a"))["not_precompiled"]


def test_without_a_gpu_warm_says_what_it_did_and_did_not_do(wc, gpu, with_modules):
    gpu.change(archs="")
    image = with_modules("a")
    said = wc("warm", image).stderr
    assert "did not precompile: this host has no NVIDIA driver or GPU" in said
    assert "nothing was compiled" in said
    assert "ran the warm-up" in wc("warm", "--network=none", image, "true").stderr
    assert "status 1" in wc("warm", "--network=none", image, "false", status=1).stderr


def test_warm_all_refills_every_recent_image_after_a_driver_upgrade(wc, gpu, with_modules):
    one, two, gone = with_modules("one"), with_modules("two"), with_modules("gone")
    for image in (one, two, gone):
        wc("run", "--warm-no-precompile", *gpu.flags, image)
    docker("rmi", gone)
    gpu.change(driver="590.2.2")
    assert "cold: new driver (590.2.2; " in wc("run", *gpu.flags, one, "true").stderr
    assert f"skipping {gone}" in wc("warm", "--all").stderr
    assert sorted(gpu.modules(by="worker")) == ["one", "two"]
    assert ": warm: " in wc("run", *gpu.flags, two).stderr
    assert wc("cache", "prune").stdout.count("for the replaced driver 580.1.1") == 3


def test_a_cold_run_precompiles_at_low_priority_and_leaves_nothing_behind(
    wc, program, gpu, with_modules, store_path
):
    image = with_modules("empty", "slow gate open", "b " + "x" * 300, "c " + "x" * 200)
    with subprocess.Popen([*program, "run", *gpu.flags, image]) as process:
        wait_for(lambda: len(entries(store_path)) == 3)
        (gpu.folder / "open").touch()
    assert process.returncode == 0
    assert {row.niceness for row in gpu.log() if row.by == "worker"} == {"19"}
    assert not {"b", "c"} & set(gpu.modules(by="workload"))
    wait_for(lambda: not helpers_of(store_path))
    assert list((store_path / "scratch").iterdir()) == []


def test_detached_containers_that_start_together_compile_each_module_once(
    wc, program, gpu, with_modules, store_path
):
    image = with_modules(*(f"m{n} takes 20" for n in range(6)))
    script = f"until [ -e /stand-in/go ]; do sleep 0.1; done; workload {LIB}"
    command = [*program, "run", "-d", *gpu.flags, image, "sh", "-c", script]
    starts = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert all(len(start.communicate()[0].strip()) == 64 for start in starts)
    wait_for(lambda: len(entries(store_path)) == 6)
    (gpu.folder / "go").touch()
    wait_for(lambda: not helpers_of(store_path))
    assert sorted(gpu.modules()) == [f"m{n}" for n in range(6)]


def test_workers_end_with_the_container(wc, gpu, with_modules, store_path):
    image = with_modules("stuck gate never")
    started = wc("run", "-d", *gpu.flags, image, "sh", "-c", f"sleep 200; workload {LIB}")
    wait_for(lambda: gpu.modules("started"))
    docker("kill", started.stdout.strip())
    wait_for(lambda: not helpers_of(store_path))
    assert gpu.modules() == []


def test_no_helper_waits_for_a_container_that_never_started(wc, gpu, with_modules, store_path):
    image = with_modules("one")
    kept = [flag for flag in gpu.flags if flag != "--rm"]
    wc("run", "-d", *kept, f"--name={repository(image)}", image, "/no/such/program", status=127)
    assert docker("container", "inspect", "-f{{.State.Status}}", repository(image)) == "created"
    wait_for(lambda: not helpers_of(store_path))
    assert gpu.modules() == []


@pytest.mark.parametrize(
    ("options", "version"),
    [(["--warm-no-precompile"], (6, 4)), ([], (8, 0))],
    ids=["turned off", "one module of a lazily loaded library"],
)
def test_nothing_more_is_compiled_than_the_workload_needs(wc, gpu, with_modules, options, version):
    image = with_modules("used", "unused", version=version)
    wc("run", *options, *gpu.flags, image, "sh", "-c", f"workload {LIB} 1; sleep 4")
    assert gpu.modules("started") == ["used"]
