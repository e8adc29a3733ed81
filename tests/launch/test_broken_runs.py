"""A damaged, full or deleted store gives Docker's result, at worst cold and with one warning."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.support.caches import RUN, read, write
from tests.support.images import docker
from tests.support.stand_in import helpers_of, wait_for
from warmcontainer.store import leftovers, paths
from warmcontainer.store.root import Store
from warmcontainer.system import tree

INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"


def link(variable):
    """As Inductor does: a library that exists is loaded, and is never built again."""
    script = f"d=${variable}/ab; mkdir -p $d; [ -e $d/k.so ] || echo built > $d/k.so; cat $d/k.so"
    return ("sh", "-c", script)


def cut(variable):
    return ("sh", "-c", f"mkdir -p ${variable}/ab; : > ${variable}/ab/k.so")


@pytest.mark.parametrize(
    "variable",
    [
        INDUCTOR,
        "VLLM_CACHE_ROOT",
        "FLASHINFER_WORKSPACE_BASE",
        "SGLANG_JIT_CACHE_DIR",
        "DG_JIT_CACHE_DIR",
        "HUMMING_CACHE_DIR",
        "PYTORCH_KERNEL_CACHE_PATH",
        "TRITON_CACHE_DIR",
    ],
)
def test_a_cut_off_library_is_built_again(wc, image, variable):
    wc(*RUN, image, *cut(variable))
    assert wc(*RUN, image, *link(variable)).stdout == "built\n"


def test_a_cut_off_library_beside_a_running_container_costs_one_cold_start(wc, image, store_path):
    wc(*RUN, "--detach", image, "sleep", "100")
    wc(*RUN, image, *cut(INDUCTOR))
    done = wc(*RUN, image, *link(INDUCTOR))
    assert done.stdout == "built\n" and done.stderr.count("warning") == 1
    (path,) = store_path.glob("caches/*/cpu-*/data/inductor/ab/k.so")
    assert path.stat().st_size == 0, "its writer may still be at work"
    os.utime(path, (1e9, 1e9))
    assert "warning" not in wc(*RUN, image, *link(INDUCTOR)).stderr
    assert path.read_text() == "built\n"


def test_only_a_cut_xla_entry_is_found(tmp_path):
    message = b"\x0a\x03key\x12\xc8\x01" + bytes(200)
    for name, size in (("whole.pb", 999), ("cut.pb", 100), ("in-a-length.pb", 7), ("empty.pb", 0)):
        (tmp_path / name).write_bytes(message[:size])
    with tree.folder(str(tmp_path)) as fd:
        assert set(leftovers.cut_single_files(fd, 0)) == {"cut.pb", "in-a-length.pb", "empty.pb"}


@contextlib.contextmanager
def small_disk(store_path, options):
    store_path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "x", store_path]).returncode:
        pytest.skip("this user cannot mount")
    try:
        yield
    finally:
        wait_for(lambda: not helpers_of(store_path))
        subprocess.run(["umount", "-l", store_path], check=True)


@pytest.mark.parametrize("options", ["size=2m", "size=4g,noexec", "size=4g,nr_inodes=900"])
def test_a_store_that_would_fail_a_compile_keeps_only_the_drivers_cache(
    wc, image, store_path, options
):
    script = f"""set -e; d=${{{INDUCTOR}:-/tmp}}; head -c 3000000 /dev/zero > $d/entry
    cd $d; touch $(seq 1000); cp /bin/busybox true; ./true; echo $CUDA_CACHE_PATH"""
    with small_disk(store_path, options):
        done = wc(*RUN, image, "sh", "-c", script)
    assert done.stdout.endswith("/cuda\n") and done.stderr.count("warning") == 1


def test_a_container_that_is_not_roots_restarts_without_the_store(wc, image, store_path):
    folders = f"${INDUCTOR} ${INDUCTOR}/aotautograd $VLLM_CACHE_ROOT $TRITON_CACHE_DIR"
    step = "mkdir -p {0}; cat {0}/e || true; echo {0} > {0}/e"
    script = "set -e; " + "; ".join(step.format(folder) for folder in folders.split())
    flags = ("--network=none", "--user=1000")
    container = wc("create", *flags, image, "sh", "-c", script).stdout.strip()
    docker("cp", __file__, f"{container}:/copied")
    assert docker("start", "-a", container) == ""
    kept = docker("start", "-a", container).split()
    assert [path.rpartition("/")[2] for path in kept] == ["inductor", "vllm", "triton"]
    assert wc("run", "--rm", *flags, image, *read(INDUCTOR, "e")).stdout.endswith("/inductor\n")
    wait_for(lambda: not helpers_of(store_path))
    shutil.rmtree(store_path)
    assert docker("start", "-a", container) == ""
    wc("run", *flags, image, *write(INDUCTOR, "e"))
    assert docker("start", "-a", container) == "compiled"


def test_hosts_that_share_a_network_store_get_their_own_caches(store_path, monkeypatch):
    def store_of(host):
        monkeypatch.setattr(paths, "host_name", lambda: host)
        return Store.locate().open()

    monkeypatch.setattr("warmcontainer.store.mounts.filesystem_of", lambda path: "lustre")
    first, second, third = (store_of(host).caches_path for host in "abc")
    assert first == str(store_path / "caches") and len({first, second, third}) == 3
    assert [store_of(host).caches_path for host in "ba"] == [second, first]
