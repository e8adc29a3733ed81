"""Every test gets its own store, config folder and working folder."""

import collections
import os
import sys
import uuid
from pathlib import Path

import pytest

from tests.support import images, releases, snapshots, stand_in
from tests.support.commands import runner
from tests.support.compose import compose  # noqa: F401
from tests.support.python_images import build  # noqa: F401


@pytest.fixture(autouse=True)
def store_path(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WARMCONTAINER_")]:
        if name != "WARMCONTAINER_ENGINE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("WARMCONTAINER_HOME", str(tmp_path / "store"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "store"
    if (tmp_path / "store/agent").exists():
        images.docker("rm", "-f", snapshots.agent_of(tmp_path / "store"), check=False)


@pytest.fixture(scope="session")
def program(own_program):
    """What `wc` starts. A test may override this."""
    return own_program


@pytest.fixture(scope="session")
def own_program():
    """The words that start warmcontainer. With TEST_RELEASE=COMMIT, they start that release."""
    if commit := os.environ.get("TEST_RELEASE"):
        return releases.program_of(commit)
    script = Path(sys.executable).with_name("warmcontainer")
    return [str(script)] if script.exists() else [sys.executable, "-m", "warmcontainer"]


@pytest.fixture
def wc(program):
    """Run warmcontainer as a user would."""
    return runner(program)


@pytest.fixture
def new_tag():
    """Hand out unused image names, and remove those images and their containers afterwards."""
    tags = []

    def new(tag="1", repository=None):
        tags.append(f"{repository or f'wc-test-{uuid.uuid4().hex[:10]}'}:{tag}")
        return tags[-1]

    yield new
    for tag in reversed(tags):
        left = images.docker("ps", "-aq", "--filter", f"ancestor={tag}", check=False).split()
        if left:
            images.docker("rm", "-fv", *left, check=False)
        images.docker("rmi", "-f", tag, check=False)


@pytest.fixture
def make_image(new_tag):
    """Build a busybox image of this test's own: `make_image("USER app", files={...})`."""
    return lambda *changes, files=None, tag=None: images.busybox_image(
        tag or new_tag(), *changes, files=files
    )


@pytest.fixture(scope="session")
def base_image():
    tag = images.busybox_image(f"wc-test-base-{uuid.uuid4().hex[:10]}:1")
    yield tag
    images.docker("rmi", "-f", tag, check=False)


@pytest.fixture
def image(base_image, new_tag):
    """A plain busybox image in a repository of this test's own."""
    tag = new_tag()
    images.docker("tag", base_image, tag)
    return tag


@pytest.fixture(scope="session")
def jax_image():
    return images.jax_image()


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """A stand-in for an sm_90 GPU with driver 580.1.1."""
    return stand_in.StandIn(tmp_path / "stand-in", monkeypatch)


@pytest.fixture
def with_modules(gpu, make_image):
    """Build an image whose command loads a library of these modules."""

    def make(*modules, files=None, changes=(), **options):
        content = {
            stand_in.LIB: stand_in.library(*modules, **options),
            **gpu.workload,
            **(files or {}),
        }
        return make_image(f'CMD ["workload", "{stand_in.LIB}"]', *changes, files=content)

    return make


ENGINE_FIXTURES = {"new_tag", "base_image", "jax_image", "registry", "stored"}


def pytest_collection_modifyitems(items):
    for item in items:
        if ENGINE_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.engine)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a skip would hide that the machine has lost something that the test needs."""
    report = yield
    if report.skipped and os.environ.get("SKIPS_FAIL") and not item.get_closest_marker("may_skip"):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped, but CI must run it: {report.longrepr}",
        )
    return report


def pytest_terminal_summary(terminalreporter):
    """Add up the outcomes that tests have recorded with `record_property`, and print them."""
    totals = collections.defaultdict(collections.Counter)
    for report in terminalreporter.stats.get("passed", ()):
        for name, counts in report.user_properties:
            totals[name].update(counts)
    for name, counts in totals.items():
        terminalreporter.write_line(f"{name}: " + ", ".join(f"{n} {k}" for k, n in counts.items()))
