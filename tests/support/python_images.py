"""Images with a real Python, and modules that have no bytecode."""

import os

import pytest

from tests.support import images
from tests.support.caches import RUN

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
    """Build an image of these files on a base, by default a bare Python."""

    def build(base=None, files=MODULES, *changes, tag=None):
        base, folder = base or images.python_image("python"), tmp_path / os.urandom(4).hex()
        images.write_files(folder, files)
        for path in folder.rglob("*.py"):
            os.utime(path, (1e9, 1e9))
        return images.derived(base, tag or new_tag(), folder, {}, *changes)

    return build


def library_of(image):
    """The folder of the image's standard library."""
    return images.docker(*RUN, image, "python3", "-c", "import os; print(os.__file__[:-6])")
