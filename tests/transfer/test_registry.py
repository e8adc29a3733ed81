"""`cache push`, `cache pull` and `--warm-from`, against a real registry."""

import base64
import hashlib
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import stored, workloads
from tests.support.caches import RUN, WARM
from tests.support.images import docker, write_files
from tests.support.registry import PASSWORD, USER, Registry, silent_repository
from tests.support.stand_in import library, wait_for
from tests.support.strict_registry import StrictRegistry

LIB = "/lib/libkernels.so"
ROOT = "/var/cache/warmcontainer"


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield registry
    assert images_of(registry) == []


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    """Go on as another host would: with an empty store."""

    def move(name):
        monkeypatch.setenv("WARMCONTAINER_HOME", str(tmp_path / name))
        return tmp_path / name

    return move


def images_of(registry):
    return [line for line in docker("images", "--digests").splitlines() if registry.address in line]


def warnings(done):
    return [line for line in done.stderr.splitlines() if "warmcontainer: warning" in line]


def write_entry(wc, image, *variables, flags=()):
    script = "; ".join(f"echo code >${variable}/entry" for variable in variables)
    wc(*WARM, *flags, image, "sh", "-c", script)


@pytest.mark.parametrize("with_password", [False, True])
def test_a_real_compile_cache_is_warm_on_a_second_hosts_first_run(
    with_password, wc, jax_image, move_to, store_path, tmp_path, monkeypatch
):
    compile_ = ("python3", "-c", workloads.JAX)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with Registry(tmp_path / "registry", with_password) as registry:
        from_registry = ("--warm-from", registry.repository)
        if with_password:
            refused = wc(*RUN, *from_registry, jax_image, *compile_)
            assert ["docker login" in line for line in warnings(refused)] == [True]
            done = wc(
                "cache", "push", "--include-private", jax_image, registry.repository, status=1
            )
            assert "docker login" in done.stderr
            login = {"auth": base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}
            (tmp_path / "config.json").write_text(json.dumps({"auths": {registry.address: login}}))
        else:
            wc(*WARM, jax_image, *compile_)
        wc("cache", "push", "--include-private", jax_image, registry.repository)

        second = move_to("second")
        logged = ("-e", "JAX_LOG_COMPILES=1", "-u", "1234")
        done = wc(*RUN, *from_registry, *logged, jax_image, *compile_)
        assert ": warm: " in done.stderr and "compilation cache hit" in done.stderr
        pushed, pulled = stored.contents(store_path), stored.contents(second)
        assert pulled == {p: (data, ns // 10**9 * 10**9) for p, (data, ns) in pushed.items()}

        asked = registry.requests()
        wc(*RUN, *from_registry, "-u", "1234", jax_image, "true")
        assert registry.requests() == asked and images_of(registry) == []


def test_one_repository_serves_several_hosts_and_a_new_tag_finds_the_driver_cache(
    wc, gpu, make_image, new_tag, registry, move_to
):
    files = {LIB: library("one", "two"), **gpu.workload}
    image = make_image(f'CMD ["workload", "{LIB}"]', files=files)
    pushed = {}
    for arch in ("75", "90"):
        gpu.change(archs=arch)
        said = wc("warm", "--push", registry.repository, image).stderr
        pushed[arch] = re.findall(r"pushed (\S+)", said)[-1]
    assert len([tag for tag in registry.tags() if tag.startswith("wc-test")]) == 4

    later = new_tag("2", image.partition(":")[0])
    docker("tag", image, later)
    second = move_to("second")
    strict = ("--warm-from", registry.repository, "--warm-strict")
    assert wc("run", *gpu.flags, *strict, later).stdout == "loaded\n"
    assert len(stored.contents(second)) == 2

    third = move_to("third")
    pinned = {arch: f"{registry.repository}@{pushed[arch].partition('@')[2]}" for arch in pushed}
    done = wc("cache", "pull", image, pinned["75"], status=1)
    assert "sm_75 (this host has sm_90)" in done.stderr and stored.contents(third) == {}
    wc("cache", "pull", image, pinned["90"])
    assert stored.contents(third) == stored.contents(second)

    # What the generated Dockerfiles do.
    built = new_tag()
    dockerfile = f"FROM {image}\nCOPY --from={pinned['90']} {ROOT} {ROOT}\n"
    try:
        docker("build", "-q", "-t", built, "-", input=dockerfile)
    finally:
        docker("rmi", pinned["90"], check=False)
    environment = ("-e", f"CUDA_CACHE_PATH={ROOT}/cuda", "-e", "CUDA_DISABLE_PTX_JIT=1")
    script = f"workload {LIB} && touch {ROOT}/cuda/index {ROOT}/cuda/f/f/new"
    assert docker(*RUN, *environment, "-u", "1234", built, "sh", "-c", script) == "loaded"


def test_an_unchanged_cache_uploads_nothing_and_each_scope_reaches_only_hosts_that_it_fits(
    wc, make_image, registry, move_to, store_path, monkeypatch
):
    image = make_image()
    monkeypatch.setenv("WARMCONTAINER_ENABLE", "huggingface,cupy,numba")
    write_entry(wc, image, "CUPY_CACHE_DIR", flags=("-u", "7"))
    variables = ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HF_HUB_CACHE")
    write_entry(wc, image, *variables)
    first = wc("cache", "push", image, registry.repository).stdout

    second = move_to("second")
    wc("cache", "pull", image, registry.repository)
    expected = ["cpu/inductor/entry", "image/numba/entry", "tag/triton/entry"]
    assert sorted(stored.contents(second)) == expected
    before = len(registry.requests())
    assert wc("cache", "push", image, registry.repository).stdout == first
    assert any("uploads" in request for request in registry.requests()[:before])
    assert not any("uploads" in request for request in registry.requests()[before:])

    # A host with another CPU, and another build of the image.
    third = move_to("third")
    old_id = docker("images", "-q", image)
    make_image("ENV REBUILT=1", tag=image)
    docker("rmi", old_id)
    wc(*RUN, image, "true")
    (memo,) = third.glob("memos/machine-*")
    record = json.loads(memo.read_text())
    record[1]["cpu"] = "another CPU"
    memo.write_text(json.dumps(record))
    wc("cache", "pull", image, registry.repository)
    assert sorted(stored.contents(third)) == ["tag/triton/entry"]


def test_version_1_of_the_cache_image_opens(wc, gpu, registry, store_path, tmp_path):
    """Built as docs/transfer-formats.md gives it. Every release must find and open this."""
    key = {"tag": "1", "driver": "580.1.1", "arch": "sm_90"}
    hashed = hashlib.sha256(json.dumps(["team/app", "tag", key], sort_keys=True).encode())
    reference = f"{registry.repository}:app-tag-1-580.1.1-sm_90-{hashed.hexdigest()[:16]}"
    part = {"scope": "tag", "kind": "", "key": {"tag": "1", "user": "0", "arch": "sm_90"}}
    manifest = {"format": 1, "name": "team/app", "image": "team/app:1"}
    label = json.dumps(manifest | {"parts": [part | {"kinds": ["jax"]}]})

    def pull_after_pushing(*options, status):
        docker("build", "-q", "-t", reference, *options, tmp_path / "root")
        docker("push", reference)
        docker("rmi", reference)
        return wc("cache", "pull", "team/app:1", registry.repository, status=status).stderr

    write_files(tmp_path / "root", {f"{ROOT}/tag/jax/entry": "code"})
    write_files(tmp_path / "root", {"Dockerfile": "FROM scratch\nCOPY var /var\n"})
    link = tmp_path / f"root{ROOT}/tag/jax/link"
    link.symlink_to("entry")
    labelled = f"--label=io.warmcontainer.manifest={label}"
    assert "is not a cache image" in pull_after_pushing(status=1)
    assert "symbolic link" in pull_after_pushing(labelled, status=1)
    assert stored.contents(store_path) == {}
    link.unlink()
    pull_after_pushing(labelled, status=0)
    assert stored.contents(store_path)["tag/jax/entry"][0] == b"code"


def test_a_missing_cache_is_one_warning_and_is_soon_not_asked_for_again(wc, image, registry):
    asked = []
    for _ in range(3):
        done = wc(*RUN, "--warm-from", registry.repository, image, "echo", "ran")
        assert done.stdout == "ran\n" and ["has no cache" in w for w in warnings(done)] == [True]
        asked.append(len(registry.requests()))
    assert 0 < asked[0] < asked[1] == asked[2]


def test_a_stopped_registry_is_one_warning_for_run_and_an_error_for_pull(wc, image, registry):
    registry.stop()
    done = wc(*RUN, "--warm-from", registry.repository, image, "echo", "ran")
    assert done.stdout == "ran\n" and ["cannot pull" in w for w in warnings(done)] == [True]
    assert "cannot pull" in wc("cache", "pull", image, registry.repository, status=1).stderr
    assert "nothing to push" in wc("cache", "push", image, registry.repository, status=2).stderr
    write_entry(wc, image, "TRITON_CACHE_DIR")
    refused = wc("cache", "push", image, registry.repository, status=1).stderr
    assert "connection refused" in refused


def test_containers_share_one_wait_for_a_registry_that_never_answers(wc, image, store_path):
    with silent_repository() as repository, ThreadPoolExecutor(3) as pool:
        words = (*RUN, "--warm-from", repository, image, "echo", "ran")
        for done in pool.map(lambda _: wc(*words), range(3)):
            assert done.stdout == "ran\n" and ["cannot pull" in w for w in warnings(done)] == [True]
    (record,) = store_path.glob("caches/*/pulled-*[!kt]")
    assert json.loads(record.read_text())[1] == 1


def test_the_image_of_a_killed_push_is_cleared_by_the_next_command(
    wc, program, image, store_path, registry
):
    write_entry(wc, image, "TRITON_CACHE_DIR")
    with StrictRegistry(registry, hangs_on_upload=True) as strict:
        repository = strict.repository
        push = subprocess.Popen([*program, "cache", "push", image, repository])
        wait_for(lambda: docker("images", "-q", repository))
        push.kill()
        push.wait()
    assert docker("images", "-q", repository) and os.listdir(store_path / "scratch")
    wc("cache", "push", image, registry.repository)
    assert not docker("images", "-q", repository) and not os.listdir(store_path / "scratch")
