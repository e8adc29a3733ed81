"""`cache ls`, `rm` and `prune`."""

import os
import time

import pytest

from tests.support.caches import RUN, listed, read, repository, write
from tests.support.images import docker
from tests.support.stand_in import wait_for
from tests.support.unprivileged import AsAnUnprivilegedUser

TRITON = "TRITON_CACHE_DIR"
SHUT_OUT = "cd $OPTIX_CACHE_PATH; mkdir -m 700 d; echo secret > d/f; chmod 600 d/f; chmod 755 . .."


def fill(wc, image, kilobytes):
    wc(*RUN, image, "sh", "-c", f"head -c {kilobytes * 1024} /dev/urandom > ${TRITON}/entry")


class TestAsAnUnprivilegedUser(AsAnUnprivilegedUser):
    @pytest.mark.parametrize("remove", [["rm", "IMAGE"], ["prune", "--max-size=0"]])
    def test_files_of_a_root_container_are_listed_and_removed(self, wc, user, image, remove):
        wc(*RUN, image, "sh", "-c", SHUT_OUT)
        assert user[1].stat().st_uid != 0
        assert user[1].stat().st_mode & 0o777 == 0o700
        assert listed(wc)[repository(image)]["kinds"] == {"optix": 7}
        wc(*RUN, image, "sh", "-c", SHUT_OUT.replace(" d", " e"))
        wc("cache", *(image if word == "IMAGE" else word for word in remove))
        assert [*user[1].glob("caches/*"), *user[1].glob("scratch/*")] == []

    def test_a_store_deleted_under_a_container_that_then_restarts(self, wc, user, image):
        line = ["-d", "--warm-no-precompile", "--network=none", image, "sleep", "100"]
        container = wc("run", *line).stdout.strip()
        docker(
            "run",
            "--rm",
            "--network=none",
            "-v",
            f"{user[1].parent}:/p",
            image,
            "rm",
            "-r",
            "/p/store",
        )
        docker("restart", "-t0", container, check=False)
        wc(*RUN, "-u", "77", image, *write(TRITON))
        assert wc(*RUN, "-u", "77", image, *read(TRITON)).stdout == "compiled\n"


def test_a_cache_under_a_detached_container_is_never_removed(wc, image):
    script = f"{write(TRITON)[2]}; sleep 100"
    container = wc("run", "-d", "--network=none", image, "sh", "-c", script).stdout.strip()
    assert "in use" in wc("cache", "rm", image, status=1).stderr
    assert wc("cache", "prune", "--max-size=0", "--older-than=0s").stdout == "freed 0 B\n"
    elsewhere = {"DOCKER_HOST": "unix:///nowhere"}
    assert "in use" in wc("cache", "rm", image, status=1, env=elsewhere).stderr
    assert docker("exec", container, *read(TRITON)) == "compiled"
    assert listed(wc)[repository(image)]["in_use"]


def test_a_stopped_container_can_start_again_after_its_cache_is_removed(wc, image):
    script = f"{read(TRITON)[2]}; {write(TRITON)[2]}"
    wc(
        "run",
        "--network=none",
        "-u",
        "1234",
        "--name",
        repository(image),
        image,
        "sh",
        "-c",
        script,
    )
    wc("cache", "rm", image)
    assert listed(wc) == {}
    assert docker("start", "-a", repository(image)) == "missing"


def test_a_container_that_never_started_does_not_keep_its_cache_in_use(wc, image):
    wc(*RUN, image, *write(TRITON))
    wc("run", "-d", "--network=none", image, "/no/such/program", status=127)
    assert not listed(wc)[repository(image)]["in_use"]
    wc("cache", "rm", image)
    assert listed(wc) == {}


def test_prune_drops_the_least_recently_used_and_a_dry_run_only_says_so(wc, make_image):
    old, middle, new = make_image(), make_image(), make_image()
    for image in (middle, old, new):
        fill(wc, image, 100)
    wc(*RUN, middle, "true")
    said = wc("cache", "prune", "--max-size", "250 KB", "--dry-run").stdout
    assert (
        said.splitlines()[0] == f"would remove {repository(old)} (100.0 KiB): over the size limit"
    )
    assert len(listed(wc)) == 3
    wc("cache", "prune", "--max-size=250k")
    assert list(listed(wc)) == [repository(middle), repository(new)]


def test_prune_drops_what_is_older(wc, make_image, store_path):
    old, new = make_image(), make_image()
    fill(wc, old, 1)
    for record in store_path.glob("caches/*/*/part.json"):
        os.utime(record, (time.time() - 31 * 86400,) * 2)
    fill(wc, new, 1)
    wc("cache", "prune", "--older-than", "30d")
    assert list(listed(wc)) == [repository(new)]


def test_the_store_keeps_itself_under_its_limit(wc, make_image, monkeypatch):
    monkeypatch.setenv("WARMCONTAINER_MAX_SIZE", "150k")
    old, new = make_image(), make_image()
    fill(wc, old, 100)
    fill(wc, new, 100)
    wait_for(lambda: wc(*RUN, new, "true") and list(listed(wc)) == [repository(new)])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["rm", "never-run"], "there is no cache for never-run"),
        (["prune", "--max-size=big"], "'big' is not a size"),
        (["prune", "--older-than=30"], "'30' is not a duration"),
    ],
)
def test_bad_arguments_are_explained(wc, words, said):
    assert said in wc("cache", *words, status=2).stderr
