import json

import pytest

from tests.support import images, snapshots


@pytest.fixture
def helper(new_tag, monkeypatch):
    monkeypatch.setenv("WARMCONTAINER_SNAPSHOT_IMAGE", snapshots.helper_image())


@pytest.fixture
def server(helper, new_tag, tmp_path):
    return snapshots.server_image(new_tag(), tmp_path / "image")


@pytest.fixture
def start(wc, store_path):
    """Start a detached container with `--warm-snapshot`. Returns its ID and what `run` said."""
    started = []

    def run(*words, waits=True, env=None):
        done = wc("run", "--warm-snapshot", "-d", *words, env=env)
        started.append(done.stdout.strip())
        if waits:
            snapshots.settle(store_path)
        return started[-1], done.stderr

    yield run
    images.docker("rm", "-fv", *started, check=False)
    snapshots.settle(store_path)
    wc("cache", "prune", "--max-size=0")


@pytest.fixture
def listed(wc):
    return lambda: json.loads(wc("cache", "ls", "--json").stdout)["snapshots"]
