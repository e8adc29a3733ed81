"""Get back, without sudo, files that a container wrote under another uid."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

from warmcontainer.engine.calls import Calls
from warmcontainer.engine.host_program import host_program
from warmcontainer.errors import EngineError, StoreError
from warmcontainer.planner.container import is_within
from warmcontainer.planner.keys import digest
from warmcontainer.store import bytecode_part
from warmcontainer.store.root import Store
from warmcontainer.system import processes

_T = TypeVar("_T")
WANTED_PREFIX = "reclaim-"
"""Starts the name of a link in the scratch folder that leads to a folder to reclaim."""


class LeftToTheNextCommand(StoreError):
    """Reclaiming needs a new container, which the background must not create."""


def reclaiming(engine: Calls, store: Store, path: str, action: Callable[[], _T]) -> _T:
    """Do `action`. If it is shut out of something below `path`, reclaim that and do it again."""
    try:
        return action()
    except PermissionError:
        reclaim(engine, store, path)
        return action()


def reclaim(engine: Calls, store: Store, path: str) -> None:
    """Make `path`, a folder of ours in the store, this user's and open to every container uid.

    The host's own chown and chmod do it, as root in an empty image, so no image is trusted or
    pulled. All else in that container is read-only, so a planted link leads nowhere.
    """
    if engine.is_in_background:
        with contextlib.suppress(FileExistsError):
            os.symlink(path, os.path.join(store.scratch_path, WANTED_PREFIX + digest(path)))
        raise LeftToTheNextCommand(f"{path} holds files of another user", fix="run any command")
    owner = "0:0" if engine.info(store).rootless else f"{os.geteuid()}:{os.getegid()}"
    _run_as_root(engine, store, path, "chown", "-hR", owner)
    _run_as_root(engine, store, path, "chmod", "-R", "a+rwX,a-st")
    bytecode_part.set_view_modes(path, bytecode_part.UNLISTED_MODE)


def give_to(engine: Calls, store: Store, path: str, uid: int) -> None:
    """Make a container's user the owner of `path`, a folder of ours in the store."""
    _run_as_root(engine, store, path, "chown", "-hR", str(uid))


def _run_as_root(engine: Calls, store: Store, path: str, program: str, *options: str) -> None:
    """Run one of the host's programs on `path`, as root in a helper container."""
    if not engine.info(store).local or not is_within(os.path.realpath(path), store.root):
        raise _out_of_reach(path, "the engine cannot reach it")
    command = [processes.find_program(program) or program, *options, "/reclaim"]
    try:
        with host_program(engine, command, "0", {"/reclaim": path}) as container:
            # Its status tells nothing: files come and go under it while a cache is in use.
            engine.wait(container, 3600)
    except (EngineError, KeyError) as error:
        raise _out_of_reach(path, getattr(error, "problem", "its helper image is gone")) from error


def _out_of_reach(path: str, reason: str) -> StoreError:
    return StoreError(
        f"{path} holds files of another user, and {reason}",
        fix="try again with the local engine running, or delete that folder with sudo",
    )
