"""A program cannot tell that the bytecode hook is there. tests/real/test_hook.py goes further."""

import pytest

from tests.support.caches import RUN
from tests.support.commands import runner
from tests.support.images import docker
from tests.support.python_images import COMMAND, MODULES, library_of
from tests.support.unprivileged import AsAnUnprivilegedUser

plain = runner(["docker"])
FAILING = {
    "site-packages/raises.py": "import traceback; traceback.print_stack(); 1 / 0",
    "site-packages/broken.py": "def (",
    "site-packages/warns.py": "import warnings; warnings.warn('old', stacklevel=2)",
}
REPLACES_FUNCTIONS = """
import builtins, os, sys
calls = []
def count(module, name):
    usual = getattr(module, name)
    setattr(module, name, lambda *a, **k: calls.append(name) or usual(*a, **k))
for module, names in {
    builtins: "open all map vars", os.path: "exists dirname", sys: "_getframe",
    os: "stat open write close geteuid fsencode",
}.items():
    for name in names.split():
        count(module, name)
import m7, m8
print(calls)
"""
# Agents look for the next `sitecustomize` in each of these ways.
CHAINS = {
    "load_module": "spec and spec.loader.load_module('sitecustomize')",
    "exec_module": "spec and spec.loader.exec_module(importlib.util.module_from_spec(spec))",
    "import": "own = sys.modules.pop('sitecustomize'); spec and __import__('sitecustomize')\n"
    "sys.modules['sitecustomize'] = own",
}
AGENT = """
import importlib.machinery, importlib.util, sys, warnings
warnings.simplefilter('ignore')
sys.path.remove('/agent')
spec = importlib.machinery.PathFinder.find_spec('sitecustomize')
{}
print('the agent runs', __doc__)
"""


def assert_as_under_docker(wc, *words):
    theirs, ours = (run(*RUN, *words, status=None) for run in (plain, wc))
    said = [line for line in ours.stderr.splitlines() if not line.startswith("warmcontainer: ")]
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout), ours.stderr
    assert said == theirs.stderr.splitlines()
    return ours


@pytest.mark.parametrize(
    "code",
    [
        REPLACES_FUNCTIONS,
        "import raises",
        "import warns",
        "import importlib; importlib.import_module('raises')",
        "import importlib; importlib.import_module('broken')",
        "import importlib.util, m7; importlib.invalidate_caches()\n"
        "print(importlib.util.find_spec('sitecustomize'))",
        # A copy of a cached module gets its own .pyc file.
        "import os, sys; sys.path.insert(0, '/tmp'); open('/tmp/copy7.py', 'w').write('N = 7')\n"
        "import copy7; print(os.listdir('/tmp/__pycache__'))",
    ],
    ids=["mocks", "traceback", "warning", "import_module", "syntax", "find_spec", "pyc"],
)
def test_a_program_sees_what_it_does_under_docker(wc, build, code):
    image = build(None, MODULES | FAILING)
    for _cold_and_warm in range(2):
        assert assert_as_under_docker(wc, image, "sh", "-c", 'python3 -c "$0" 2>&1', code).stdout
        wc("warm", image)


@pytest.mark.parametrize("way", CHAINS)
@pytest.mark.parametrize("has_own", [False, True])
def test_an_agent_that_chains_to_the_next_sitecustomize_still_runs(wc, build, way, has_own):
    files = {"agent/sitecustomize.py": AGENT.format(CHAINS[way])}
    if has_own:
        files[f"{library_of(build())}/sitecustomize.py"] = "print('the image has', __file__)"
    image = build(None, MODULES | files)
    line = ("-ePYTHONPATH=/agent:/site-packages", image, "python3", "-c", "import m7")
    assert "the agent runs" in assert_as_under_docker(wc, *line).stdout


def test_an_error_in_the_images_own_sitecustomize_reads_the_same(wc, build):
    image = build(None, MODULES | {f"{library_of(build())}/sitecustomize.py": "1 / 0"})
    assert "ZeroDivisionError" in assert_as_under_docker(wc, image, "python3", "-c", "").stderr


ENTRYPOINTS = [
    "chown -R 1000:1000 $0/[r-t]*",
    "chmod -R go-rwx $0/[r-t]*",
    "find $0/[r-t]* -name __pycache__ -prune -exec rm -rf {} +",
    "find $0/[r-t]* -name '*.py' -exec sed -i '$a raise SystemExit' {} +",
]


class ChangingPythonsFolder:
    def test_an_entrypoint_may_change_it_and_the_next_container_is_unharmed(self, wc, build):
        image = build()
        library = library_of(image)
        wc("warm", image)
        for script in ENTRYPOINTS:
            wc(*RUN, image, "sh", "-ec", script, library)
            assert wc(*RUN, image, *COMMAND).stdout == "7 0\n", script

    def test_so_may_a_user_who_owns_it(self, wc, build, new_tag):
        library = library_of(image := build())
        container = docker("run", "-d", "--network=none", image, "chown", "-R", "app:app", library)
        docker("wait", container)
        docker("commit", "--change=USER app", container, owned := new_tag())
        wc("warm", owned)
        wc("bake", "--from-store", owned, "--tag", baked := new_tag())
        for script in ENTRYPOINTS[:3]:
            wc(*RUN, owned, "sh", "-ec", script, library)
            plain(*RUN, baked, "sh", "-ec", script, library)
        assert wc(*RUN, owned, *COMMAND).stdout == "7 0\n"


class TestAsTheEnginesUser(ChangingPythonsFolder):
    pass


class TestAsAnUnprivilegedUser(ChangingPythonsFolder, AsAnUnprivilegedUser):
    pass
