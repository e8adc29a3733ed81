"""A small Engine API client for the steps before `docker run`.

Importing the SDK takes as long as starting a container, so the start-up path cannot use it.
"""

import contextlib
import json
import os
import socket
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from warmcontainer.engine import platforms, podman
from warmcontainer.engine.connection import TIMEOUT_S, Connection, Reply
from warmcontainer.errors import EngineError
from warmcontainer.planner.facts import Image
from warmcontainer.store.root import Store

_INFO_LIFETIME_S = 3600
_DELETED = 2


class ImageGone(EngineError):
    """The engine cannot make a container of an image, since it does not have it."""


class EngineInfo(NamedTuple):
    """What a plan needs to know of the engine."""

    local: bool
    """Whether a path here means the same to the engine."""
    default_runtime: str = ""
    rootless: bool = False
    selinux: bool = False
    exports_outlive_containers: bool = False
    pushes_as_loaded: bool = False
    """The containerd image store does not compress a layer on its way out."""
    is_podman: bool = False


class _RememberedInfo(NamedTuple):
    """An `EngineInfo`, with the engine that gave it and when."""

    identity: list[object]
    asked_at: float
    info: list[Any]


class Calls(Connection):
    """The calls that we make to Docker or Podman. `client.Engine` adds one that needs a helper."""

    is_in_background = False
    """Set where a new container would take the place of the user's in `docker ps --latest`."""

    def details(self, timeout_s: float = TIMEOUT_S) -> dict[str, Any]:
        """Return what `docker info` shows."""
        return dict(self.call("GET", "/info", timeout_s=timeout_s) or {})

    def version(self) -> dict[str, Any]:
        return dict(self.call("GET", "/version") or {})

    def history(self, image_id: str) -> list[str]:
        """Return what made each step of an image, the latest first."""
        image_id, _, platform = image_id.partition("#")
        rows = self.call("GET", f"/images/{image_id}/history", platforms.query(platform))
        return [str(row["CreatedBy"]) for row in rows or ()]

    def tag_image(self, image_id: str, repository: str, tag: str) -> None:
        url = f"/images/{image_id.partition('#')[0]}/tag"
        self.call("POST", url, {"repo": repository, "tag": tag})

    def save_image(self, image: Image) -> contextlib.AbstractContextManager[Reply]:
        """Stream an image as `docker save` does.

        It has only its own platform, since the engine may lack the layers of the others.
        """
        image_id, _, platform = image.id.partition("#")
        query = platforms.query(platform or image.architecture)
        return self.request("GET", f"/images/{image_id}/get", query, timeout_s=None)

    def container(self, name: str) -> dict[str, Any]:
        """Return what `docker inspect` shows of a container, or {} if it is gone."""
        return dict(self.call("GET", f"/containers/{name}/json") or {})

    def create(self, body: Mapping[str, Any], platform: str = "") -> str:
        """Create a container, and return its ID."""
        query = {"platform": platform} if platform else {}
        created = self.call("POST", "/containers/create", query, body, timeout_s=300)
        if created is None:
            raise ImageGone(f"the image {body['Image']} is gone", fix="pull or build it again")
        return str(created["Id"])

    def changed_paths(self, container: str, *, deleted_too: bool = False) -> list[str]:
        """Return the paths that a container has added or changed, outside its mounts."""
        rows = self.call("GET", f"/containers/{container}/changes", timeout_s=None) or ()
        return [row["Path"] for row in rows if deleted_too or row["Kind"] != _DELETED]

    def wait(self, container: str, timeout_s: float | None = None) -> int | None:
        """Wait for a container, and return its exit status, or None if it is gone."""
        ended = self.call("POST", f"/containers/{container}/wait", timeout_s=timeout_s)
        return int(ended["StatusCode"]) if ended else None

    def stop(self, container: str) -> None:
        """Stop a container, with its own signal and time to finish."""
        self.call("POST", f"/containers/{container}/stop", timeout_s=None)

    def execute(self, container: str, command: Sequence[str], timeout_s: float) -> tuple[int, str]:
        """Run a command as `docker exec` does. Return its exit status and the end of its output."""
        body = {"Cmd": command, "AttachStdout": True, "AttachStderr": True, "Tty": True}
        if not (made := self.call("POST", f"/containers/{container}/exec", body=body)):
            return 125, "the container is gone"
        url, last, deadline = f"/exec/{made['Id']}", b"", time.monotonic() + timeout_s
        with (
            self.request("POST", f"{url}/start", None, {"Tty": True}, timeout_s) as reply,
            contextlib.suppress(TimeoutError),
        ):
            while time.monotonic() < deadline and (line := reply.body.readline(1 << 16)):
                last = (last + line)[-(1 << 16) :]
        while (state := self.call("GET", f"{url}/json") or {}).get("Running"):
            if time.monotonic() > deadline:
                return 124, "it did not end in time"
            time.sleep(0.01)
        status = state.get("ExitCode")
        return 125 if status is None else status, last.decode(errors="replace")

    def logs(self, container: str) -> Iterator[bytes]:
        """Yield each line so far.

        It follows the engine's header if the container has no terminal.
        """
        query = {"stdout": "1", "stderr": "1"}
        with self.request("GET", f"/containers/{container}/logs", query) as reply:
            yield from iter(lambda: reply.body.readline(1 << 16), b"")

    def containers(self, label: str = "", *, stopped_too: bool = False) -> list[dict[str, Any]]:
        """List the containers, or those with a `NAME=VALUE` label.

        With `stopped_too`, the newest comes first. Podman sorts them so only under a limit.
        """
        query = {"all": "1", "limit": "1000000"} if stopped_too else {"all": "0"}
        if label:
            query["filters"] = json.dumps({"label": [label]})
        return list(self.call("GET", "/containers/json", query) or ())

    def remove_container(self, container: str) -> None:
        """Remove a container by force. If it is removing itself already, wait for that."""
        url, deadline = f"/containers/{container}", time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            with self.request("DELETE", url, {"force": "1", "v": "1"}) as reply:
                if reply.status != 409:
                    return
            time.sleep(0.02)

    def info(self, store: Store) -> EngineInfo:
        """Return the engine's traits.

        They are remembered for an hour, or until it makes a new socket.
        """
        identity: list[object] = [self.endpoint.url, os.uname().nodename]
        path = self.endpoint.socket_path
        if path and not podman.is_on_demand(path):
            with contextlib.suppress(OSError):
                identity.append(os.stat(path).st_ctime_ns)
        with contextlib.suppress(OSError):
            identity.append(os.readlink("/proc/self/ns/pid"))
        key = f"engine-{self.endpoint.url}"
        known = store.recall_record(key, _RememberedInfo)
        is_fresh = known and abs(time.time() - known.asked_at) < _INFO_LIFETIME_S
        if known and is_fresh and known.identity == identity:
            with contextlib.suppress(TypeError):
                return EngineInfo(*known.info)
        details = self.details()
        security = " ".join(details.get("SecurityOptions") or ())
        info = EngineInfo(
            local=details.get("Name") == os.uname().nodename and bool(self.pid()),
            default_runtime=details.get("DefaultRuntime") or "",
            rootless="name=rootless" in security,
            selinux="name=selinux" in security,
            exports_outlive_containers=details.get("Driver") in ("overlay2", "overlayfs"),
            pushes_as_loaded="io.containerd.snapshotter" in str(details.get("DriverStatus")),
            is_podman=podman.is_podman_info(details),
        )
        store.remember(key, _RememberedInfo(identity, time.time(), list(info)))
        return info

    def pid(self) -> int:
        """Return the engine's PID, or that of the systemd which listens for it.

        It is 0 for a remote engine, and in a container that was lent the socket of one outside it.
        """
        if not self.endpoint.socket_path:
            return 0
        with contextlib.ExitStack() as stack:
            connection = self._connect(stack)
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, _uid, _gid = struct.unpack("3i", peer)
        return int(pid)
