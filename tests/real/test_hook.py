"""`make test-hook`: CPython's own tests and real agents, under Docker and under the bytecode hook.

The newest Python is Debian's. The oldest is the installation that OLDEST_PYTHON names, which must
have its `test` package. By default that is pyenv's 3.8.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import images
from tests.support.caches import RUN
from tests.support.commands import runner

pytestmark = pytest.mark.timeout(3600)
plain = runner(["docker"])
NEWEST = "3.15"
SUITES = ("importlib", "site", "traceback", "runpy", "py_compile")
NEWEST_WITH_AGENTS = "3.14"  # New Relic has no wheel for a later one.
AGENTS = ("newrelic", "ddtrace", "opentelemetry-distro")
RUN_SUITE = """
import sys, unittest
result = unittest.TextTestRunner(open("/tmp/log", "w"), verbosity=2).run(
    unittest.defaultTestLoader.loadTestsFromName(sys.argv[1]))
for word, rows in (("FAIL", result.failures), ("ERROR", result.errors), ("SKIP", result.skipped)):
    for test, _ in rows:
        print("result:", word, test.id())
print("result: ran", result.testsRun)
"""
SHOWS_AGENT = """
import sys, json
agent = sys.argv[1]
print(agent in sys.modules, sys.path, "sitecustomize" in sys.modules)
print(sorted(name for name in sys.modules if name.startswith(agent)))
print([type(finder).__name__ for finder in sys.meta_path])
"""
LAUNCHERS = {
    "newrelic.config": ("newrelic-admin", "run-program"),
    "ddtrace.bootstrap.preload": ("ddtrace-run",),
    "opentelemetry.sdk": ("opentelemetry-instrument",),
}
# No agent sends anything, and the containers have no network.
QUIET = {
    "NEW_RELIC_DEVELOPER_MODE": "true",
    **dict.fromkeys(("DD_INSTRUMENTATION_TELEMETRY_ENABLED", "DD_TRACE_STARTUP_LOGS"), "0"),
    "DD_REMOTE_CONFIGURATION_ENABLED": "0",
    **{f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")},
}


def _add_oldest(root):
    default = next(Path.home().glob(".pyenv/versions/3.8.*"), "")
    prefix = os.environ.get("OLDEST_PYTHON") or default
    assert prefix, "set OLDEST_PYTHON to the folder of a Python 3.8 that has its `test` package"
    unneeded = shutil.ignore_patterns("__pycache__", "site-packages", "config-*")
    shutil.copytree(prefix, root / "usr/local", symlinks=True, ignore=unneeded)
    images.add_shared_libraries(root, *root.glob("usr/local/**/*.so*"), f"{prefix}/bin/python3")
    images.add_busybox(root)
    images.add_driver_needs(root)
    for name in ("libgcc_s.so.1", "libstdc++.so.6"):  # For threads that end, and for the agents.
        library = next(Path("/usr/lib").glob(f"*/{name}"))
        images.write_files(root, {f"usr/local/lib/{name}": library})
    return "/usr/local/bin/python3"


def _add_debians(root, version):
    packages = (f"python{version}", f"libpython{version}-testsuite", "dash", "libstdc++6")
    unpack, check = images.REPO / ".ci/debian-unpack", f"chroot . /bin/python{version} -V"
    subprocess.run([unpack, root, check, "--with-dependencies", *packages], check=True)
    (root / "usr/bin/python3").unlink(missing_ok=True)
    (root / "usr/bin/python3").symlink_to(f"python{version}")
    images.write_files(root, {"etc/passwd": images.PASSWD})
    (root / "tmp").mkdir(exist_ok=True)
    root.chmod(0o755)
    return "/usr/bin/python3"


def _add_agents(root, version, interpreter):
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-compile", "--only-binary=:all:"]
    pip += [f"--python-version={version}", f"--target={root}/agents", *AGENTS]
    subprocess.run(pip, check=True)
    for script in root.glob("agents/bin/*"):
        # pip wrote these for the Python that runs the tests.
        lines = [line for line in script.read_text().splitlines()[1:] if "removesuffix" not in line]
        script.write_text("\n".join([f"#!{interpreter}", *lines]))


def image_without_bytecode(version):
    def build(root, tag):
        interpreter = _add_oldest(root) if version == "3.8" else _add_debians(root, version)
        if version != NEWEST:
            _add_agents(root, version, interpreter)
        variables = {"PATH": "/usr/local/bin:/bin:/agents/bin", "LD_LIBRARY_PATH": "/usr/local/lib"}
        changes = [f"ENV {name}={value}" for name, value in (variables | QUIET).items()]
        images.import_folder(root, tag, "WORKDIR /tmp", *changes)

    return images.built_once(f"warmcontainer-test/cpython:{version}", build)


def assert_same_cold_and_warm(wc, image, flags, command, shown):
    assert "sitecustomize" in wc(*RUN, "--warm-dry-run", image).stdout
    expected = shown(plain(*RUN, *flags, image, *command))
    for _cold_and_warm in range(2):
        assert shown(wc(*RUN, "--warm-quiet", *flags, image, *command)) == expected
        wc("warm", *flags, image)
    return expected


@pytest.mark.parametrize("suite", [*SUITES, "mock"])
@pytest.mark.parametrize("version", ["3.8", NEWEST])
def test_cpythons_own_tests_give_the_same_results(wc, version, suite):
    image = image_without_bytecode(version)
    mock = "unittest.test.testmock" if version == "3.8" else "test.test_unittest.testmock"
    name = mock if suite == "mock" else f"test.test_{suite}"

    def results(done):
        return [line for line in done.stdout.splitlines() if line.startswith("result: ")]

    found = assert_same_cold_and_warm(wc, image, (), ("python3", "-c", RUN_SUITE, name), results)
    print(version, suite, *found, sep="\n")
    assert int(found[-1].split()[-1]) > 20 + sum("ERROR" in line for line in found)


@pytest.mark.parametrize("module", LAUNCHERS)
@pytest.mark.parametrize("version", ["3.8", NEWEST_WITH_AGENTS])
def test_a_real_agent_starts_as_under_docker(wc, version, module):
    image = image_without_bytecode(version)
    command = (*LAUNCHERS[module], "python3", "-c", SHOWS_AGENT, module)
    flags = ["-ePYTHONPATH=/agents"]
    said, _ = assert_same_cold_and_warm(wc, image, flags, command, lambda d: (d.stdout, d.stderr))
    assert said.startswith("True")
