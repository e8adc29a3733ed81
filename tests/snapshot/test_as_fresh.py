"""A restored program sees what a fresh one sees, or `snapshot` has refused it by name."""

import collections
import os
import random

import pytest

from tests.support import images, program_states
from tests.support.program_states import (
    FLAGS,
    KINDS,
    REFUSED,
    REFUSED_LATER,
    RESTORED,
    compare,
    job,
)

pytestmark = pytest.mark.docker_cli
CASES = int(os.environ.get("SNAPSHOT_CASES", 6))
CASES_A_TEST = 2 if CASES < 50 else 10


@pytest.fixture
def job_image(helper, new_tag, tmp_path, wc):
    base, files = images.python_image("python"), program_states.IMAGE_FILES
    yield images.derived(base, new_tag(), tmp_path / "image", files)
    wc("cache", "prune", "--max-size=0")


@pytest.mark.parametrize("flags", [[], ["--read-only", "--init", "--ulimit=nofile=1024:2048"]])
def test_every_kind_that_can_be_restored(program, job_image, flags):
    assert compare(program, ["--rm", "--network=none", *flags, job_image, *job(RESTORED)]) == ""


def test_all_obstacles_are_named_at_once_at_the_first_start(wc, job_image):
    flags = [flag for kind in REFUSED.values() for flag in kind.flags]
    said = wc("snapshot", "--network=none", *flags, job_image, *job(REFUSED), status=1).stderr
    problems, _, cures = said.partition("Fix:")
    assert [kind.refusal for kind in REFUSED.values() if kind.refusal not in problems] == []
    assert f"({len(REFUSED)}) " in cures and "start 2" not in said and "CRIU" not in said


@pytest.mark.parametrize("name", REFUSED_LATER)
def test_what_only_the_dump_or_the_proof_can_see_is_named(program, job_image, name):
    assert KINDS[name].refusal in compare(program, ["--network=none", job_image, *job([name])])


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("first", range(0, CASES, CASES_A_TEST))
def test_drawn_programs_and_flags(program, job_image, first, record_property):
    outcomes = collections.Counter()
    for seed in range(first, min(CASES, first + CASES_A_TEST)):
        draw = random.Random(seed)
        names = draw.sample(sorted(KINDS), draw.randint(1, 4))
        flags = draw.sample(sorted(FLAGS), draw.randint(0, 3))
        if "--privileged" in flags and not images.can_be_privileged(job_image):
            flags.remove("--privileged")
        flags = [*dict.fromkeys([*flags, *(flag for name in names for flag in KINDS[name].flags)])]
        print(seed, names, flags)
        refusal = compare(program, ["--rm", "--network=none", *flags, job_image, *job(names)])
        causes = [*(KINDS[name].refusal for name in names), *(FLAGS[flag] for flag in flags)]
        assert not refusal or any(cause in refusal for cause in filter(None, causes)), refusal
        outcomes["refused" if refusal else "restored"] += 1
    record_property("snapshot cases", dict(outcomes))
