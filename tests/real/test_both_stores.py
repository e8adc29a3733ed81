"""A cache made on either image store is warm on the other."""

import contextlib
import os
import subprocess

import pytest

from tests.support import images
from tests.support.caches import RUN, WARM, read, write
from tests.support.registry import Registry

PER_BUILD = "FLASHINFER_WORKSPACE_BASE"


@contextlib.contextmanager
def engine(store):
    command = [images.REPO / ".ci/with-engine", "sh", "-c", "echo $DOCKER_HOST; cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"STORE": store}, **pipes) as holder:
        yield holder.stdout.readline().strip()


@pytest.mark.parametrize("stores", [("classic", "containerd"), ("containerd", "classic")])
def test_by_registry_by_archive_and_in_place(wc, monkeypatch, tmp_path, stores):
    with (
        engine(stores[0]) as first,
        engine(stores[1]) as second,
        Registry(tmp_path / "r") as registry,
    ):
        monkeypatch.setenv("DOCKER_HOST", first)
        image = images.busybox_image("app:1", "WORKDIR /tmp", "LABEL a=b")
        wc(*WARM, image, *write(PER_BUILD))
        wc("cache", "push", image, registry.repository)
        wc("cache", "export", image, "-o", "archive")
        images.docker("save", "-o", "image.tar", image)
        first_id = images.docker("images", "-q", image)

        monkeypatch.setenv("DOCKER_HOST", second)
        images.docker("load", "-i", "image.tar")
        assert images.docker("images", "-q", image) != first_id
        for way in (["ls"], ["pull", image, registry.repository], ["import", "archive"]):
            wc("cache", *way)
            assert wc(*RUN, image, *read(PER_BUILD)).stdout == "compiled\n", way
            wc("cache", "rm", image)
