"""Give Python cached bytecode when it imports a module that has no .pyc file.

This is mounted as the package `sitecustomize` in the standard library. Every other import, and
every explicit compile, is Python's own. It imports nothing that Python has not loaded already.
It also lists the image's modules that the cache lacked, and keeps Inductor's precompiled headers.
"""

import _frozen_importlib as bootstrap
import _frozen_importlib_external as external
import _imp
import marshal
import os
import sys

ROOT = "/var/cache/warmcontainer/"
CACHE, MISSES = ROOT + "bytecode/", ROOT + ".misses/"
NAME = "sitecustomize"


def entry_name(source):
    """The hash is the one of Python's checked .pyc files, keyed by this Python's version."""
    key = int.from_bytes(external.MAGIC_NUMBER, "little")
    name = _imp.source_hash(key, source).hex()
    return "%s/%s-%d" % (name[:2], name[2:], len(source))


def list_miss(path):
    """Note a module for warmcontainer to compile. One in a mount is never noted."""
    try:
        if os.stat(os.path.dirname(path)).st_dev == os.stat("/").st_dev:
            fd = os.open(MISSES + str(os.geteuid()), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
            try:
                os.write(fd, os.fsencode(path) + b"\0")
            finally:
                os.close(fd)
    except OSError:
        pass


def cached_code(loader, path):
    """Return the module's code from the cache, or None."""
    try:
        if os.path.exists(external.cache_from_source(path)):
            return None
        with open(CACHE + entry_name(loader.get_data(path)), "rb") as file:
            code = marshal.loads(file.read())
    except FileNotFoundError:
        list_miss(path)
        return None
    except (OSError, EOFError, ValueError, TypeError):
        return None
    _imp._fix_co_filename(code, path)
    return code


def use_cache():
    """Make Python's loader of source files try the cache first."""
    usual_get_code = external.SourceLoader.get_code
    usual_compiler = external.SourceLoader.source_to_code

    def get_code(self, fullname):
        # Type checkers and coverage tools put their own compiler in a loader.
        is_usual = getattr(self.source_to_code, "__func__", None) is usual_compiler
        code = cached_code(self, self.get_filename(fullname)) if is_usual else None
        return code or usual_get_code(self, fullname)

    external.SourceFileLoader.get_code = get_code


def keep_precompiled_headers():
    """Move Inductor's headers into its cache folder. It has no variable for them.

    A mount at their own place would make an entrypoint's `rm -rf /tmp/*` fail.
    """

    def create_module(self, spec):
        if spec.name == "torch._inductor.codecache":
            usual_exec = self.exec_module

            def exec_module(module):
                usual_exec(module)
                folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
                if folder.startswith(ROOT) and hasattr(module, "_HEADER_LOCK_DIR"):
                    module._HEADER_DIR = folder + "/precompiled_headers"
                    module._HEADER_LOCK_DIR = module._HEADER_DIR + "/locks"

            self.exec_module = exec_module

    external.SourceFileLoader.create_module = create_module


def hidden_spec():
    """Find the `sitecustomize` that Python would have imported in place of this one."""
    own_folder = os.path.dirname(os.path.dirname(__file__))
    for folder in sys.path:
        if folder != own_folder:
            spec = external.PathFinder.find_spec(NAME, [folder])
            if spec and spec.loader and spec.origin != __file__:
                return spec
        elif os.path.isfile(os.path.join(folder, NAME + ".py")):
            return external.spec_from_file_location(NAME, os.path.join(folder, NAME + ".py"))
    return None


if __name__ == NAME:
    has_usual_compiler = not sys.flags.optimize and not (
        "no_debug_ranges" in sys._xoptions or os.environ.get("PYTHONNODEBUGRANGES")
    )
    if has_usual_compiler:
        use_cache()
    keep_precompiled_headers()
    hidden = hidden_spec()
    if hidden is None:
        raise ModuleNotFoundError("No module named %r" % NAME, name=NAME)
    sys.modules[NAME] = bootstrap.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules[NAME])
