"""Find and compile an image's modules for the bytecode cache. It runs on the image's own Python.

Its argument is a work folder, whose `job.json` is a `Job` of warmcontainer/workload/bytecode.py.
The folder's file `names` gets the name of each module's entry, and `entries` the new entries.
"""

import json
import marshal
import multiprocessing
import os
import sys
import warnings
from importlib.util import cache_from_source

WORTH_IT = 100
work = sys.argv[1]
with open(work + "/job.json") as job_file:
    job = json.load(job_file)
known, sizes = set(job["known"]), set(job["sizes"])
hook = {}
exec(job["hook"], hook)


def sources():
    """Yield the path of every Python file in the image."""
    for folder, below, names in os.walk("/"):
        below[:] = [name for name in below if not os.path.ismount(os.path.join(folder, name))]
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))


def all_lacking():
    """Return the modules with no .pyc file in packages, the search path and the working folder."""
    folders = [path for path in [*sys.path, os.getcwd()] if os.path.isabs(path) and path != "/"]
    searched = tuple(os.path.realpath(path) + "/" for path in folders)
    found = (path for path in sources() if "-packages/" in path or path.startswith(searched))
    lacking = [path for path in found if not os.path.exists(cache_from_source(path))]
    return lacking if len(lacking) >= WORTH_IT else []


def read(path):
    """Return a regular file's bytes, or None."""
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read()
    except OSError:
        pass
    return None


def match(path):
    """Return the name of a module's entry, if the cache has any for a source of that size."""
    source = read(path) if os.path.isfile(path) and os.path.getsize(path) in sizes else None
    return None if source is None else hook["entry_name"](source)


def build(path):
    """Write a module's entry, and return its name.

    One with an error or a warning gets none, so that Python reports that.
    """
    source = read(path)
    name = None if source is None else hook["entry_name"](source)
    if name is None or name in known:
        return name
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            code = compile(source, "<cached>", "exec", dont_inherit=True, optimize=0)
    except (SyntaxError, ValueError, RecursionError, MemoryError, Warning):
        return None
    target = os.path.join(work, "entries", name)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    temporary = os.path.join(work, "%d.tmp" % os.getpid())
    with open(temporary, "wb") as file:
        marshal.dump(code, file)
    os.replace(temporary, target)
    return name


os.umask(0)
os.nice(job["niceness"])
with multiprocessing.get_context("fork").Pool(job["processes"]) as pool:
    if job["task"] == "match":
        entry_names = list(pool.imap_unordered(match, sources(), 200))
    else:
        entry_names = pool.map(build, all_lacking() if job["task"] == "all" else job["paths"], 20)
with open(work + "/names", "w") as names_file:
    names_file.write("\n".join(filter(None, entry_names)))
