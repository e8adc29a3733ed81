"""Repeat a `run` whose every input is as it was, without loading the code that decides.

Loading that code takes a quarter as long as starting a container. So a run that had nothing to
do but launch leaves a recipe: the command, and everything that it depended on. Nothing is
decided here, and if anything differs, the ordinary path runs. Every import here costs each
warm start.
"""

from __future__ import annotations

import _socket
import marshal
import os
import sys
import time
from _blake2 import blake2b

from warmcontainer import __version__
from warmcontainer.launch.launch import execute
from warmcontainer.store import paths
from warmcontainer.system import locks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import TypedDict

    from warmcontainer.start.tasks import StartTasks

    class Recipe(TypedDict):
        """A `Launch` without the user's words, and what must be unchanged for it to hold."""

        made: float
        expires: float
        inputs: tuple[list[str], tuple[str, ...], list[str]]
        """The arguments of `observe`."""
        observed: bytes
        exact: list[int]
        """The positions of words that only look like a name or a label, and may not vary."""
        exact_words: bytes
        limits: tuple[bool, bool]
        socket: str
        inspect: bytes
        """The request whose answer must hold `image_id`."""
        image_id: bytes
        locks: list[str]
        used: list[str]
        """The files whose times say when the cache was last used."""
        said: bytes
        command: list[str | int]
        """A number stands for the user's word at that position, which may be a secret."""
        tasks: StartTasks


_SETTINGS = ("WARMCONTAINER_", "DOCKER_", "CONTAINER", "XDG_CACHE_", "XDG_CONFIG_", "XDG_DATA_")
_VARIABLES = ("HOME", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "XDG_RUNTIME_DIR", "SUDO_UID")
_NAMING_FLAGS = ("--name", "--label", "-l")
_ENGINE_TIMEOUT_S = 2


def fingerprint(*values: object) -> bytes:
    """Return a hash of the values.

    Arguments and variables may hold secrets, so a recipe keeps only this of them.
    """
    return blake2b(ascii(values).encode(), digest_size=16).digest()


def key_for(words: list[str]) -> bytes:
    """Return the hash of the line, the folder and the variables, by which a recipe is found."""
    env = [(k, v) for k, v in os.environ.items() if k.startswith(_SETTINGS) or k in _VARIABLES]
    names = name_positions(words)
    line = [None if n in names else word for n, word in enumerate(words)]
    return fingerprint(__version__, sys.version, __file__, os.getcwd(), line, sorted(env))


def name_positions(words: list[str]) -> list[int]:
    """Return where the line seems to give a name or a label, which no plan depends on."""
    return [
        n
        for n, word in enumerate(words)
        if word.startswith(("--name=", "--label=")) or (n and words[n - 1] in _NAMING_FLAGS)
    ]


def recipe_path(root: str, key: bytes) -> str:
    """Return a recipe's file. There are 256, so that ever-changing lines cannot fill the store."""
    return os.path.join(root, "memos", f"replay-{key[0]:02x}")


def observe(paths: Iterable[str], texts: Iterable[str], variables: Iterable[str]) -> bytes:
    """Return a hash of the state of `paths`, and the content of `texts` and `variables`."""
    seen: list[object] = [os.environ.get(name) for name in variables]
    for path in paths:
        try:
            status = os.stat(path)
            seen.append((status.st_ino, status.st_ctime_ns, status.st_size))
        except OSError:
            seen.append(None)
    for path in texts:
        try:
            with open(path, "rb") as file:
                seen.append(file.read())
        except OSError:
            seen.append(None)
    return fingerprint(seen)


def replay(words: list[str]) -> None:
    """Become the container's `docker run`, or return having changed nothing."""
    fds: list[int] = []
    try:
        key, root = key_for(words), paths.for_this_host(paths.store_root())
        with open(recipe_path(root, key), "rb") as file:
            status = os.fstat(file.fileno())
            if not root or status.st_uid != os.geteuid() or file.read(len(key)) != key:
                return
            recipe: Recipe = marshal.loads(file.read())
        fds.extend(filter(None, (locks.acquire(path, shared=True) for path in recipe["locks"])))
        is_same_line = fingerprint([words[n] for n in recipe["exact"]]) == recipe["exact_words"]
        if is_same_line and _still_holds(recipe, root):
            _launch(recipe, words, fds)
    except (OSError, EOFError, ValueError, TypeError, LookupError):
        pass
    for fd in fds:
        os.close(fd)


def _still_holds(recipe: Recipe, root: str) -> bool:
    """Return whether the recipe's files, the store and the image are all as they were."""
    return (
        recipe["made"] <= time.time() < recipe["expires"]
        and observe(*recipe["inputs"]) == recipe["observed"]
        and not os.listdir(os.path.join(root, "scratch"))
        and paths.has_room(root)
        and paths.limits_of(root) == recipe["limits"]
        and recipe["image_id"] in _ask(recipe["socket"], recipe["inspect"])
    )


def _ask(socket_path: str, request: bytes) -> bytes:
    """Send one request to the engine, and return the whole reply."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(_ENGINE_TIMEOUT_S)
        connection.connect(socket_path)
        connection.sendall(request)
        return b"".join(iter(lambda: connection.recv(1 << 16), b""))
    finally:
        connection.close()


def _launch(recipe: Recipe, words: list[str], lock_fds: list[int]) -> None:
    """Mark the cache as used, repeat what the first run said, and start the container."""
    now = time.time()
    for path in recipe["used"]:
        os.utime(path, (now, now))
    if recipe["said"]:
        os.write(2, recipe["said"])
    command = [words[word] if isinstance(word, int) else word for word in recipe["command"]]
    execute({"command": command, "tasks": recipe["tasks"]}, lock_fds)
