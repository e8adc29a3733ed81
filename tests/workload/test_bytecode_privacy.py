"""Bytecode holds a module's constants, so it goes only where the module's source can be read."""

import pytest

from tests.support import leaks, releases
from tests.support.caches import RUN, repository
from tests.support.commands import runner
from tests.support.images import docker
from tests.support.python_images import COMMAND, MODULES
from tests.support.registry import Registry
from tests.support.unprivileged import UID, AsAnUnprivilegedUser

KEY = "sk-live-planted"
SETTINGS = {"site-packages/settings.py": f"KEY = '{KEY}'"}
SEARCH = ("sh", "-c", f"grep -rahos {KEY} /site-packages /var/cache || true")


@pytest.fixture
def builds(wc, build, new_tag):
    """A release, and a build beside it whose key only root can read. Both are warm."""
    release = build()
    with_key = build(release, SETTINGS)
    line = ("--network=none", with_key, "chmod", "600", "/site-packages/settings.py")
    docker("wait", container := docker("run", "-d", *line))
    docker("commit", container, dev := new_tag("dev", repository(release)))
    wc("warm", dev)
    assert wc(*RUN, release, *COMMAND).stdout == "7 0\n"
    return release, dev


def test_no_way_out_takes_another_builds_bytecode(wc, builds, new_tag, tmp_path):
    release, dev = builds
    wc("bake", "--from-store", "--include-private", release, "--tag", baked := new_tag())
    with Registry(tmp_path / "registry") as registry:
        wc("cache", "push", "--include-private", release, registry.repository)
    exported = leaks.exported(wc, release, "--include-private")
    for data in (exported, leaks.baked(baked), leaks.pushed(tmp_path / "registry")):
        assert b"<cached>" in data and not leaks.holds(data, KEY)
    assert not leaks.holds(leaks.exported(wc, repository(release)), KEY)
    assert leaks.holds(leaks.exported(wc, dev), KEY)


def test_a_container_reads_no_more_than_it_can_of_the_sources(wc, builds, new_tag):
    release, dev = builds
    assert wc(*RUN, dev, *SEARCH).stdout.split() == [KEY, KEY]
    assert wc(*RUN, release, *SEARCH).stdout == ""
    assert wc(*RUN, "--user=1000", dev, *SEARCH).stdout == ""
    assert wc(*RUN, dev, "su", "app", *SEARCH[1:]).stdout == ""
    assert wc(*RUN, "--user=1000", dev, *COMMAND).stdout == "7 0\n"
    wc("bake", "--from-store", dev, "--tag", baked := new_tag())
    assert docker(*RUN, "--user=1000", baked, *SEARCH) == ""
    assert docker(*RUN, "--user=1000", baked, *COMMAND) == "7 0"


class TestTheStoresOwner(AsAnUnprivilegedUser):
    def test_its_uid_in_a_container_reads_no_more(self, wc, builds):
        dev = builds[1]
        wc(*RUN, dev, "sh", "-c", "mkdir -m 700 $TRITON_CACHE_DIR/shut")
        wc("cache", "ls")  # It opens up what root has shut.
        assert wc(*RUN, f"--user={UID}", dev, *SEARCH).stdout == ""
        assert wc(*RUN, f"--user={UID}", dev, *COMMAND).stdout == "7 0\n"
        wc("cache", "rm", dev)


def test_the_entries_of_release_c591ac1_still_serve(wc, build, tmp_path):
    image, released = build(None, MODULES), runner(releases.program_of("c591ac1"))
    released("warm", image)
    released("cache", "export", image, "-o", "archive")
    wc("cache", "import", "archive", env=(other := {"WARMCONTAINER_HOME": "other"}))
    for env in ({}, other):
        assert wc(*RUN, "--warm-no-precompile", image, *COMMAND, env=env).stdout == "7 0\n"
