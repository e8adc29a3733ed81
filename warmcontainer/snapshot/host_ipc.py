"""`--ipc=host`. Most lines have it for a large /dev/shm, so a snapshot gets one of its own."""

import os
import shutil
from collections.abc import Iterable
from typing import Any

from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.system.resources import read_text
from warmcontainer.text.units import format_size


def is_asked_for(request: CreateRequest) -> bool:
    return request.host.get("IpcMode") == "host"


def in_its_place() -> dict[str, Any]:
    """Return the fields of a HostConfig for a private /dev/shm as large as the host's."""
    return {"IpcMode": "private", "ShmSize": shutil.disk_usage("/dev/shm").total}


def note() -> str:
    size = format_size(in_its_place()["ShmSize"])
    return f"in place of --ipc=host it gets a /dev/shm of {size}, which no other container sees"


def first_shared(objects: Iterable[str]) -> str:
    """Say which of the objects that a program has asked for the host has, or return nothing."""
    for name in objects:
        kind, _, key = name.partition(":")
        if name.startswith("/") and os.path.lexists(name):
            return f"it shares {name} with the host, by --ipc=host"
        if not name.startswith("/"):
            rows = read_text(f"/proc/sysvipc/{kind}").splitlines()
            if any(row.split()[:1] == [key] for row in rows):
                return (
                    f"it shares the System V object of the key {key} with the host, by --ipc=host"
                )
    return ""
