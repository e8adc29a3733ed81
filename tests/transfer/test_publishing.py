"""`run --warm-push`, with a real registry and a store for each host."""

import os
import signal
import subprocess
import time

import pytest

from tests.support.caches import RUN
from tests.support.images import docker
from tests.support.registry import Registry
from tests.support.stand_in import helpers_of, wait_for

LIST = ("sh", "-c", "ls $TRITON_CACHE_DIR")


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMCONTAINER_PUSH_AFTER", "1s")
    monkeypatch.setenv("WARMCONTAINER_INCLUDE_PRIVATE", "true")
    with Registry(tmp_path / "registry") as registry:
        yield registry


def host(tmp_path, name):
    return {"WARMCONTAINER_HOME": str(tmp_path / f"store-{name}")}


def compiles(name, then="sleep 250"):
    return "sh", "-c", f"cd $TRITON_CACHE_DIR; [ -e {name} ] || echo x > {name}; echo up; {then}"


def published(wc, image, registry, tmp_path):
    fresh = host(tmp_path, os.urandom(4).hex())
    return wc(*RUN, "--warm-from", registry.repository, image, *LIST, env=fresh).stdout.split()


def pushes(registry):
    return [r for r in registry.requests() if r.startswith("PUT") and "-tag-" in r]


def test_the_first_replica_compiles_and_the_second_pulls(wc, image, registry, tmp_path):
    fleet = [f"--warm-{way}={registry.repository}" for way in ("from", "push")]
    line = [*RUN, "-d", *fleet, "--warm-ready=log:^up$", image, *compiles("kernel")]
    first = wc(*line, env=host(tmp_path, 1))
    wait_for(lambda: pushes(registry))
    docker("kill", first.stdout.strip())
    wait_for(lambda: not helpers_of(tmp_path / "store-1"))
    second = wc(*line, env=host(tmp_path, 2))
    assert (": cold: " in first.stderr, ": warm: " in second.stderr) == (True, True)
    docker("kill", second.stdout.strip())
    wait_for(lambda: not helpers_of(tmp_path / "store-2"))
    assert len(pushes(registry)) == 1


@pytest.mark.parametrize(("ready", "then"), [("log:up", "exit 9"), ("log:never", "sleep 4; false")])
def test_a_crashed_or_unready_run_publishes_nothing(wc, image, registry, store_path, ready, then):
    options = [f"--warm-push={registry.repository}", f"--warm-ready={ready}"]
    wc(*RUN, *options, image, *compiles("kernel", then), status=None)
    wait_for(lambda: not helpers_of(store_path), 150)
    assert registry.requests() == []


def test_a_failure_leaves_the_container_alone_and_shows_in_doctor(wc, image, registry):
    registry.stop()
    started = wc(*RUN, "-d", f"--warm-push={registry.repository}", image, *compiles("kernel"))
    wait_for(lambda: f"to {registry.repository}" in " ".join(wc("doctor").stdout.split()))
    docker("kill", started.stdout.strip())


def test_racing_replicas_and_a_killed_push_leave_everything_published(
    wc, program, image, registry, tmp_path
):
    line = [*RUN, "-d", f"--warm-push={registry.repository}", image]
    containers = [wc(*line, *compiles("lost"), env=host(tmp_path, "killed")).stdout.strip()]
    wait_for(lambda: any(request.startswith("P") for request in registry.requests()))
    for pid in helpers_of(tmp_path / "store-killed"):
        os.kill(pid, signal.SIGKILL)
    names = [f"kernel{n}" for n in range(8)]
    starts = [
        subprocess.Popen(
            [*program, *line, *compiles(name)],
            env=os.environ | host(tmp_path, name),
            stdout=subprocess.PIPE,
            text=True,
        )
        for name in names
    ]
    containers += [start.communicate()[0].strip() for start in starts]
    wait_for(
        lambda: time.sleep(5) or set(names) <= {*published(wc, image, registry, tmp_path)}, 200
    )
    docker("kill", *containers)
    wait_for(lambda: not any(helpers_of(tmp_path / f"store-{name}") for name in names))
    assert set(names) <= set(published(wc, image, registry, tmp_path))
