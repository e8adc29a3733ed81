"""`make test-faults`: many containers at once, and commands killed at seeded moments."""

import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import DEVNULL

import pytest

from tests.support.caches import RUN, WARM, listed, read, repository, write
from tests.support.images import docker
from tests.support.stand_in import helpers_of, library, wait_for

TRITON, LIB = "TRITON_CACHE_DIR", "/lib/libkernels.so"
KILLS = 34
pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize("disturbed", [False, True], ids=["alone", "beside prune and transfers"])
def test_32_cold_starts_share_one_warm_up(wc, make_image, tmp_path, disturbed):
    image, other = make_image(), make_image()
    wc(*WARM, other, *write(TRITON))
    wc("cache", "export", other, "-o", "other.zst")
    warm_up = f"echo ran >> /out/log; sleep 2; {write(TRITON)[2]}"
    words = [*RUN, "-v", f"{tmp_path}:/out", "--warm-up", warm_up, image, *read(TRITON)]
    # Until the last has begun, prune could rightly take the idle cache between two starts.
    gate = "until [ -e /out/all-began ]; do sleep 0.5; done; "
    words[-1] = f"touch /out/began-$HOSTNAME; {gate}{words[-1]}"
    rounds = 0
    with ThreadPoolExecutor(32) as pool:
        starts = [pool.submit(wc, *words) for _ in range(32)]
        while len(list(tmp_path.glob("began-*"))) < 32 and not any(s.done() for s in starts):
            time.sleep(0.1)
            if disturbed:
                wc("cache", "prune", "--max-size=0")
                wc("cache", "import", "other.zst")
                if wc("cache", "export", image, "-o", f"{rounds}.zst", status=None).returncode == 0:
                    wc("cache", "import", f"{rounds}.zst")
                rounds += 1
        (tmp_path / "all-began").touch()
    assert [start.result().stdout for start in starts] == ["compiled\n"] * 32
    assert (tmp_path / "log").read_text() == "ran\n"
    assert listed(wc)[repository(image)]["runs"] == 32
    assert bool(rounds) == disturbed


@pytest.mark.parametrize("command", ["run", "warm", "prune"])
def test_a_killed_command_loses_nothing_and_is_cleared_up(
    wc, program, gpu, make_image, store_path, command
):
    modules = [f"m{n} takes 30" for n in range(8)]
    image = make_image(files={LIB: library(*modules), **gpu.workload})
    keeper = wc("run", "-d", "--network=none", "--warm-name=kept", image, "sleep", "2000")
    docker("exec", keeper.stdout.strip(), *write(TRITON))
    chooser, took_s, killed = random.Random(command), None, 0
    for moment in range(KILLS * 4):
        workload = [f"--warm-name=c{moment}", *gpu.flags, image, "workload", LIB]
        if command == "prune":
            wc(*RUN, workload[0], image, "sh", "-c", f"cd ${TRITON}; seq 999 | xargs touch; echo>x")
        words = {
            "run": ["run", f"--warm-up=workload {LIB}", *workload],
            "warm": ["warm", *workload],
            "prune": ["cache", "prune", "--max-size=0"],
        }[command]
        started = time.monotonic()
        with subprocess.Popen([*program, *words], stdout=DEVNULL, stderr=DEVNULL) as process:
            try:
                # The first goes undisturbed, and shows the span to draw moments from.
                process.wait(took_s and chooser.uniform(0, took_s))
                took_s = time.monotonic() - started
            except subprocess.TimeoutExpired:
                process.kill()
                killed += 1
        assert wc("run", *workload).stdout == "loaded\n"
        if killed == KILLS:
            break
    assert killed == KILLS
    wait_for(lambda: not helpers_of(store_path))
    assert wc(*RUN, "--warm-name=kept", image, *read(TRITON)).stdout == "compiled\n"
    assert os.listdir(store_path / "scratch") == []
    helpers = ["--filter", f"ancestor={image}", "--filter", "label=io.warmcontainer.scratch"]
    assert docker("ps", "-aq", *helpers) == ""
