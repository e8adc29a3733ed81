"""Seeded faults in dumps and restores: SNAPSHOT_FAULTS for each of SNAPSHOT_SEEDS."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from tests.support import images, snapshots
from tests.support.images import docker
from tests.support.snapshots import READY, ask, logs
from tests.support.stand_in import wait_for

SEEDS = range(int(os.environ.get("SNAPSHOT_SEEDS", 1)))
COUNT = int(os.environ.get("SNAPSHOT_FAULTS", 8))
MOMENTS = ("any", "waiting", "changing", "resumed")


def go_through(seed, flags, server, wc, program, store_path, stand_in=None, engine=None):
    """Take a snapshot of `server`, and check the outcome of each fault.

    `stand_in` is the folder of the stand-in driver, whose calls can be made to fail and to hang.
    `engine` is one that may be killed.
    """
    draw, model = random.Random(seed), store_path.with_name("model")
    images.write_files(model, {"weights": "one"})
    line = [*flags, f"-v{model}:/model:ro", "-v/volume", server]
    hook = "--after-restore=sleep 0.1"
    taken = json.loads(wc("snapshot", "--json", *READY, hook, *line).stdout)
    folder, agent = store_path / "snapshots" / taken["id"], snapshots.agent_of(store_path)
    (kernel,) = store_path.glob("caches/*/*/data/triton/kernel")

    def agents_processes():
        rows = docker("top", agent, "-o", "pid", check=False).split()
        return [int(row) for row in rows if row.isdigit()]

    def damaged():
        names = json.loads((folder / "snapshot.json").read_text())["files"]
        large = [name for name in names if name.startswith(("pages-", "memory-"))]
        path = folder / draw.choice(sorted(draw.choice([names, large])))
        flipped = bytearray(path.read_bytes() or b"x")
        flipped[draw.randrange(len(flipped))] ^= 1
        return changed(path, draw.choice([None, flipped[:-1] or None, flipped, flipped, flipped]))

    states = {
        "damaged": damaged,
        "mount": lambda: changed(model / "new", b""),
        "pruned": lambda: changed(kernel, None),
    }
    if stand_in:
        states["gpu"] = lambda: changed(
            stand_in / f"fail-{draw.choice(['restore', 'unlock'])}", b""
        )
    blows = {
        "agent": lambda: kill([int(docker("inspect", "-f", "{{.State.Pid}}", agent))]),
        "a part of it": lambda: kill(draw.choices(agents_processes() or [0])),
        "kill": lambda: (docker("kill", container, check=False), docker("start", container)),
        "restart": lambda: docker("restart", "--time=60", container),
    }
    others = ["dump", *["engine"] * bool(engine)]
    for number in range(COUNT):
        fault = draw.choice([*blows, *blows, *states, *others])
        moment, delay_s = draw.choice(MOMENTS), draw.uniform(0, taken["restored_seconds"] / 2)
        is_again = draw.random() < 0.6
        print(number, fault, moment, delay_s, is_again, flush=True)
        if fault == "dump":
            step = draw.choice(["to dump it", "writing the", "as the proof"])
            kill_a_dump(program, line, step, 4 * delay_s)
        container = wc("create", "--warm-snapshot", *line).stdout.strip()
        if is_again:
            docker("start", container)
            check(container)
            docker("exec", container, "sh", "-c", "echo kept >/volume/own; echo kept >/etc/own")
            docker("stop", "--time=60", container)
        with states.get(fault, contextlib.nullcontext)():
            docker("start", container)
            await_moment(container, moment)
            time.sleep(delay_s * (moment == "any"))
            if fault == "engine":
                engine.restart(signal.SIGKILL)
                wait_for(agents_processes)
                docker("start", container)
            blows.get(fault, list)()
            check(container)
            # The snapshot has its own copy of a pruned file.
            is_afresh = "starting" in logs(container)
            assert fault not in states or is_afresh == (fault != "pruned"), logs(container)
        if is_again:
            assert docker("exec", container, "cat", "/volume/own", "/etc/own") == "kept\nkept"
        docker("rm", "-fv", container)
        (folder.parents[1] / "agent/notes" / folder.name / "failures.json").unlink(missing_ok=True)
    wc("cache", "prune")
    assert os.listdir(store_path / "scratch") == []
    assert docker("ps", "-aq", f"--filter=ancestor={server}") == ""
    wc("cache", "prune", "--max-size=0")
    assert docker("ps", "-aq", f"--filter=name={agent}") == ""


def await_moment(container, moment):
    """Wait until a container's restore is in a state, or past it."""
    pid = docker("inspect", "-f", "{{.State.Pid}}", container)
    path = Path(f"/proc/{pid}/root/var/cache/warmcontainer/.state/state")
    later, deadline = [*MOMENTS[MOMENTS.index(moment) :], "afresh"], time.monotonic() + 60
    while moment != "any" and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if path.read_text().strip() in later:
                return
        time.sleep(0.001)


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


def kill_a_dump(program, line, stage, delay_s):
    command = [*program, "snapshot", *READY, "-eOTHER=1", *line]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(stage in said for said in process.stderr)
        time.sleep(delay_s)
        process.kill()


def check(container):
    """One copy of the program runs, on the right files."""
    answer = ask(container)
    assert (answer["weights"], answer["kernel"], answer["intact"]) == ("one", "compiled", True)
    assert answer["extra"] == 0
    pids = docker("top", container, "-o", "pid,comm").splitlines()[1:]
    (pid,) = [row.split()[0] for row in pids if row.endswith("python3")]
    assert "stopped" not in Path(f"/proc/{pid}/status").read_text()
