"""Give Python cached bytecode when it imports a module of the image that has no .pyc file.

It also lists the modules that the cache lacked, and keeps Inductor's precompiled headers.

The program must not notice any of this. So this file imports nothing that Python has not loaded
already, and takes its own reference to each function before the program can replace that. None of
its frames is on the stack while a module is compiled or run.
"""

import _frozen_importlib as bootstrap
import _frozen_importlib_external as external
import builtins
import posix
import sys
from _imp import _fix_co_filename, source_hash
from _io import FileIO, open_code
from _weakref import ref
from marshal import loads
from posix import environ, geteuid, lstat, stat
from posix import open as open_descriptor
from sys import _getframe

__builtins__ = dict(vars(builtins))

ROOT = "/var/cache/warmcontainer/"
CACHE, MISSES = ROOT + "bytecode/", ROOT + ".misses/"
NAME = "sitecustomize"
INDUCTOR_MODULE = "torch._inductor.codecache"

Loader = external.SourceFileLoader
EXEC_MODULE = external._LoaderBasics.exec_module
LOADER_METHODS = ("get_filename", "get_data", "path_stats", "source_to_code")
APPENDING = posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT
FILE_NAME_ENCODING = sys.getfilesystemencoding(), "surrogateescape"
PYC_ENDING = ".%s.pyc" % sys.implementation.cache_tag
HASH_KEY = int.from_bytes(external.MAGIC_NUMBER, "little")
HAS_USUAL_FLAGS = not (
    sys.flags.optimize
    or sys.flags.verbose
    or "no_debug_ranges" in sys._xoptions
    or environ.get(b"PYTHONNODEBUGRANGES")
)
waiting_for_imports = []


def entry_name(source):
    """The hash is the one of Python's checked .pyc files, keyed by this Python's version."""
    name = source_hash(HASH_KEY, source).hex()
    return "%s/%s-%d" % (name[:2], name[2:], len(source))


def is_pythons_own(method):
    """Return False for what a type checker, a coverage tool or a test has put in a loader."""
    if type(method) is not type(CachedGetCode().__get__):
        return False
    function = method.__func__
    return type(function) is type(entry_name) and function.__globals__ is vars(external)


def is_from_the_image(path):
    """Return False for a file in a mount, and for one that the container has written."""
    # The runtime makes this link each time that it starts the container.
    started = lstat("/dev/fd").st_mtime
    # On overlayfs, only folders have the device of their mount.
    folder = stat(path.rpartition("/")[0] or "/")
    return folder.st_dev == stat("/").st_dev and stat(path).st_mtime < started


def has_pyc_file(path):
    folder, _, name = path.rpartition("/")
    folder = sys.pycache_prefix + folder if sys.pycache_prefix else folder + "/__pycache__"
    try:
        stat(folder + "/" + name.rpartition(".")[0] + PYC_ENDING)
    except FileNotFoundError:
        return False
    return True


def list_miss(path):
    """Note a module for warmcontainer to compile."""
    with FileIO(open_descriptor(MISSES + str(geteuid()), APPENDING, 0o644), "a") as file:
        file.write(path.encode(*FILE_NAME_ENCODING) + b"\0")


def cached_code(loader, get_code):
    """Return the code of a loader's module, or None if Python must get that by itself."""
    path = loader.path
    if not HAS_USUAL_FLAGS or type(path) is not str or path[:1] != "/" or has_pyc_file(path):
        return None
    methods = [get_code, *(getattr(loader, name) for name in LOADER_METHODS)]
    is_usual = all(map(is_pythons_own, methods)) and type(builtins.compile) is type(len)
    if not (is_usual and is_from_the_image(path)):
        return None
    with open_code(path) as file:
        name = entry_name(file.read())
    try:
        with FileIO(CACHE + name) as file:
            code = loads(file.readall())
    except FileNotFoundError:
        list_miss(path)
        return None
    _fix_co_filename(code, path)
    return code


class CachedGetCode:
    """Takes the place of `SourceFileLoader.get_code`, and chooses which function that name gives.

    On a miss it gives Python's own, and has returned before that is called.
    """

    is_warmcontainers = True

    def __get__(self, loader, owner):
        get_code = super(Loader, owner if loader is None else loader).get_code
        try:
            if loader is None or _getframe(1).f_code is not EXEC_MODULE.__code__:
                return get_code
            if loader.name == INDUCTOR_MODULE:
                after_import(INDUCTOR_MODULE, keep_precompiled_headers)
            code = cached_code(loader, get_code)
        except Exception:
            return get_code
        if code is None:
            return get_code
        return lambda name: code if name == loader.name else get_code(name)


def after_import(name, action):
    """Call `action` when the import that is under way has ended. Python then drops its lock."""
    lock = bootstrap._module_locks[name]()
    waiting_for_imports.append(ref(lock, lambda _: action()))


def keep_precompiled_headers():
    """Move Inductor's headers into its cache folder. It has no variable for them.

    A mount at their own place would make an entrypoint's `rm -rf /tmp/*` fail.
    """
    module = sys.modules.get(INDUCTOR_MODULE)
    folder = environ.get(b"TORCHINDUCTOR_CACHE_DIR", b"").decode(*FILE_NAME_ENCODING)
    if folder.startswith(ROOT) and hasattr(module, "_HEADER_LOCK_DIR"):
        module._HEADER_DIR = folder + "/precompiled_headers"
        module._HEADER_LOCK_DIR = module._HEADER_DIR + "/locks"


def hide_our_folder(finder):
    """Make the finder of the standard library overlook this package from now on."""
    list_folder = finder._fill_cache

    def list_folder_without_us():
        list_folder()
        finder._path_cache.discard(NAME)

    finder._fill_cache = list_folder_without_us
    finder._path_cache.discard(NAME)


def is_imported_by_site():
    """Return False if another `sitecustomize` has started this one."""
    frame = _getframe()
    while frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame.f_code.co_name == "execsitecustomize"


def start(library):
    """Install the hook. Return the spec of the `sitecustomize` that ours hides, or None."""
    present = vars(Loader).get("get_code")
    if getattr(present, "is_warmcontainers", False):
        return None
    if present is None:
        Loader.get_code = CachedGetCode()
    hide_our_folder(sys.path_importer_cache[library])
    hidden = external.PathFinder.find_spec(NAME, sys.path[sys.path.index(library) :])
    if hidden and hidden.origin:
        return hidden
    if is_imported_by_site():
        after_import(NAME, lambda: sys.modules.pop(NAME, None))
    return None


def run_in_our_place(spec, namespace):
    """Run the hidden `sitecustomize` in the module that was made for ours."""
    namespace.pop("__path__", None)
    namespace.update(vars(bootstrap.module_from_spec(spec)))
    bootstrap._call_with_frames_removed(exec, spec.loader.get_code(NAME), namespace)
