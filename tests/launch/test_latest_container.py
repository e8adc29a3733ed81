"""`docker ps --latest` names the user's container, since we create none after it."""

import json
import time

import pytest

from tests.support.caches import RUN
from tests.support.images import docker
from tests.support.python_images import MODULES
from tests.support.stand_in import LIB, entries, helpers_of, wait_for

IMPORTS = ("python3", "-c", f"import {', '.join(f'm{n}' for n in range(len(MODULES)))}")


def created_since(began, image):
    """The ID of each container that was made of the image, in order."""
    build = docker("inspect", "-f{{.Id}}", image)
    window = (f"--since={began}", f"--until={time.time()}", "--filter=event=create")
    window += ("--filter=type=container",)
    events = map(json.loads, docker("events", *window, "--format={{json .}}").splitlines())
    return [e["Actor"]["ID"] for e in events if e["Actor"]["Attributes"]["image"] in (image, build)]


@pytest.mark.docker_cli
def test_compiling_bytecode_and_scanning_create_no_later_container(wc, build, store_path):
    image, began = build(), time.time()
    container = wc("run", "-d", "--network=none", image, "sh", "-c", '"$@"; sleep 2', "-", *IMPORTS)
    wait_for(lambda: not helpers_of(store_path))
    assert list(store_path.glob("caches/*/tag-*/data/??/*"))
    assert any('"libraries"' in memo.read_text("latin-1") for memo in store_path.glob("memos/*"))
    assert created_since(began, image)[-1] == container.stdout.strip()
    assert (
        docker("ps", "-aq", "--no-trunc", f"--filter=ancestor={image}") == container.stdout.strip()
    )


@pytest.mark.docker_cli
def test_precompiling_creates_no_later_container(wc, gpu, with_modules, store_path):
    image, began = with_modules("a", "b"), time.time()
    command = ("sh", "-c", f"sleep 100; workload {LIB}")
    container = wc("run", "-d", *gpu.flags, image, *command).stdout.strip()
    wait_for(lambda: len(entries(store_path)) == 2)
    assert created_since(began, image)[-1] == container


def test_a_reserved_container_goes_with_the_users(wc, build, store_path):
    image = build()
    container = wc("run", "-d", "--network=none", image, "sleep", "100").stdout.strip()
    assert len(docker("ps", "-aq", f"--filter=ancestor={image}").split()) > 1
    docker("rm", "-f", container)
    wait_for(lambda: not docker("ps", "-aq", f"--filter=ancestor={image}"))
    wc(*RUN, image, *IMPORTS)
    wait_for(lambda: not helpers_of(store_path))
    assert not list(store_path.glob("scratch/*")) and "failed" not in wc("doctor").stdout
