"""`create`, and standing in for `docker`."""

import os
import subprocess

import pytest

from tests.support.caches import RUN, read, repository, write
from tests.support.images import docker

pytestmark = pytest.mark.docker_cli
TRITON = "TRITON_CACHE_DIR"
GPU = ["/dev/null:/dev/nvidia0"]


@pytest.fixture
def filled(wc, image):
    wc(*RUN, image, *write(TRITON))
    return image


def test_a_created_container_is_warm_and_still_starts_after_a_prune(wc, filled):
    script = f"{read(TRITON)[2]}; {write(TRITON)[2]}"
    made = wc("create", "--network=none", filled, "sh", "-c", script).stdout.strip()
    assert docker("start", "-a", made) == "compiled"
    wc("cache", "prune", "--max-size=0")
    assert [docker("start", "-a", made) for _ in range(2)] == ["missing", "compiled"]


OTHERS = """--version;-v;config --help;stats --no-stream absent;version -f x;--help
images NAME;image ls -q NAME;inspect -f{{.Id}} NAME;ps -aq -fname=absent;rm absent;logs absent
exec absent run;container ls -q -fname=absent;network inspect absent;volume inspect absent;nonsense
history -q NAME;run --help;container create --help;-l error context show;tag;help run;port absent"""


def test_the_stand_in(wc, own_program, filled, tmp_path):
    (tmp_path / "docker").symlink_to(own_program[0])
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def both(*words):
        done = [subprocess.run(["docker", *words], env=e, capture_output=True) for e in (env, None)]
        return [(each.returncode, each.stdout) for each in done]

    for line in OTHERS.replace("\n", ";").replace("NAME", filled).split(";"):
        ours, real = both(*line.split())
        assert ours == real, line
    for words in (RUN, ("container", *RUN), ("-l", "error", *RUN)):
        assert both(*words, filled, *read(TRITON)) == [(0, b"compiled\n"), (0, b"missing\n")]
    name = repository(filled)
    wc("docker", "container", "create", f"--name={name}", "--network=none", filled, *read(TRITON))
    assert wc("docker", "start", "-a", name).stdout == "compiled\n"
