"""A repeated `run` skips the planning code, but only while everything it rested on holds."""

import itertools
import marshal
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.caches import RUN, listed, repository, write
from tests.support.images import REPO, docker
from tests.support.stand_in import wait_for

SHOW = ("sh", "-c", "env | grep CACHE | sort; cat /build; cd $CUDA_CACHE_PATH && wc -c index")


def traced(wc, *words):
    """Whether it was replayed, what it said, and what the container printed."""
    done = wc(*RUN, *words, env={"PYTHONPROFILEIMPORTTIME": "1"})
    said = [line for line in done.stderr.splitlines() if line.startswith("warmcontainer: ")]
    return "prepare.plan_container" not in done.stderr, said, done.stdout


@pytest.fixture
def line(wc, make_image, tmp_path):
    image = make_image(files={"build": "1\n"})
    (tmp_path / "vars").write_text("A=1\n")
    wc(*RUN, image, *write("TRITON_CACHE_DIR"))
    words = ["--warm-no-precompile", "--env-file=vars", "-e", "CUPY_CACHE_DIR", "-eTOKEN=hunter2"]
    wait_for(lambda: traced(wc, *words, image, *SHOW)[0])
    return [*words, image, *SHOW]


def test_a_replay_is_the_same_run_and_stores_no_secret(wc, line, store_path):
    runs = listed(wc)[repository(line[5])]["runs"]
    replayed = traced(wc, *line)
    assert not [p for p in store_path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]
    for recipe in store_path.glob("memos/replay-*"):
        recipe.write_bytes(recipe.read_bytes()[:99])
    assert (replayed[0], traced(wc, *line)) == (True, (False, *replayed[1:]))
    assert listed(wc)[repository(line[5])]["runs"] == runs + 2


def test_a_replay_loads_none_of_the_slow_standard_modules():
    program = "import sys, warmcontainer.launch.replay; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=REPO, text=True)
    assert not {"re", "enum", "typing", "collections", "json"} & set(loaded.split())


def test_any_changed_input_is_planned_afresh(
    wc, line, make_image, tmp_path, store_path, monkeypatch
):
    changes = {
        "env file": lambda: (tmp_path / "vars").write_text("CUDA_CACHE_MAXSIZE=5\n"),
        "borrowed variable": lambda: monkeypatch.setenv("CUPY_CACHE_DIR", "/cupy"),
        "setting": lambda: monkeypatch.setenv("WARMCONTAINER_JOBS", "1"),
        "new config": lambda: (tmp_path / "warmcontainer.yaml").write_text("disable: [jax]\n"),
        "rebuild": lambda: make_image(files={"build": "2\n"}, tag=line[5]),
        "lost index": lambda: next(store_path.glob("caches/*/driver-*/data/index")).unlink(),
        "lost caches": lambda: shutil.rmtree(store_path / "caches"),
    }
    for what, change in changes.items():
        change()
        assert not traced(wc, *line)[0], what
        wait_for(lambda: traced(wc, *line)[0])


def test_a_new_name_or_label_is_replayed_but_a_new_argument_is_not(wc, line):
    def start(number, argument):
        naming = ("--name", f"{repository(line[5])}-{number}", f"--label=job={number}", "-d")
        command = ("sh", "-c", "sleep 60", "--name", argument)
        return traced(wc, *line[:5], *naming, line[5], *command)

    numbers = itertools.count()
    wait_for(lambda: start(next(numbers), "same")[0])
    is_replayed, _, container = start(99, "same")
    shown = docker("inspect", "-f{{.Name}} {{.Config.Labels.job}}", container.strip())
    assert is_replayed and shown == f"/{repository(line[5])}-99 99"
    assert not start(100, "other")[0]


AUDITED = """
import os, sys
log = os.open("read-paths", os.O_WRONLY | os.O_CREAT)
def note(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and isinstance(arguments[0], str):
        os.write(log, os.fsencode(arguments[0]) + b"\\n")
sys.addaudithook(note)
from warmcontainer.__main__ import main
main()
"""
# These cannot change a plan without a change in something that the recipe watches.
NOT_INPUTS = (
    r".*\.pyc?|.*/warmcontainer(/\w+)?",  # Code: the recipe watches our sources.
    r"/proc/.*",  # The mount table, and the CPU's model.
    r".*/store/(memos/.*|scratch|tidied\.json)",  # Worked out from watched files, or checked apart.
    r".*/(lock|runs|starts-.*|(cache|part|used-\w+|watch-[\w-]+)\.json.*)",  # Only written.
    r".*/(commands\.json.*|secrets(/\w+\.lock)?)",  # They decide only on background work.
    r".*/caches/[^/]+/\w+-\w{16}(/data)?",  # Other parts.
    r"[\w-]+",  # A name inside a watched folder of the cache.
)


def test_the_recipe_knows_every_file_that_a_planning_run_reads(wc, line, store_path, tmp_path):
    def planning_run():
        for recipe in store_path.glob("memos/replay-*"):
            recipe.unlink()
        subprocess.run([sys.executable, "-c", AUDITED, *RUN, *line], check=True)
        return list(store_path.glob("memos/replay-*"))

    (path,) = wait_for(planning_run)
    paths, texts, _ = marshal.loads(path.read_bytes()[16:])["inputs"]
    read = set(map(os.path.normpath, (tmp_path / "read-paths").read_text().splitlines()))
    assert "vars" in read and "vars" in paths
    ours = {p for p in read if not p.startswith((sys.prefix, sys.base_prefix, str(REPO)))}
    unknown = ours - {*paths, *texts, "", ".", str(tmp_path)}
    assert {p for p in unknown if not re.fullmatch("|".join(NOT_INPUTS), p)} == set()
