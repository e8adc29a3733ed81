"""Guess which of an image's CUDA libraries a workload loads, by the dynamic loader's rules."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from warmcontainer.cuda.inventory import Inventory, Library, follow_links

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SHELL_PUNCTUATION = re.compile(r"""[\s;&|()<>'"`=]+""")

# The files that are a framework's own. Optional plug-ins and test programs are left out.
_OWN_FILES = {
    "tensorflow": r"/(_pywrap_tensorflow_internal|libtensorflow(_framework|_cc)?)\.so[.\d]*$"
    r"|/tensorflow_model_server$",
    "mxnet": r"/libmxnet\.so[.\d]*$",
    "pytorch": r"/(libtorch(_cuda\w*|_python|_global_deps)?|libcaffe2_gpu)\.so[.\d]*$"
    r"|/torch/_C\.[^/]*so$",
    "torch7": r"/(libcutorch|libTHC|libTHCUNN|libcunn)\.so[.\d]*$",
    "jax": r"/(jaxlib|jax_plugins|jax_cuda\d+_plugin)/.*\.so$",
}
# Runtimes that need no profile of ours, but whose code a workload that has them will load.
_RUNTIME_FILES = re.compile(
    r"/(libonnxruntime(_providers_(cuda|tensorrt)|-genai(-cuda)?)|libggml[-_]cuda\w*|libctranslate2"
    r"|libpaddle|libphi(_gpu)?|libxgboost|lib_lightgbm|libnvinfer|libbitsandbytes_cuda\w+|_swigfaiss"
    r"|libfaiss|libmindspore_gpu|liboneflow)(-[0-9a-f]{8})?\.so[.\d]*$"
)
# What each opens at run time, which no ELF header shows.
_MATH = r"cublas|cublasLt|cudnn\w*|cufft|curand|cusolver|cusparse"
_OPENED = {"tensorflow": _MATH, "jax": _MATH, "pytorch": r"cudnn\w*", "torch7": r"cudnn"}

# Each compiles at its own first call, which most networks never make. cuBLAS calls cuBLASLt.
_SELDOM_CALLED = re.compile(r"lib(cufft|curand|cusolver|cusparse|npp|nvgraph)")
_USUALLY_CALLED = re.compile(r"lib(cublas|cudnn)(-[0-9a-f]{8})?\.so")


def is_a_frameworks_own(library: Library) -> bool:
    """Return whether a library is a framework's core, such as libmxnet.so."""
    return any(re.search(pattern, library.path) for pattern in _OWN_FILES.values())


def is_seldom_called(library: Library) -> bool:
    """Return whether a library is one, such as cuFFT, that most networks never call."""
    return bool(_SELDOM_CALLED.match(library.name))


def is_nearly_always_loaded(library: Library) -> bool:
    """Return whether next to every job of a framework loads it, or another copy of it."""
    return is_a_frameworks_own(library) or bool(_USUALLY_CALLED.match(library.name))


def likely_libraries(
    inventory: Inventory, command: Sequence[str], env: Mapping[str, str], workdir: str
) -> list[Library]:
    """Return the CUDA libraries that `command`, with its entrypoint, or a framework loads."""
    loader = _Loader(inventory, env.get("LD_LIBRARY_PATH", ""), workdir)
    # Any word may be the program: wrappers such as tini, env and `sh -c` come first.
    words = {piece for word in command for piece in (word, *_SHELL_PUNCTUATION.split(word))}
    roots = [loader.program(word, env.get("PATH", DEFAULT_PATH)) for word in words if word]
    for name in re.split(r"[\s:]+", env.get("LD_PRELOAD", "")):
        roots += loader.find(name)
    for framework in inventory.frameworks:
        own = re.compile(_OWN_FILES[framework])
        roots += [file for path, file in loader.files.items() if own.search(path)]
        if framework in _OPENED:
            opened = re.compile(rf"lib({_OPENED[framework]})(-[0-9a-f]{{8}})?\.so")
            roots += [file for file in inventory.libraries if opened.match(file.name)]
    roots += [file for path, file in loader.files.items() if _RUNTIME_FILES.search(path)]
    loaded = loader.closure(filter(None, roots))
    return [library for library in inventory.libraries if library.path in loaded]


def related_libraries(inventory: Inventory, library: Library) -> list[Library]:
    """Return the other CUDA libraries that `library` needs, or that need it, directly or not."""
    loader = _Loader(inventory, "", "/")
    needed = loader.closure([library])
    return [
        other
        for other in inventory.libraries
        if other.path != library.path
        and (other.path in needed or library.path in loader.closure([other]))
    ]


class _Loader:
    """Finds an inventory's files as the dynamic loader would."""

    def __init__(self, inventory: Inventory, library_path: str, workdir: str) -> None:
        self.files = {file.path: file for file in inventory.libraries + inventory.dependents}
        self._links = inventory.links
        self._library_path = [folder for folder in library_path.split(":") if folder]
        self._workdir = workdir or "/"
        self._by_name: dict[str, dict[str, Library]] = defaultdict(dict)
        for path in (*self.files, *self._links):
            if file := self._at(path):
                for name in filter(None, (posixpath.basename(path), file.soname)):
                    self._by_name[name][file.path] = file

    def program(self, word: str, search_path: str) -> Library | None:
        """Return the file that a command's word would start, or None."""
        return self._at(word) if "/" in word else self._first(word, search_path.split(":"))

    def find(self, name: str, user: Library | None = None) -> list[Library]:
        """Return the files that a needed name may stand for. `user` is the file that needs it."""
        if "/" in name:
            return list(filter(None, [self._at(name)]))
        if name not in self._by_name:
            return []
        folders = self._library_path
        if user:
            origin = posixpath.dirname(user.path)
            own = [f.replace("${ORIGIN}", origin) for f in user.search_path]
            folders = [folder.replace("$ORIGIN", origin) for folder in own] + folders
        found = self._first(name, folders)
        # The rest of the search depends on ld.so.cache and on what is loaded already.
        return [found] if found else list(self._by_name[name].values())

    def closure(self, roots: Iterable[Library]) -> set[str]:
        """Return the paths of the roots, and of all that they need."""
        pending, loaded = list(roots), set()
        while pending:
            file = pending.pop()
            if file.path not in loaded:
                loaded.add(file.path)
                for name in file.needed:
                    pending += self.find(name, file)
        return loaded

    def _first(self, name: str, folders: Iterable[str]) -> Library | None:
        """Return the file of that name in the first folder that has one."""
        return next(filter(None, (self._at(posixpath.join(f, name)) for f in folders)), None)

    def _at(self, path: str) -> Library | None:
        """Return the file at a path, with links followed."""
        return self.files.get(follow_links(posixpath.join(self._workdir, path), self._links))
