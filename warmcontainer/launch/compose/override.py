"""Put our override where Compose can read it."""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

from warmcontainer.errors import StoreError
from warmcontainer.planner.keys import digest
from warmcontainer.store.root import Store, write_json
from warmcontainer.system import nameless


def document_of(services: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the override for these services, which declares the volumes that they mount."""
    mounts = (mount for service in services.values() for mount in service.get("volumes", ()))
    names = [mount["source"] for mount in mounts if mount["type"] == "volume"]
    volumes = {name: {"name": name, "external": True} for name in names}
    return {"services": services, "volumes": volumes} if volumes else {"services": services}


def saved(document: Mapping[str, Any]) -> str:
    """Return its path: in the store if possible, since tools read a container's files later."""
    with contextlib.suppress(StoreError, OSError):
        store, key = Store.locate(), f"compose-{digest(document)}"
        write_json(store.open().memo_path(key), document)
        os.utime(store.memo_path(key))
        return store.memo_path(key)
    return in_memory(document)


def in_memory(document: Mapping[str, Any]) -> str:
    """Return the path of a file that lasts as long as this process, also after an `exec`."""
    return nameless.path(json.dumps(document).encode())
