"""`bake` on a real engine, with the stand-in driver."""

import json

import pytest

from tests.support.images import add_busybox, docker, import_folder, write_files
from tests.support.stand_in import library

LIB = "/lib/libkernels.so"
ROOT = "/var/cache/warmcontainer"
PLAIN = ("run", "--rm", "--network=none")
NO_JIT = ("-e", "CUDA_DISABLE_PTX_JIT=1")


@pytest.fixture
def cuda_image(gpu, make_image):
    files = {LIB: library("one", "two"), **gpu.workload}
    return lambda *changes: make_image(f'CMD ["workload", "{LIB}"]', *changes, files=files)


def details(image):
    return json.loads(docker("image", "inspect", image))[0]


def bakes(image):
    return json.loads(details(image)["Config"]["Labels"]["io.warmcontainer.baked"])["bakes"]


def codes(wc, image):
    return {found["code"] for found in json.loads(wc("doctor", image, "--json").stdout)["findings"]}


def test_an_image_with_no_shell_starts_warm_for_any_uid_and_is_otherwise_unchanged(
    wc, gpu, new_tag, tmp_path
):
    write_files(tmp_path / "root", {LIB: library("one", "two"), **gpu.workload})
    changes = ('ENTRYPOINT ["/bin/workload"]', f'CMD ["{LIB}"]', "USER 99", "WORKDIR /lib")
    changes += ("EXPOSE 80", "LABEL team=a", "ENV A=b", "ONBUILD ENV BUILT=1", "VOLUME /data")
    base, baked, child = import_folder(tmp_path / "root", new_tag(), *changes), new_tag(), new_tag()
    wc("bake", *gpu.flags, "-e", "TOKEN=secret", base, "--tag", baked)

    docker("build", "-q", "-t", child, "-", input=f"FROM {baked}\n")
    assert docker(*PLAIN, *NO_JIT, base, check=False) == "load failed"
    for words in ([baked], ["-u", "0", baked], ["--read-only", "-v", ROOT, baked], [child]):
        assert docker(*PLAIN, *NO_JIT, *words) == "loaded"
    old, new = details(base), details(baked)
    added = [f"CUDA_CACHE_PATH={ROOT}/cuda", "CUDA_CACHE_MAXSIZE=4294967296"]
    del new["Config"]["Labels"]["io.warmcontainer.baked"]
    assert new["Config"] == old["Config"] | {"Env": old["Config"]["Env"] + added}
    assert new["RootFS"]["Layers"][:-1] == old["RootFS"]["Layers"]
    assert [(b["base"], b["base_id"], b["driver"], b["arch"]) for b in bakes(baked)] == [
        (base, "sha256:" + old["Id"].removeprefix("sha256:"), "580.1.1", "sm_90")
    ]

    done = wc("run", *gpu.flags, *NO_JIT, "-u", "1234", baked)
    assert done.stdout == "loaded\n" and ": warm: " in done.stderr


def test_baking_again_on_another_host_adds_to_the_image(wc, gpu, cuda_image, new_tag):
    first, second, third = new_tag(), new_tag(), new_tag()
    wc("bake", cuda_image(), "--tag", first)
    assert "bake-fits" in codes(wc, first)

    gpu.change(archs="75", driver="535.1.1")
    on_sm_75 = ("-e", "CUDA_VISIBLE_DEVICES=GPU-75")
    assert "bake-does-not-fit" in codes(wc, first)
    assert docker(*PLAIN, *on_sm_75, first) == "loaded"
    assert docker(*PLAIN, *on_sm_75, *NO_JIT, first, check=False) == "load failed"
    wc("bake", first, "--tag", second)
    assert docker(*PLAIN, *on_sm_75, *NO_JIT, second) == docker(*PLAIN, *NO_JIT, second) == "loaded"
    assert [bake["arch"] for bake in bakes(second)] == ["sm_90", "sm_75"]
    assert "bake-fits" in codes(wc, second)
    script = f"od -An -tu4 -N8 {ROOT}/cuda/index; find {ROOT}/cuda -type d -perm 777 | wc -l"
    assert docker(*PLAIN, second, "sh", "-c", script).split() == ["65", "4", str(1 + 16 + 256)]

    wc("bake", second, "--tag", third, "--from-store")
    assert details(third)["Id"] == details(second)["Id"]


