"""Python's bytecode, with a real Python."""

import json
import os

import pytest

from tests.support import images
from tests.support.caches import RUN
from tests.support.images import docker

MODULES = {f"site-packages/m{n}.py": f"N = {n}" for n in range(120)}
# Prints what it imported, and how many modules Python had to compile for that.
IMPORT = """
import sys
compiled = []
sys.addaudithook(lambda event, args: event == "compile" and compiled.append(args[1]))
import json, m7
print(m7.N, sum(str(name).endswith(".py") for name in compiled))
"""
COMMAND = ("python3", "-c", IMPORT)


@pytest.fixture
def build(new_tag, tmp_path):
    def build(base=None, files=MODULES, *changes):
        base, folder = base or images.python_image("python"), tmp_path / os.urandom(4).hex()
        images.write_files(folder, files)
        for path in folder.rglob("*.py"):
            os.utime(path, (1e9, 1e9))
        return images.derived(base, new_tag(), folder, {}, *changes)

    return build


def test_warm_fills_it_and_it_is_never_stale(wc, build, new_tag, tmp_path):
    image = build(None, MODULES, "ENV PYTHONDONTWRITEBYTECODE=1")
    assert wc(*RUN, image, *COMMAND).stdout == "7 1\n"
    found = json.loads(wc("doctor", image, "--arch=H100", "--json").stdout)["findings"]
    assert "compileall -q -j0 /site-packages" in str(found)
    wc("warm", image)
    assert wc(*RUN, image, *COMMAND).stdout == "7 0\n"

    wc("bake", "--from-store", image, "--tag", baked := new_tag())
    assert docker(*RUN, baked, *COMMAND) == "7 0"
    child = build(baked, {"site-packages/m7.py": "N = 8"})
    assert docker(*RUN, child, *COMMAND) == "8 1"

    for number in "56":
        (tmp_path / "m7.py").write_text(f"N = {number}")
        os.utime(tmp_path / "m7.py", (1e9, 1e9))
        mounted = wc(*RUN, "-v", f"{tmp_path}:/src", "-w", "/src", image, *COMMAND)
        assert mounted.stdout == f"{number} 1\n"


def test_an_image_that_ships_its_bytecode_is_left_alone(wc, build, new_tag):
    container = docker("run", "-d", "--network=none", build(), "python3", "-m", "compileall")
    docker("wait", container)
    docker("commit", container, image := new_tag())
    wc("warm", image)
    assert "PYTHONPYCACHEPREFIX" not in wc(*RUN, image, "env").stdout
