"""Seeded faults in dumps and restores: SNAPSHOT_FAULTS for each of SNAPSHOT_SEEDS."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import snapshots
from tests.support.images import docker
from tests.support.proxy import engine_proxy
from tests.support.snapshots import READY, ask, logs
from tests.support.stand_in import helpers_of, wait_for

pytestmark = pytest.mark.docker_cli
COUNT = int(os.environ.get("SNAPSHOT_FAULTS", 8))


def helper_containers(store_path):
    ids = docker("ps", "-q", "--filter=label=io.warmcontainer.scratch").split()
    rows = json.loads(docker("inspect", *ids, check=False) or "[]") if ids else []
    return [
        r for r in rows if "/helper/helper.py" in r["Args"] and str(store_path) in str(r["Mounts"])
    ]


def kill(pids):
    for pid in filter(None, pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def changed(path, content):
    before = path.read_bytes() if path.exists() else None
    path.unlink(missing_ok=True)
    if content is not None:
        path.write_bytes(content)
    yield
    path.unlink(missing_ok=True)
    if before is not None:
        path.write_bytes(before)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", range(int(os.environ.get("SNAPSHOT_SEEDS", 1))))
def test_no_fault_leaves_anything_stuck_or_wrong(
    wc,
    program,
    gpu,
    server,
    start,
    tmp_path,
    store_path,
    seed,
):
    draw, driver, model = random.Random(seed), tmp_path / "driver", tmp_path / "model"
    model.mkdir()
    (model / "weights").write_text("one")
    line = ["--network=none", *snapshots.driver_flags(driver), f"-v{model}:/model:ro", server]
    wc("snapshot", *READY, *line)
    (folder,) = store_path.glob("snapshots/*/")
    (kernel,) = store_path.glob("caches/*/*/data/triton/kernel")

    def restorer():
        return helpers_of(store_path, b"snapshot.restorer")

    def helpers():
        return [row["State"]["Pid"] for row in helper_containers(store_path)]

    def damaged():
        path = draw.choice(
            sorted([*folder.glob("*.img"), *folder.glob("memory-*"), folder / "files.tar"])
        )
        size = path.stat().st_size
        is_memory = path.name.startswith(("pages-", "memory-")) or path.suffix == ".tar"
        return changed(path, b"" if is_memory else draw.choice([None, b"?" * size]))

    kills = {"restorer": [restorer], "helper": [helpers], "both": [restorer, helpers]}
    states = {
        "damaged": damaged,
        "mount": lambda: changed(model / "new", b""),
        "pruned": lambda: changed(kernel, None),
        "gpu": lambda: changed(driver / f"fail-{draw.choice(['restore', 'unlock'])}", b""),
    }
    for number in range(COUNT):
        fault = draw.choice([*kills, *kills, *states, "stop", "dump", "engine"])
        delay_s = draw.uniform(0, 1.2)
        print(number, fault, delay_s)
        if fault == "dump":
            kill_a_dump(program, line, draw.choice(["3 of 4", "4 of 4"]), 2 * delay_s)
        with states.get(fault, contextlib.nullcontext)():
            with losing_the_engine() if fault == "engine" else contextlib.nullcontext({}) as env:
                container, _ = start(*line, waits=False, env=env)
                time.sleep(delay_s)
            kill([pid for victims in kills.get(fault, ()) for pid in victims()])
            if fault == "stop":
                docker("restart", "--time=60", container)
            snapshots.settle(store_path)
            check(container, may_refuse=fault in ("both", "stop"))
        docker("rm", "-f", container)
        wait_for(lambda: not helper_containers(store_path))
        (folder / "failures.json").unlink(missing_ok=True)
    wc("cache", "prune")
    assert os.listdir(store_path / "scratch") == []
    assert docker("ps", "-aq", f"--filter=ancestor={server}") == ""


@contextlib.contextmanager
def losing_the_engine():
    """Yield a way to the engine that refuses new connections after the block."""
    with tempfile.TemporaryDirectory() as short, engine_proxy(f"{short}/socket") as url:
        yield {"DOCKER_HOST": url}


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
        line = [*program, "snapshot", *READY, "--network=none", "-eDELAY=0", *flags, server]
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


def kill_a_dump(program, line, stage, delay_s):
    command = [*program, "snapshot", *READY, "-eOTHER=1", *line]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(stage in said for said in process.stderr)
        time.sleep(delay_s)
        process.kill()


def check(container, may_refuse):
    """One copy of the program runs on the right files. Or, rarely, none does and it says why."""

    def has_an_outcome():
        is_running = docker("inspect", "-f", "{{.State.Running}}", container) == "true"
        return not is_running or docker(
            "exec", container, "wget", "-qO-", "127.0.0.1:8080", check=False
        )

    if wait_for(has_an_outcome) is True:
        assert may_refuse and "the restore was cut short" in logs(container), logs(container)
        return
    answer = ask(container)
    assert (answer["weights"], answer["kernel"], answer["intact"]) == ("one", "compiled", True)
    assert answer["starts"] == "x" or may_refuse, logs(container)
    pids = docker("top", container, "-o", "pid,comm").splitlines()[1:]
    (pid,) = [row.split()[0] for row in pids if row.endswith("python3")]
    assert "stopped" not in Path(f"/proc/{pid}/status").read_text()
