"""Seeded histories of a Python image whose sources change, but keep their size and time."""

import os
import random

from tests.support import images, leaks
from tests.support.caches import RUN
from tests.support.images import docker

STEPS = ("warm", "rebuild", "retag", "edit", "bake", "prune", "reline")
KEY = "planted-key"
COMMAND = ("python3", "-c", "import m7, app; print(m7.N, app.N)")


def play(seed, folder, wc, new_tag):
    draw, numbers = random.Random(seed), iter(range(100, 999))

    def write(place, names):
        images.write_files(folder / place, {name: f"N = {next(numbers)}" for name in names})
        for path in (folder / place).rglob("*.py"):
            os.utime(path, (1e9, 1e9))

    def build(base, tag):
        write("image", ["site-packages/m7.py", "src/app.py"])
        return images.derived(base, tag, folder / "image", {}, "WORKDIR /src")

    def line():
        choices = [f"-v{folder}/code:/src", f"-v{folder}/code:/site-packages", "--user=77"]
        choices += [
            "--read-only",
            "-ePYTHONDONTWRITEBYTECODE=1",
            "-ePYTHONPATH=/src:/site-packages",
        ]
        return [flag for flag in choices if draw.random() < 0.3]

    write("image", [f"site-packages/m{n}.py" for n in range(120)])
    write("code", ["app.py", "m7.py"])
    python, flags = images.python_image("python"), line()
    image, history = build(python, new_tag()), ["warm", *draw.choices(STEPS, k=3)]
    key = {"site-packages/settings.py": f"KEY = '{KEY}'"}
    sibling = new_tag("sibling", image.rpartition(":")[0])
    wc("warm", images.derived(image, sibling, folder / "sibling", key))
    for step in history:
        if step == "warm":
            wc("warm", *flags, image)
        elif step in ("rebuild", "retag"):
            repository = image.rpartition(":")[0]
            image = build(python, new_tag(next(numbers), repository) if step == "retag" else image)
        elif step == "edit":
            write("code", ["app.py", "m7.py"])
        elif step == "bake":
            done = wc("bake", "--from-store", image, "--tag", baked := new_tag(), status=None)
            assert done.returncode or not leaks.holds(leaks.baked(baked), KEY)
            image = image if done.returncode else build(baked, new_tag())
        elif step == "prune":
            wc("cache", "prune", "--max-size=0")
        else:
            flags = line()
        # Without bytecode of any kind, Python can only give the sources' own answer.
        right = docker(*RUN, *flags, "-ePYTHONPYCACHEPREFIX=/proc/none", image, *COMMAND)
        assert (
            wc(*RUN, *flags, "-ePYTHONDONTWRITEBYTECODE=1", image, *COMMAND).stdout.strip() == right
        ), (history, flags)
        assert not leaks.holds(leaks.exported(wc, image, "--include-private"), KEY), history
