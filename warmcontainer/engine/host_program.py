"""Run one of the host's own programs in a container, so that no image is trusted or pulled."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

from warmcontainer.engine.calls import Calls

IMAGE = "warmcontainer-helper:1"
_EMPTY_TAR = bytes(1024)
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/nix", "/etc/ld.so.cache")


@contextlib.contextmanager
def host_program(
    engine: Calls,
    command: Sequence[str],
    user: str,
    writable: Mapping[str, str],
    network: str = "none",
    labels: Mapping[str, str] | None = None,
) -> Iterator[str]:
    """Start one of the host's programs in an empty image, and yield the container's ID.

    All is read-only there but `writable`, which gives host folders by their target.
    """
    if engine.call("GET", f"/images/{IMAGE}/json") is None:
        repository, tag = IMAGE.split(":")
        query = {"fromSrc": "-", "repo": repository, "tag": tag}
        with engine.request("POST", "/images/create", query, _EMPTY_TAR) as reply:
            reply.body.read()
    mounts = [
        {"Type": "bind", "Source": os.path.realpath(folder), "Target": folder, "ReadOnly": True}
        for folder in dict.fromkeys([*_SYSTEM_FOLDERS, os.path.realpath(sys.base_prefix)])
        if os.path.exists(folder) and folder != "/"
    ]
    mounts += [{"Type": "bind", "Source": s, "Target": target} for target, s in writable.items()]
    request = {
        "Image": IMAGE,
        "Entrypoint": command,
        "User": user,
        "Labels": labels,
        "HostConfig": {
            "Mounts": mounts,
            "NetworkMode": network,
            "UsernsMode": "host",
            "ReadonlyRootfs": True,
            "SecurityOpt": ["label=disable"],
            "AutoRemove": True,
        },
    }
    container = (engine.call("POST", "/containers/create", body=request) or {})["Id"]
    try:
        engine.call("POST", f"/containers/{container}/start")
        yield container
    finally:
        engine.remove_container(container)
