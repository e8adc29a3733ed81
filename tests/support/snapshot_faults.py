"""Seeded faults in dumps and restores: SNAPSHOT_FAULTS for each of SNAPSHOT_SEEDS."""

import contextlib
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import snapshots
from tests.support.images import docker
from tests.support.proxy import engine_proxy
from tests.support.snapshots import READY, ask, logs
from tests.support.stand_in import helpers_of, wait_for

SEEDS = range(int(os.environ.get("SNAPSHOT_SEEDS", 1)))
COUNT = int(os.environ.get("SNAPSHOT_FAULTS", 8))


def go_through(seed, flags, server, wc, program, store_path, stand_in=None):
    """Take a snapshot of `server`, and check the outcome of each fault.

    `stand_in` is the folder of the stand-in driver, whose calls can be made to fail.
    """
    draw, model = random.Random(seed), store_path.with_name("model")
    model.mkdir()
    (model / "weights").write_text("one")
    line = [*flags, f"-v{model}:/model:ro", server]
    restore_s = json.loads(wc("snapshot", "--json", *READY, *line).stdout)["restored_seconds"]
    (folder,) = (path.parent for path in store_path.glob("snapshots/*/snapshot.json"))
    (kernel,) = store_path.glob("caches/*/*/data/triton/kernel")

    def restorer():
        return helpers_of(store_path, b"snapshot.restorer")

    def helpers():
        return [row["State"]["Pid"] for row in helper_containers(store_path)]

    def damaged():
        names = json.loads((folder / "snapshot.json").read_text())["files"]
        large = [name for name in names if name.startswith(("pages-", "memory-"))]
        path = folder / draw.choice(sorted(draw.choice([names, large])))
        flipped = bytearray(path.read_bytes() or b"x")
        flipped[draw.randrange(len(flipped))] ^= 1
        return changed(path, draw.choice([None, flipped[:-1] or None, flipped, flipped, flipped]))

    kills = {"restorer": [restorer], "helper": [helpers], "both": [restorer, helpers]}
    states = {
        "damaged": damaged,
        "mount": lambda: changed(model / "new", b""),
        "pruned": lambda: changed(kernel, None),
    }
    if stand_in:
        states["gpu"] = lambda: changed(
            stand_in / f"fail-{draw.choice(['restore', 'unlock'])}", b""
        )
    for number in range(COUNT):
        fault = draw.choice([*kills, *kills, *states, "stop", "dump", "engine"])
        delay_s = draw.uniform(0, restore_s)
        print(number, fault, delay_s)
        if fault == "dump":
            kill_a_dump(
                program,
                line,
                draw.choice(["to dump it", "writing the", "as the proof"]),
                2 * delay_s,
            )
        with states.get(fault, contextlib.nullcontext)():
            with losing_the_engine() if fault == "engine" else contextlib.nullcontext({}) as env:
                container = snapshots.start_detached(program, *line, env=env)
                time.sleep(delay_s)
            kill([pid for victims in kills.get(fault, ()) for pid in victims()])
            if fault == "stop":
                docker("restart", "--time=60", container)
            snapshots.settle(store_path)
            check(container, may_refuse=fault in ("both", "stop"))
            assert fault not in states or "starting" in logs(container), logs(container)
        docker("rm", "-f", container)
        wait_for(lambda: not helper_containers(store_path))
        (folder / "failures.json").unlink(missing_ok=True)
    wc("cache", "prune")
    assert os.listdir(store_path / "scratch") == []
    assert docker("ps", "-aq", f"--filter=ancestor={server}") == ""
    wc("cache", "prune", "--max-size=0")


def helper_containers(store_path):
    ids = docker("ps", "-q", "--filter=label=io.warmcontainer.scratch").split()
    rows = json.loads(docker("inspect", *ids, check=False) or "[]") if ids else []
    return [
        r
        for r in rows
        if "warmcontainer.helper" in r["Args"] and str(store_path) in str(r["Mounts"])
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


@contextlib.contextmanager
def losing_the_engine():
    """Yield a way to the engine that refuses new connections after the block."""
    with tempfile.TemporaryDirectory() as short, engine_proxy(f"{short}/socket") as url:
        yield {"DOCKER_HOST": url}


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
        # If the container ends meanwhile, the engine's error is the output.
        said = docker("exec", container, "wget", "-qO-", "127.0.0.1:8080", check=False)
        return "ended" if not is_running else said.startswith("{")

    if wait_for(has_an_outcome) == "ended":
        assert may_refuse and "the restore was cut short" in logs(container), logs(container)
        return
    answer = ask(container)
    assert (answer["weights"], answer["kernel"], answer["intact"]) == ("one", "compiled", True)
    assert answer["extra"] == 0
    assert answer["starts"] == "x" or may_refuse, logs(container)
    pids = docker("top", container, "-o", "pid,comm").splitlines()[1:]
    (pid,) = [row.split()[0] for row in pids if row.endswith("python3")]
    assert "stopped" not in Path(f"/proc/{pid}/status").read_text()
