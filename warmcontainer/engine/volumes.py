"""Engine volumes, which stand in for the store's folders when the engine is remote."""

import json
import os
from collections.abc import Iterable

from warmcontainer.engine.client import Engine
from warmcontainer.engine.scratch import idle_container
from warmcontainer.planner.keys import volume_name
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.records import CachePlan, Slot
from warmcontainer.store import driver_cache
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import Store
from warmcontainer.system.small_files import read_json, write_json

LABEL = "io.warmcontainer.cache"
INIT_LABEL = "io.warmcontainer.init"
"""On the volume that holds a snapshot's `init`. Its value is the store."""


def prepare(engine: Engine, cache: CacheFolder, plan: CachePlan, image_id: str) -> bool:
    """Create the plan's volumes, writable by any uid. Returns whether any was there already."""
    filters = json.dumps({"label": [f"{LABEL}={cache.folder_name}"]})
    listed = (engine.call("GET", "/volumes", {"filters": filters}) or {}).get("Volumes") or ()
    existing = {volume["Name"] for volume in listed}
    unready: dict[str, list[Slot]] = {}
    for target, part in plan.mounts.items():
        name = volume_name(cache.name, part)
        if name not in existing:
            cache.forget(part)
            labels = {LABEL: cache.folder_name}
            engine.call("POST", "/volumes/create", body={"Name": name, "Labels": labels})
        cache.describe(part)
        slots = [slot for slot in plan.slots if slot.part == part]
        if read_json(_ready_path(cache, slots)) != [slot.subfolder for slot in slots]:
            unready[f"{name}:{target}"] = slots
    if unready:
        # Creating this container also fills each new volume with what the image has at its path.
        with idle_container(engine, cache.store, image_id, {"Binds": list(unready)}) as container:
            archive = _skeleton(slot for slots in unready.values() for slot in slots)
            engine.call("PUT", f"/containers/{container}/archive", {"path": "/"}, archive)
        for slots in unready.values():
            write_json(_ready_path(cache, slots), [slot.subfolder for slot in slots])
    return any(volume_name(cache.name, part) in existing for part in plan.mounts.values())


def sizes(engine: Engine) -> dict[str, int]:
    """Return the bytes of each volume, by name."""
    listed = (engine.call("GET", "/system/df", {"type": "volume"}, None, 300) or {}).get("Volumes")
    return {v["Name"]: max(0, (v.get("UsageData") or {}).get("Size", 0)) for v in listed or ()}


def of_snapshots(engine: Engine, store: Store) -> list[str]:
    """Name the volumes that hold the init of this store's snapshots."""
    query = {"filters": json.dumps({"label": [f"{INIT_LABEL}={store.root}"]})}
    return [
        row["Name"] for row in (engine.call("GET", "/volumes", query) or {}).get("Volumes") or ()
    ]


def remove(engine: Engine, name: str) -> bool:
    """Remove a volume. Return False if a container, even a stopped one, still has it."""
    with engine.request("DELETE", f"/volumes/{name}", timeout_s=300) as reply:
        return reply.status in (200, 204, 404)


def _ready_path(cache: CacheFolder, slots: list[Slot]) -> str:
    """Return the file that records which folders a volume has been given."""
    return os.path.join(cache.part_path(slots[0].part), "volume-folders.json")


def _skeleton(slots: Iterable[Slot]) -> bytes:
    """Return a tar of the slots' empty folders, open to every uid, and of the driver's index."""
    from warmcontainer.binary import tar

    folders, indexes = [], []
    for slot in slots:
        folders += [slot.mount_target, slot.path]
        if slot.part.scope == Scope.DRIVER:
            folders += [f"{slot.path}/{f[:end]}" for f in driver_cache.FOLDERS for end in (1, 3)]
            path = f"{slot.path[1:]}/{driver_cache.INDEX}"
            indexes.append(tar.small_file(path, driver_cache.index_bytes(), 0o666))
    members = (tar.Member(f"{f[1:]}/", mode=0o777, kind=tar.FOLDER) for f in dict.fromkeys(folders))
    return b"".join([*map(tar.header, members), *indexes, tar.END])
