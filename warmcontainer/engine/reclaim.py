"""Get back, without sudo, files that a container wrote under another uid."""

import os
from collections.abc import Callable
from typing import TypeVar

from warmcontainer.engine.client import Engine
from warmcontainer.errors import EngineError, StoreError
from warmcontainer.planner.container import is_within
from warmcontainer.store.root import Store
from warmcontainer.system import processes

IMAGE = "warmcontainer-helper:1"
_EMPTY_TAR = bytes(1024)
_T = TypeVar("_T")
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/nix", "/etc/ld.so.cache")


def reclaiming(engine: Engine, store: Store, path: str, action: Callable[[], _T]) -> _T:
    """Do `action`. If it is shut out of something below `path`, reclaim that and do it again."""
    try:
        return action()
    except PermissionError:
        reclaim(engine, store, path)
        return action()


def reclaim(engine: Engine, store: Store, path: str) -> None:
    """Make `path`, a folder of ours in the store, this user's and open to every container uid.

    The host's own chown and chmod do it, as root in an empty image, so no image is trusted or
    pulled. All else in that container is read-only, so a planted link leads nowhere.
    """
    info = engine.info(store)
    if not info.local or not is_within(os.path.realpath(path), store.root):
        raise _failure(path, "the engine cannot reach it")
    if engine.image(IMAGE) is None:
        repository, tag = IMAGE.split(":")
        query = {"fromSrc": "-", "repo": repository, "tag": tag}
        with engine.request("POST", "/images/create", query, _EMPTY_TAR) as reply:
            reply.body.read()
    owner = "0:0" if info.rootless else f"{os.geteuid()}:{os.getegid()}"
    _run_as_root(engine, path, "chown", "-hR", owner)
    _run_as_root(engine, path, "chmod", "-R", "a+rwX,a-st")


def _run_as_root(engine: Engine, path: str, program: str, *options: str) -> None:
    mounts = [
        {"Type": "bind", "Source": os.path.realpath(folder), "Target": folder, "ReadOnly": True}
        for folder in _SYSTEM_FOLDERS
        if os.path.exists(folder)
    ]
    request = {
        "Image": IMAGE,
        "Entrypoint": [processes.find_program(program) or program, *options, "/reclaim"],
        "User": "0",
        "HostConfig": {
            "Mounts": [*mounts, {"Type": "bind", "Source": path, "Target": "/reclaim"}],
            "NetworkMode": "none",
            "UsernsMode": "host",
            "ReadonlyRootfs": True,
            "SecurityOpt": ["label=disable"],
            "AutoRemove": True,
        },
    }
    try:
        container = (engine.call("POST", "/containers/create", body=request) or {})["Id"]
        try:
            engine.call("POST", f"/containers/{container}/start")
            # Its status tells nothing: files come and go under it while a cache is in use.
            engine.call("POST", f"/containers/{container}/wait", timeout_s=3600)
        finally:
            engine.remove_container(container)
    except (EngineError, KeyError) as error:
        raise _failure(path, getattr(error, "problem", "its helper image is gone")) from error


def _failure(path: str, reason: str) -> StoreError:
    return StoreError(
        f"{path} holds files of another user, and {reason}",
        fix="try again with the local engine running, or delete that folder with sudo",
    )
