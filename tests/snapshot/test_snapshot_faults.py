"""Faults in dumps and restores, with the stand-in driver."""

import os
import shutil
import subprocess

import pytest

from tests.support import snapshot_faults, snapshots
from tests.support.engines import own_engine
from tests.support.images import docker
from tests.support.snapshots import READY
from tests.support.stand_in import helpers_of, wait_for

pytestmark = pytest.mark.docker_cli


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", snapshot_faults.SEEDS)
def test_no_fault_leaves_anything_stuck_or_wrong(
    wc, program, gpu, server, tmp_path, store_path, seed, monkeypatch
):
    flags = ["--network=none", *snapshots.driver_flags(driver := tmp_path / "driver")]
    with own_engine(monkeypatch, server, snapshots.helper_image()) as engine:
        snapshot_faults.go_through(seed, flags, server, wc, program, store_path, driver, engine)


def test_a_disk_that_fills_during_the_dump_leaves_nothing(
    program, gpu, server, tmp_path, monkeypatch
):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-osize=1200m", "small", disk]).returncode:
        pytest.skip("mounting needs root")
    try:
        monkeypatch.setenv("WARMCONTAINER_HOME", f"{disk}/store")
        flags = snapshots.driver_flags(driver := tmp_path / "driver")
        (driver / "hang-lock").touch()
        line = [*program, "snapshot", *READY, "--network=none", *flags, server]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
            wait_for(lambda: (driver / "calls").read_text())
            with open(disk / "ballast", "wb") as file:
                os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - (2 << 20))
            (driver / "hang-lock").unlink()
            said = process.stderr.read()
        assert (
            process.returncode == 1 and "no snapshot was kept" in said and "Traceback" not in said
        )
        assert not list(disk.glob("store/**/*.img"))
        assert docker("ps", "-aq", f"--filter=ancestor={server}") == ""
    finally:
        wait_for(lambda: not helpers_of(disk / "store"))
        subprocess.run(["umount", "--lazy", disk])
