import json
import uuid

import pytest

from tests.support import images, snapshots


@pytest.fixture
def helper(new_tag, monkeypatch):
    snapshots.use_helper(monkeypatch)


@pytest.fixture
def server(helper, new_tag, tmp_path):
    return snapshots.server_image(new_tag(), tmp_path / "image")


@pytest.fixture
def start(wc, program, store_path):
    """Start a detached container with `--warm-snapshot`. Returns its ID and what `run` said.

    Without `waits`, it returns while the restore goes on.
    """
    started = []

    def run(*words, waits=True, env=None):
        if not waits:
            started.append(snapshots.start_detached(program, *words))
            return started[-1], ""
        done = wc("run", "--warm-snapshot", "-d", *words, env=env)
        started.append(done.stdout.strip())
        snapshots.await_outcome(store_path, done.stderr)
        return started[-1], done.stderr

    yield run
    images.docker("rm", "-fv", *started, check=False)
    snapshots.settle(store_path)
    wc("cache", "prune", "--max-size=0")


@pytest.fixture
def listed(wc):
    return lambda: json.loads(wc("cache", "ls", "--json").stdout)["snapshots"]


@pytest.fixture
def bridge(start):
    """The flag for a new bridge network."""
    network = f"wc-{uuid.uuid4().hex[:8]}"
    images.docker("network", "create", network)
    yield f"--network={network}"
    users = images.docker("ps", "-aq", f"--filter=network={network}").split()
    images.docker("rm", "-f", *users, check=False)
    images.docker("network", "rm", network)
