"""SIGKILL at seeded moments of import, push, pull and bake, on a real engine and registry."""

import os
import random
import subprocess
import time
from subprocess import DEVNULL

import pytest

from tests.support import stored
from tests.support.caches import RUN, WARM
from tests.support.images import docker
from tests.support.registry import Registry

KILLS = 34
FILL = "for n in $(seq 300); do head -c 20000 /dev/urandom >$TRITON_CACHE_DIR/$n; done"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("command", ["import", "push", "pull", "bake"])
def test_nothing_is_lost_or_left_and_the_next_command_works(
    command, wc, program, image, new_tag, store_path, tmp_path, monkeypatch
):
    def entries(store):
        return {path: content for path, (content, _) in stored.contents(store).items()}

    wc(*WARM, image, "sh", "-c", FILL)
    wc("cache", "export", image, "-o", "cache.zst")
    whole, baked, chooser = entries(store_path), new_tag(), random.Random(command)
    with Registry(tmp_path / "registry") as registry:
        wc("cache", "push", image, registry.repository)
        words = {
            "import": ["cache", "import", "cache.zst"],
            "push": ["cache", "push", image, registry.repository],
            "pull": ["cache", "pull", image, registry.repository],
            "bake": ["bake", "--from-store", image, "--tag", baked],
        }[command]
        took_s, killed = 1.0, 0
        # A moment that comes after the command's end does not count.
        for moment in range(KILLS * 4):
            store = tmp_path / f"store-{moment}" if command in ("import", "pull") else store_path
            monkeypatch.setenv("WARMCONTAINER_HOME", str(store))
            with subprocess.Popen([*program, *words], stdout=DEVNULL, stderr=DEVNULL) as process:
                time.sleep(chooser.uniform(0.2, 1) * took_s)
                process.kill()
            killed += process.returncode < 0
            assert entries(store).items() <= whole.items()

            started = time.monotonic()
            wc(*words)
            took_s = time.monotonic() - started
            assert entries(store) == whole
            assert os.listdir(store / "scratch") == []
            assert registry.address not in docker("images", "--digests")
            assert docker("ps", "-aq", "--filter", f"ancestor={image}") == ""
            if killed == KILLS:
                break
    assert killed == KILLS
    if command == "bake":
        assert docker(*RUN, baked, "sh", "-c", "ls $TRITON_CACHE_DIR | wc -l") == "300"