def test_the_images_own_cache_path_is_warm_and_the_folders_above_it_are_kept(
    wc, gpu, new_tag, tmp_path
):
    root = tmp_path / "root"
    add_busybox(root)
    write_files(root, {LIB: library("one"), "data/real/keep": "kept", **gpu.workload})
    (root / "data").chmod(0o1777)
    (root / "opt").symlink_to("data/../data/real")
    base, baked = import_folder(root, new_tag(), "ENV CUDA_CACHE_PATH=/opt/jit/cache"), new_tag()
    wc("bake", "--entrypoint", "/bin/workload", base, "--tag", baked)
    script = f"/bin/workload {LIB}; cat /opt/keep; stat -c ' %a' /data; readlink /opt"
    shown = docker(*PLAIN, *NO_JIT, "-u", "1234", baked, "/bin/sh", "-c", script)
    assert shown.split() == ["loaded", "kept", "1777", "data/../data/real"]


def test_the_same_cache_gives_the_same_layer_and_only_what_is_safe_is_baked(
    wc, image, new_tag, tmp_path, monkeypatch
):
    monkeypatch.setenv("WARMCONTAINER_ENABLE", "huggingface,numba")
    variables = (
        "$TRITON_CACHE_DIR $NUMBA_CACHE_DIR $WARP_CACHE_PATH $TORCHINDUCTOR_CACHE_DIR $HF_HUB_CACHE"
    )
    script = f"""umask 77; for d in {variables}; do
        mkdir $d/k; echo code >$d/k/entry; touch -d @1600000000 $d/k/entry
        ln -s /etc/passwd $d/link; touch $d/.wh.k; done"""
    first, second, third = new_tag(), new_tag(), new_tag()
    done = wc("bake", "--network=none", "-u", "1234", image, "--tag", first, "--warm-up", script)
    assert "left out inductor" in done.stderr and "--same-hardware" in done.stderr
    show = ("sh", "-c", f"find {ROOT} ! -type d | sort | xargs stat -c '%n %a %Y'; echo $USER")
    assert docker(*PLAIN, "-u", "99", first, *show).splitlines() == [
        f"{ROOT}/image/numba/k/entry 666 1600000000",
        f"{ROOT}/tag/triton/k/entry 666 1600000000",
    ]
    done = wc("run", "--rm", "--network=none", first, "sh", "-c", "cat $NUMBA_CACHE_DIR/k/entry")
    assert done.stdout == "code\n"

    wc("cache", "export", image, "-o", "cache.tar.zst")
    monkeypatch.setenv("WARMCONTAINER_HOME", str(tmp_path / "other"))
    wc("cache", "import", "cache.tar.zst")
    wc("bake", "-u", "1234", image, "--tag", second, "--from-store")
    assert details(second)["RootFS"] == details(first)["RootFS"]

    wc("bake", "-u", "1234", image, "--tag", third, "--from-store", "--same-hardware")
    assert bakes(third)[0]["kinds"] == ["inductor", "triton", "numba"]
    assert bakes(third)[0]["hardware"] and not bakes(first)[0]["hardware"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--from-store"], "no cache to bake"),
        (["--warm-up", "false"], "exited with status 1"),
        (["--from-store", "--warm-up", "true"], "runs no --warm-up"),
        (["--tag", "Upper"], "not the name of an image"),
        (["python"], "takes no command"),
    ],
)
def test_a_bake_that_cannot_work_says_why_and_makes_no_image(words, said, wc, image, new_tag):
    baked = new_tag()
    done = wc("bake", "--network=none", image, "--tag", baked, *words, status=None)
    assert done.returncode and said in done.stderr, done.stderr
    assert docker("images", "-q", baked) == ""
