"""`uninstall` leaves nothing of ours, and takes nothing of the user's."""

import pytest
import typer.main

from tests.support import snapshots
from tests.support.engines import own_engine
from tests.support.images import docker
from tests.support.snapshots import READY
from tests.support.stand_in import helpers_of, wait_for
from warmcontainer.cli.app import app

pytestmark = pytest.mark.docker_cli


def test_it_removes_all_of_ours_once_nothing_runs(wc, new_tag, tmp_path, store_path, monkeypatch):
    snapshots.use_helper(monkeypatch)
    server = snapshots.server_image(new_tag(), tmp_path / "image")
    (tmp_path / "warmcontainer.yaml").write_text("enable: [numba]")
    with own_engine(monkeypatch, server, snapshots.HELPER_IMAGE):
        before = docker("images", "--format={{.Repository}}")
        wc("config", "trust")
        wc("snapshot", *READY, "--network=none", server)
        container = wc("run", "--warm-snapshot", "-d", "--network=none", server).stdout.strip()
        (store_path / "notes.txt").write_text("mine")
        assert "add --yes" in wc("uninstall", status=2).stderr
        assert "is in use" in wc("uninstall", "--yes", status=1).stderr
        assert list(store_path.glob("snapshots/*/snapshot.json")) and snapshots.ask(container)

        docker("rm", "-f", container)
        wait_for(lambda: not helpers_of(store_path))
        assert "which holds other files" in wc("uninstall", "--yes").stderr
        assert [path.name for path in store_path.iterdir()] == ["notes.txt"]
        assert docker("ps", "-aq") == docker("volume", "ls", "-q") == ""
        assert docker("images", "--format={{.Repository}}") == before
        assert not list(tmp_path.glob("config/**/trusted"))
        assert (tmp_path / "warmcontainer.yaml").exists()


def test_the_help_lists_every_command(wc):
    shown = wc("--help").stdout
    names = typer.main.get_command(app).commands
    assert [name for name in names if f"\n  {name} " not in shown] == []
