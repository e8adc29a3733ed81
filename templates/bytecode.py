"""Compile every module of an image into the folder argv[1], if the image lacks much bytecode.

Python then looks nowhere else, so this must cover what the image ships too. argv[2] names the
marker of finished work, and the rest are more folders to cover.
"""

import os
import shutil
import sys

WORTH_IT = 100
target, marker = sys.argv[1:3]


def sources():
    """By the paths that Python will use, which may lead through links."""
    found = set()
    for top in ["/"] + sys.argv[3:] + [entry for entry in sys.path if os.path.isabs(entry)]:
        for folder, below, names in os.walk(top):
            below[:] = [name for name in below if not os.path.ismount(os.path.join(folder, name))]
            found.update(os.path.join(folder, name) for name in names if name.endswith(".py"))
    return sorted(found)


def build(source):
    try:
        py_compile.compile(source, doraise=True, invalidation_mode=CHECKED_HASH)
    except (py_compile.PyCompileError, OSError):
        return  # Python meets the same fault if it ever imports that file.


def copy_foreign(folder):
    """What the image ships for other Pythons and levels of optimising. Returns how many."""
    shipped, own = os.path.join(folder, "__pycache__"), "." + sys.implementation.cache_tag + ".pyc"
    names = os.listdir(shipped) if os.access(shipped, os.R_OK) else []
    names = [name for name in names if name.endswith(".pyc") and not name.endswith(own)]
    for name in names:
        os.makedirs(target + folder, exist_ok=True)
        shutil.copyfile(os.path.join(shipped, name), os.path.join(target + folder, name))
    return len(names)


if sys.version_info >= (3, 8):
    import multiprocessing
    import py_compile
    import warnings
    from importlib.util import cache_from_source

    CHECKED_HASH = py_compile.PycInvalidationMode.CHECKED_HASH
    paths = sources()
    lacking = [p for p in paths if "-packages/" in p and not os.path.exists(cache_from_source(p))]
    if len(lacking) >= WORTH_IT:
        warnings.simplefilter("ignore")
        sys.pycache_prefix = target
        with multiprocessing.get_context("fork").Pool(int(os.environ["JOBS"])) as pool:
            pool.map(build, paths, 50)
        copied = sum(map(copy_foreign, {os.path.dirname(path) for path in paths}))
        for name in [marker] + [".checked"] * (not copied):
            open(os.path.join(target, name), "w").close()
