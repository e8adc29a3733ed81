"""A repeated `run` skips the planning code, but only while everything it rested on holds."""

import shutil

import pytest

from tests.support.caches import RUN, listed, repository, write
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
