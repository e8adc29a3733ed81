"""Compile the modules that an image has no bytecode for, into the folder argv[1].

Each entry is named by the hash of its source. argv[2] is the source of the hook that reads them,
and argv[3] the number of processes. It runs on the image's own Python, with none of the user's
mounts.
"""

import os
import sys

WORTH_IT = 100
target, hook_source, jobs = sys.argv[1:4]


def sources():
    """Return the modules of installed packages and of this Python's search path."""
    searched = tuple(os.path.realpath(path) + "/" for path in sys.path if os.path.isabs(path))
    found = []
    for folder, below, names in os.walk("/"):
        below[:] = [name for name in below if not os.path.ismount(os.path.join(folder, name))]
        if "-packages/" in folder + "/" or (folder + "/").startswith(searched):
            found += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return found


def write(name, data):
    path = os.path.join(target, name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = os.path.join(target, "%s.tmp" % os.urandom(8).hex())
    with open(temporary, "wb") as file:
        file.write(data)
    os.replace(temporary, path)


def build(path):
    """A module with an error or a warning gets no entry, so that Python still reports that."""
    try:
        with open(path, "rb") as file:
            source = file.read()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            code = compile(source, "<cached>", "exec", dont_inherit=True, optimize=0)
    except (SyntaxError, ValueError, OSError, RecursionError, MemoryError, Warning):
        return
    write(hook["entry_name"](source), marshal.dumps(code))


if sys.version_info >= (3, 8) and sys.implementation.name == "cpython":
    import marshal
    import multiprocessing
    import warnings
    from importlib.util import MAGIC_NUMBER, cache_from_source

    hook_path = os.path.join(os.path.dirname(os.path.realpath(os.__file__)), "sitecustomize")
    lacking = [path for path in sources() if not os.path.exists(cache_from_source(path))]
    if sum("-packages/" in path for path in lacking) >= WORTH_IT and not os.path.exists(hook_path):
        os.umask(0)
        hook_code = compile(hook_source, "<warmcontainer bytecode>", "exec", optimize=0)
        hook = {"__name__": "hook"}
        exec(hook_code, hook)
        with multiprocessing.get_context("fork").Pool(int(jobs)) as pool:
            pool.map(build, lacking, 50)
        # With no source beside it, compileall has nothing to write in the read-only folder.
        write("hook/__init__.pyc", MAGIC_NUMBER + bytes(12) + marshal.dumps(hook_code))
        write("hook-path", os.fsencode(hook_path))
