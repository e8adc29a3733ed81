"""Put files into a store without running a container, and see what a store holds."""

import os
from pathlib import Path

from warmcontainer.planner.keys import Part
from warmcontainer.store import origins
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import Store
from warmcontainer.system import tree

MTIME_NS = 1_600_000_000_123_456_789


def part(scope, kind="", **key):
    return Part(scope, tuple(sorted(key.items())), kind)


DRIVER_PART = part("driver", "cuda", driver="580.1.1", arch="sm_90")
TAG_PART = part("tag", tag="1", user="0", arch="sm_90")


def fill(store_path, name, which, files):
    """As `warm` would. Returns the part's data folder."""
    cache = CacheFolder(Store(str(store_path)).open(), name)
    with cache.held():
        cache.prepare(which)
    data = Path(cache.data_path(which))
    for relative, content in files.items():
        (data / relative).parent.mkdir(parents=True, exist_ok=True)
        (data / relative).write_bytes(content)
        os.utime(data / relative, ns=(MTIME_NS, MTIME_NS))
    make_public(cache, which)
    return data


def make_public(cache, which):
    with tree.folder(cache.data_path(which)) as fd:
        origins.write(cache.part_path(which), {f.path: origins.mark_of(f) for f in tree.walk(fd)})


def contents(store_path):
    """Every entry that a container would see: its bytes and mtime, by scope and path."""
    return {
        f"{data.parent.name.partition('-')[0]}/{path.relative_to(data)}": (
            path.read_bytes(),
            path.stat().st_mtime_ns,
        )
        for data in Path(store_path).glob("caches/*/*/data")
        for path in data.rglob("*")
        if path.is_file() and path != data / "index"
    }
