"""Compile an image's modules for the bytecode cache. It runs on the image's own Python.

Arguments: a work folder, the source of the hook that reads the cache, and the number of processes.
The folder's file `paths` lists the modules. Without it, they are all that lack a .pyc file. New
entries go to the folder's `entries`.
"""

import marshal
import multiprocessing
import os
import sys
import warnings
from importlib.util import cache_from_source

WORTH_IT = 100
work, hook_source, jobs = sys.argv[1:4]
hook = {"__name__": "hook"}
exec(hook_source, hook)


def all_lacking():
    """Return the modules with no .pyc file in packages, the search path and the working folder."""
    folders = [path for path in [*sys.path, os.getcwd()] if os.path.isabs(path) and path != "/"]
    searched = tuple(os.path.realpath(path) + "/" for path in folders)
    found = []
    for folder, below, names in os.walk("/"):
        below[:] = [name for name in below if not os.path.ismount(os.path.join(folder, name))]
        if "-packages/" in folder + "/" or (folder + "/").startswith(searched):
            found += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    lacking = [path for path in found if not os.path.exists(cache_from_source(path))]
    return lacking if len(lacking) >= WORTH_IT else []


def wanted():
    """Return the paths of the modules to compile."""
    if not os.path.exists(work + "/paths"):
        return all_lacking()
    with open(work + "/paths", "rb") as file:
        return [path for path in os.fsdecode(file.read()).split("\0") if os.path.isfile(path)]


def build(path):
    """Write a module's entry. One with an error or a warning gets none, so Python reports that."""
    try:
        with open(path, "rb") as file:
            source = file.read()
        name = hook["entry_name"](source)
        if os.path.exists(hook["CACHE"] + name):
            return
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            code = compile(source, "<cached>", "exec", dont_inherit=True, optimize=0)
    except (SyntaxError, ValueError, OSError, RecursionError, MemoryError, Warning):
        return
    target = os.path.join(work, "entries", name)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    temporary = os.path.join(work, "%d.tmp" % os.getpid())
    with open(temporary, "wb") as file:
        marshal.dump(code, file)
    os.replace(temporary, target)


os.umask(0)
os.nice(19)
with multiprocessing.get_context("fork").Pool(int(jobs)) as pool:
    pool.map(build, wanted(), 20)
