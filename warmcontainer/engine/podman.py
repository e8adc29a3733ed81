"""Podman's Docker-compatible API, started on demand where the user runs no service."""

import os
import socket
import stat
import time
from collections.abc import Mapping, Sequence

from warmcontainer.errors import EngineError
from warmcontainer.system import locks, processes

_PREFIX = "warmcontainer-podman-"
_IDLE_EXIT_S = 15
_START_TIMEOUT_S = 20
# These choose Podman's storage, so each combination needs a service of its own.
_SETTINGS = ("CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF", "HOME", "XDG_DATA_HOME")


def is_podman(program: str) -> bool:
    """Return whether a program is Podman, a link to it, or the podman-docker package's script."""
    if os.path.basename(os.path.realpath(program)).startswith("podman"):
        return True
    try:
        with open(program, "rb") as file:
            start = file.read(1024)
    except OSError:
        return False
    return start.startswith(b"#!") and b'podman "$@"' in start


def is_podman_info(details: Mapping[str, object]) -> bool:
    """Return whether an engine's answer to `/info` is Podman's, whichever CLI is in use."""
    return "BuildahVersion" in details


def api_url() -> str:
    """Return where the `podman` command's own containers can be reached."""
    from warmcontainer.planner.keys import digest  # Under Docker, `compose` has no time for this.

    if remote := os.environ.get("CONTAINER_HOST"):
        return remote
    # Not in the store, whose path may be too long for a socket.
    folder = os.environ.get("XDG_RUNTIME_DIR") or f"/tmp/warmcontainer-{os.geteuid()}"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.lstat(folder)
    except OSError as error:
        raise _no_folder(folder) from error
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o22:
        raise _no_folder(folder)
    return f"unix://{folder}/{_PREFIX}{digest([os.environ.get(name) for name in _SETTINGS])}.sock"


def is_on_demand(socket_path: str) -> bool:
    """Return whether the socket is that of a service which we start ourselves."""
    return os.path.basename(socket_path).startswith(_PREFIX)


def ensure_service(cli: Sequence[str], socket_path: str) -> None:
    """Start the service unless it is listening. It ends by itself once it is idle."""
    if _is_listening(socket_path):
        return
    with locks.holding(f"{socket_path}.lock"):
        deadline = time.monotonic() + _START_TIMEOUT_S
        if not _is_listening(socket_path):
            service = ["system", "service", f"--time={_IDLE_EXIT_S}", f"unix://{socket_path}"]
            processes.start_detached([*cli, *service])
        while not _is_listening(socket_path):
            if time.monotonic() > deadline:
                raise EngineError("Podman's API service did not start", fix="see `podman info`")
            time.sleep(0.01)


def _is_listening(socket_path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        return connection.connect_ex(socket_path) == 0


def _no_folder(folder: str) -> EngineError:
    """Return the error for a socket's folder that is missing or open to others."""
    return EngineError(
        f"{folder} is not a private folder of yours, so Podman's socket cannot go there",
        fix="set XDG_RUNTIME_DIR to one",
    )
