"""Split compiles, the order of work, progress and the status line, against the stand-in driver."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import termios
import time
import tty

import pytest

from tests.support.images import docker
from tests.support.proxy import engine_proxy
from tests.support.stand_in import LIB, entries, helpers_of, library, wait_for, warm
from warmcontainer.store.root import Store

BULK = " .entry a .entry b " + "x" * (1 << 20)
SITE = "/usr/lib/python3/site-packages"
several_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def threads(gpu):
    return {row.module: int(row.threads) for row in gpu.log()}


@several_cores
def test_a_split_module_is_filed_where_the_workload_looks_and_the_trial_is_made_once(
    wc, gpu, with_modules
):
    image = with_modules("large" + BULK, "small")
    warm(wc, image)
    assert threads(gpu) == {"large": 2, "small": 1}
    assert wc("verify", *gpu.flags, image).stdout.startswith("warm")
    warm(wc, with_modules("another" + BULK))
    assert threads(gpu)["another"] == 2
    assert len(gpu.log(probes=True)) == 2


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("refused", "refuses the option"),
        ("other-code", "other machine code"),
        ("other-key", "do not end their key"),
        ("unfound", "does not find a refiled entry"),
    ],
)
def test_a_driver_that_fails_the_trial_compiles_plainly_and_doctor_says_so(
    wc, gpu, with_modules, fault, said
):
    gpu.change(split=fault)
    image = with_modules("large" + BULK)
    warm(wc, image)
    assert threads(gpu) == {"large": 1}
    wc("verify", *gpu.flags, image)
    warm(wc, with_modules("next" + BULK))
    assert [row.threads for row in gpu.log("started") if row.module == "next"] == ["1"]
    found = json.loads(wc("doctor", "--json", status=None).stdout)["findings"]
    (finding,) = [finding for finding in found if finding["code"] == "split-compile-off"]
    assert said in finding["evidence"][0]


@several_cores
def test_a_split_compile_starts_beside_the_trial_and_is_not_filed_if_that_fails(
    program, gpu, with_modules, store_path
):
    gpu.change(split="other-code")
    image = with_modules("large" + BULK)
    (store_path / "memos").mkdir(parents=True)
    with open(Store(str(store_path)).memo_path("split-580.1.1-90") + ".lock", "w") as trial:
        fcntl.flock(trial, fcntl.LOCK_EX)
        process = subprocess.Popen([*program, "warm", image])
        wait_for(lambda: threads(gpu) == {"large": 2})
        assert not entries(store_path)
    assert process.wait() == 0
    (entry,) = entries(store_path)
    assert entry.read_bytes()[-8:] == struct.pack("Q", 1)  # The stand-in's note of its threads.


def test_the_setting_turns_splitting_off(wc, gpu, with_modules):
    warm(wc, with_modules("large" + BULK), env={"WARMCONTAINER_SPLIT": "off"})
    assert [(row.module, row.threads) for row in gpu.log()] == [("large", "1")]
    assert not gpu.log(probes=True)


def test_a_module_that_fails_when_split_is_compiled_plainly(wc, gpu, with_modules):
    assert warm(wc, with_modules("odd unsplittable" + BULK))["failed"] == []
    assert threads(gpu) == {"odd": 1}


@pytest.mark.parametrize("driver", [{}, {"libraries": "old", "driver": "470.1.1"}])
def test_relocatable_code_is_precompiled(wc, gpu, with_modules, driver):
    gpu.change(**driver)
    image = with_modules("rdc1", "rdc2")
    assert warm(wc, image)["compiled"] == 2
    wc("verify", *gpu.flags, image)
    assert warm(wc, image)["cached"] == 2


def tensorflow(with_modules):
    own = f"{SITE}/tensorflow/python/_pywrap_tensorflow_internal.so"
    files = {
        own: library("own1 tensorflow", "own2 tensorflow"),
        f"{SITE}/tensorflow-2.1.0.dist-info/METADATA": "",
        "/lib/libcudnn.so.7": library("dnn " + "x" * 900),
        "/lib/libcublasLt.so.10": library("light"),
        "/lib/libcusparse.so.10": library("sparse1 x", "sparse2 " + "x" * 2000, "sparse3 xxx"),
    }
    return with_modules(files=files)


def test_a_frameworks_own_code_comes_first_and_seldom_called_libraries_wait_to_be_loaded(
    wc, gpu, with_modules, store_path
):
    image = tensorflow(with_modules)
    wait = ["sh", "-c", "until grep -qs $0 /stand-in/compiled; do sleep 0.1; done; sleep 1"]
    wc("run", "--warm-jobs=1", *gpu.flags, image, *wait, "light")
    wait_for(lambda: not helpers_of(store_path))
    assert gpu.modules() == ["own1", "own2", "dnn", "light"]
    wait[2] = f"sleep 1; workload /lib/libcusparse.so.10 1; {wait[2]}"
    assert ": warm: " in wc("run", *gpu.flags, image, *wait, "sparse3").stderr
    assert {"sparse2", "sparse3"} <= set(gpu.modules(by="worker"))


@several_cores
def test_workers_start_during_the_scan_and_drop_a_library_that_proves_unneeded(
    wc, gpu, with_modules, store_path, tmp_path_factory
):
    own = f"{SITE}/mxnet/libmxnet.so"
    files = {
        "/lib/libcublas.so.8": library("early gate open " + "x" * 900, "unneeded"),
        "/lib/libcafe.so": library("stranger"),
        "/opt/weights": bytes(64 << 20),
        own: library("own1 mxnet", "own2 mxnet"),
        f"{SITE}/mxnet-1.2.0.dist-info/METADATA": "",
    }
    image, was_started = with_modules(files=files), []

    def trickle():
        was_started.append("early" in gpu.modules("started"))
        time.sleep(0 if was_started[-1] else 0.03)

    with engine_proxy(tmp_path_factory.mktemp("e") / "s", while_exporting=trickle) as url:
        line = ["-d", "--warm-jobs=1", *gpu.flags, image, "sh", "-c"]
        ran = wc("run", *line, f"workload {own} 1; sleep 200", env={"DOCKER_HOST": url})
        wait_for(lambda: list(store_path.glob("caches/*/driver-*/shortfall-*")))
        (gpu.folder / "open").touch()
        wait_for(lambda: list(store_path.glob("caches/*/driver-*/precompiled-*")))
        docker("kill", ran.stdout.strip())
        wait_for(lambda: not helpers_of(store_path))
    assert was_started[-1]
    assert gpu.modules(by="worker") == ["early", "own2"]


@pytest.mark.parametrize("command", ["run", "warm", "verify", "bench", "bake"])
def test_each_command_warns_of_an_old_cudnn(wc, gpu, with_modules, new_tag, command):
    image = tensorflow(with_modules)
    words = {
        "run": [image, "sh", "-c", "until grep -qs dnn /stand-in/compiled; do sleep 0.1; done"],
        "bench": ["--repeat=1", image, "true"],
        "bake": ["--tag", new_tag(), image],
    }.get(command, [image, "true"])
    said = wc(command, *gpu.flags, *words).stderr
    assert said.count("warning: the cuDNN in /lib/libcudnn.so.7 can give wrong numbers on") == 1
    assert "Stand-in 90" in said
    assert "WARMCONTAINER_ENABLE=tensorflow-no-autotune" in said


def test_a_cudnn_inside_another_library_is_found_but_is_no_matter_on_an_older_gpu(
    wc, gpu, with_modules
):
    image = with_modules("_ZN5cudnn6detail", files={"/lib/libcublas.so.9.2": library("gemm")})
    assert (
        f"the cuBLAS in /lib/libcublas.so.9.2 and the cuDNN in {LIB} can"
        in wc("warm", *gpu.flags, image).stderr
    )
    gpu.change(archs="75")
    assert "cuDNN" not in wc("run", *gpu.flags, image, "true").stderr


def test_progress_leaves_the_containers_unfinished_line_alone_on_a_raw_terminal(
    program, gpu, with_modules
):
    image = with_modules("empty", "slow gate open")
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
    with subprocess.Popen([*program, "run", *gpu.flags, image], stderr=theirs) as process:
        seen = b""
        while b"left\r\n" not in seen:
            seen += os.read(ours, 1000)
        (gpu.folder / "open").touch()
    assert process.returncode == 0
    assert b"\n" + b" " * 50 + b"\rwarmcontainer: compiling on " in seen
    assert b" 0/1 modules, about " in seen


def test_quiet_silences_progress(wc, gpu, with_modules):
    image = with_modules("empty", "slow gate open")
    script = f"workload {LIB} 1; until grep -qs slow /stand-in/started; do sleep 0.1; done; sleep 5"
    assert wc("run", "--warm-quiet", *gpu.flags, image, "sh", "-c", script).stderr == ""


def test_a_cache_is_called_incomplete_until_anyone_has_compiled_the_rest(
    wc, gpu, with_modules, store_path
):
    image = with_modules("empty", "slow gate open", "third")
    started = wc("run", "-d", *gpu.flags, image, "sh", "-c", f"workload {LIB} 1; sleep 200")
    wait_for(lambda: "slow" in gpu.modules("started"))
    docker("kill", started.stdout.strip())
    wait_for(lambda: not helpers_of(store_path))
    left = 3 - len(entries(store_path))
    (gpu.folder / "open").touch()
    line = ["run", "--warm-no-precompile", *gpu.flags, image]
    said = wc(*line).stderr
    assert "warmcontainer: incomplete: " in said
    assert f"has {left} of 3 modules still to compile" in said
    assert ": warm: " in wc(*line).stderr


def test_an_image_that_compiles_nothing_is_cold_once_for_each_build(wc, make_image):
    image = make_image()
    line = ["run", "--rm", "--network=none", image, "true"]
    assert ": cold: first run" in wc(*line).stderr
    for _ in range(3):
        assert ": unknown: " in wc(*line).stderr
    make_image("ENV REBUILT=1", tag=image)
    assert ": cold: " in wc(*line).stderr


def test_a_failed_module_shows_in_doctor_and_is_tried_at_three_starts(
    wc, gpu, with_modules, store_path
):
    image = with_modules("empty", "bad reject")
    for _ in range(4):
        wc("run", *gpu.flags, image, "sh", "-c", f"workload {LIB} 1; sleep 5")
        wait_for(lambda: not helpers_of(store_path))
    assert gpu.modules("started").count("bad") == 3
    assert f"{LIB} at 0x" in wc("doctor").stdout


def test_background_work_that_breaks_shows_in_doctor(wc, gpu, with_modules, store_path):
    gpu.change(cuinit=100)
    script = f"workload {LIB} 1; until grep -qs cuInit /memos/failures-*; do sleep 0.1; done"
    image = with_modules("empty", "other")
    (store_path / "memos").mkdir(parents=True, exist_ok=True)
    wc("run", *gpu.flags, "-v", f"{store_path}/memos:/memos", image, "sh", "-c", script)
    assert "cuInit gave error 100" in wc("doctor").stdout
