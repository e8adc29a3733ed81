"""A fleet from commit to commit, against the rules of public registries."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tools
from tests.support.caches import RUN, WARM
from tests.support.images import docker
from tests.support.registry import Registry
from tests.support.stand_in import helpers_of, wait_for
from tests.support.strict_registry import IMMUTABLE, OUTAGE, RATE_LIMIT, StrictRegistry

ENTRY_BYTES = 300_000


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield registry


@pytest.fixture
def host(wc, tmp_path):
    """`host("name")` is `wc` with a store of its own."""

    def of(name, **env):
        env = {"WARMCONTAINER_HOME": str(tmp_path / f"store-{name}"), **env}
        return lambda *words, **options: wc(*words, env=env, **options)

    return of


def compile_(wc, image, name):
    script = f"head -c {ENTRY_BYTES} /dev/urandom >$TRITON_CACHE_DIR/{name}"
    return wc(*WARM, image, "sh", "-c", script)


def listing(wc, image, repository, *flags, **options):
    words = (*RUN, "--warm-from", repository, *flags, image, "sh", "-c", "ls $TRITON_CACHE_DIR")
    return wc(*words, **options)


def commit(make_image, image, number):
    old = docker("images", "-q", image)
    make_image(f"ENV COMMIT={number!r}", tag=image)
    docker("rmi", old, check=False)


def test_a_long_lived_host_fetches_only_what_each_commit_adds(host, make_image, registry):
    image, server = make_image(), host("server")
    with StrictRegistry(registry) as strict:
        for number in range(3):
            commit(make_image, image, number)
            ci = host("ci" if number < 2 else "new ci")
            ci("cache", "pull", image, strict.repository, status=0 if number else 1)
            compile_(ci, image, f"v{number}")
            strict.uploaded = strict.downloaded = 0
            ci("cache", "push", image, strict.repository)
            assert ENTRY_BYTES < strict.uploaded < 1.2 * ENTRY_BYTES
            strict.downloaded = 0
            done = listing(server, image, strict.repository)
            assert done.stdout.split() == [f"v{n}" for n in range(number + 1)]
            assert ENTRY_BYTES < strict.downloaded < 1.2 * ENTRY_BYTES
            asked = registry.requests()
            listing(server, image, strict.repository, "-eOTHER=line")
            assert registry.requests() == asked

        commit(make_image, image, "that needs nothing new")
        ci("cache", "push", image, strict.repository)
        assert ": warm: " in listing(server, image, strict.repository).stderr
        commit(make_image, image, "that CI has not seen")
        assert ": unknown: " in listing(server, image, strict.repository).stderr
        (record,) = json.loads(server("stats", "--json").stdout)["caches"]
        assert (record["warm_starts"], record["unknown_starts"], record["misses"]) == (7, 1, {})
        server("cache", "rm", image)
        assert listing(server, image, strict.repository).stdout.split() == ["v0", "v1", "v2"]


@pytest.mark.parametrize("kind", IMMUTABLE)
def test_tags_that_cannot_move(host, image, registry, kind):
    names = "abcd" if kind == "ecr" else "ab"
    with StrictRegistry(registry, immutable=kind) as strict:
        for name in names:
            compile_(host(name), image, name)
            main = host(name)("cache", "push", image, strict.repository).stdout.split()[-1]
        assert f"-g{len(names) - 1}@" in main
        assert listing(host("new"), image, strict.repository).stdout.split() == list(names)
        host("a")("cache", "pull", image, strict.repository)
        assert listing(host("a"), image, strict.repository).stdout.split() == list(names)


def test_a_repository_that_denies_until_it_exists(host, image, registry, tmp_path):
    with StrictRegistry(registry, denies_until_pushed=True) as strict:
        first = host("first", WARMCONTAINER_PUSH_AFTER="1s", WARMCONTAINER_INCLUDE_PRIVATE="1")
        # A container that is gone before its exit status is seen publishes nothing.
        script = "echo code >$TRITON_CACHE_DIR/a; sleep 3"
        first(*RUN, "--warm-push", strict.repository, image, "sh", "-c", script)
        wait_for(lambda: not helpers_of(tmp_path / "store-first"), 150)
        assert listing(host("new"), image, strict.repository).stdout == "a\n"


def test_outages_are_retried_and_a_rate_limit_is_left_alone(host, image, registry):
    with StrictRegistry(registry) as strict:
        compile_(host("ci"), image, "a")
        strict.refusals = [OUTAGE] * 2 + [RATE_LIMIT] * 2
        host("ci")("cache", "push", image, strict.repository)
        assert strict.refusals == []

        strict.refusals = [RATE_LIMIT] * 1000
        assert "try again later" in listing(host("server"), image, strict.repository).stderr
        asked = len(strict.refusals)
        assert "(next try in " in listing(host("server"), image, strict.repository).stderr
        assert len(strict.refusals) == asked


def test_a_size_limit_is_named(host, image, registry):
    with StrictRegistry(registry, max_blob=ENTRY_BYTES // 2) as strict:
        compile_(host("ci"), image, "a")
        assert (
            "size limit" in host("ci")("cache", "push", image, strict.repository, status=1).stderr
        )


def test_stores_on_one_engine_push_at_once_and_lose_nothing(host, image, registry):
    for name in "abc":
        compile_(host(name), image, name)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: host(name)("cache", "push", image, registry.repository), "abc"))
    assert listing(host("new"), image, registry.repository).stdout.split() == list("abc")


def test_only_what_the_trusted_key_has_signed_is_merged(host, image, registry, monkeypatch):
    trusting = host("trusting", WARMCONTAINER_SIGNED_BY="ours.pub")
    if not os.popen("command -v cosign").read():
        assert (
            "need cosign" in trusting("cache", "pull", image, registry.repository, status=1).stderr
        )
    cosign = tools.conda_program("cosign")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{cosign.parent}")
    monkeypatch.setenv("COSIGN_PASSWORD", "")
    for name in ("ours", "theirs"):
        subprocess.run([cosign, "generate-key-pair", "--output-key-prefix", name], check=True)

    def push(name, *flags):
        compile_(host(name), image, name)
        return host(name)("cache", "push", *flags, image, registry.repository)

    push("unsigned")
    done = listing(trusting, image, registry.repository)
    assert done.stdout == "" and "has no valid signature" in done.stderr
    listing(trusting, image, registry.repository, "--warm-strict", status=125)
    assert "not merging it" in push("a", "--sign=ours.key").stderr
    push("b", "--sign=ours.key")
    assert listing(trusting, image, registry.repository, "--warm-strict").stdout == "a\nb\n"

    for name, flags in (("altered", ()), ("foreign", ("--sign=theirs.key",))):
        push(name, *flags)
        refused = trusting("cache", "pull", image, registry.repository, status=1)
        assert "has no valid signature" in refused.stderr
    assert listing(trusting, image, registry.repository).stdout == "a\nb\n"


def test_a_driver_upgrade_is_named_with_its_cure(wc, gpu, with_modules):
    image = with_modules("one")
    wc("warm", image)
    assert wc("cache", "ls").stderr == ""
    gpu.change(driver="590.2")
    for said in (wc("cache", "ls").stderr, " ".join(wc("doctor").stdout.split())):
        assert f"{image.partition(':')[0]} is for driver 580.1.1" in said and "warm --all" in said
    wc("warm", "--all")
    assert wc("cache", "ls").stderr == ""


@pytest.mark.parametrize(("signing", "checking"), [("3", "2.5"), ("2.5", "3")])
def test_either_cosign_verifies_what_the_other_has_signed(host, image, registry, signing, checking):
    signer, checker = (tools.conda_program("cosign", f"cosign={v}") for v in (signing, checking))
    subprocess.run([signer, "generate-key-pair"], env={"COSIGN_PASSWORD": ""}, check=True)
    pusher = host("a", PATH=f"{signer.parent}:{os.environ['PATH']}", COSIGN_PASSWORD="")
    compile_(pusher, image, "a")
    pusher("cache", "push", "--sign=cosign.key", image, registry.repository)
    path = f"{checker.parent}:{os.environ['PATH']}"
    trusting = host("trusting", PATH=path, WARMCONTAINER_SIGNED_BY="cosign.pub")
    assert listing(trusting, image, registry.repository).stdout == "a\n"
