"""Remember enough of a secret value to find it in a file, without storing the value.

A fingerprint has the value's length, a keyed hash, and its shape: one bit for each of its first
bytes. The shape finds the few places in a file that are worth hashing. One record holds the
fingerprints of all the values that a container was given.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import NamedTuple

from warmcontainer.errors import StoreError
from warmcontainer.planner.keys import digest
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system.small_files import read_json, write_json

FORMAT_VERSION = 2
LABEL = "io.warmcontainer.secrets"
"""Names a container's record, which is kept for as long as a container has this label."""
_SHAPE_BYTES = 20
_MAX_VALUE_BYTES = 256
"""Of a longer value, the end is enough to know it by."""
_CLOCK_SLACK_S = 0.02  # File times lag the clock by a tick.
# Control bytes get a class of their own, which rules out most of a binary file at once.
_SHAPES = bytes(ord("2" if byte < 32 else "01"[byte.bit_count() % 2]) for byte in range(256))


class Fingerprint(NamedTuple):
    """What is stored of one secret value."""

    hash: str
    length: int
    shape: str
    given_as: str


class Record(NamedTuple):
    """The secrets of the containers that were given the same values."""

    name: str
    fingerprints: list[Fingerprint]
    since: float
    """No file that was changed before this time can have them from those containers."""
    engine: str | None
    """The engine that has those containers. Empty if we cannot see them, None in format 1."""


def folder_of(cache: CacheFolder) -> str:
    return os.path.join(cache.path, "secrets")


def record_name(cache: CacheFolder, values: Iterable[str], engine: str) -> str:
    return digest([engine, sorted(_hash(cache, _encoded(text)) for text in values)])


def record_path(cache: CacheFolder, name: str) -> str:
    return os.path.join(folder_of(cache), name)


def lock_path(cache: CacheFolder, name: str) -> str:
    """Return the lock that a command holds until its container has the record's label."""
    return f"{record_path(cache, name)}.lock"


def remember(cache: CacheFolder, values: Mapping[str, str], engine: str) -> None:
    """Store a record, unless it exists. `values` maps each secret to the name it was given by."""
    path = record_path(cache, record_name(cache, values, engine))
    if read_json(path) is not None:
        return
    rows = []
    for text, name in values.items():
        value = _encoded(text)
        shape = value[:_SHAPE_BYTES].translate(_SHAPES).decode()
        rows.append(Fingerprint(_hash(cache, value), len(value), shape, name))
    since = 0 if os.path.exists(path) else time.time()
    os.makedirs(folder_of(cache), 0o700, exist_ok=True)
    write_json(path, {"format": FORMAT_VERSION, "values": rows, "since": since, "engine": engine})


def names_in(cache: CacheFolder) -> list[str]:
    """Return the name of each of the cache's records."""
    folder = folder_of(cache)
    return [name for name in os.listdir(folder) if "." not in name] if os.path.isdir(folder) else []


def read(cache: CacheFolder, name: str) -> Record | None:
    """Return None if the record is gone. A damaged one is an error, since a secret could leave."""
    path = record_path(cache, name)
    try:
        match read_json(path), os.path.getmtime(path):
            case {"format": 1, "length": int(length), "shape": str(shape), "name": str(given)}, _:
                return Record(name, [Fingerprint(name, length, shape, given)], 0, None)
            case {"format": 2, "values": list(rows), "since": since, "engine": str(engine)}, at:
                # A network filesystem has a clock of its own, and a copy of the store new times.
                since = min(since, at) - _CLOCK_SLACK_S
                return Record(name, [Fingerprint(*row) for row in rows], since, engine)
    except FileNotFoundError:
        return None
    except TypeError:
        pass
    raise damaged(path)


def damaged(path: str) -> StoreError:
    return StoreError(
        f"cannot search the cache for secrets, because {path} is damaged",
        fix="remove the cache with `warmcontainer cache rm`, and warm it afresh",
    )


def set_aside(cache: CacheFolder, record: Record) -> Record:
    """Return the record under a name that no container will get. Call it with its lock held."""
    # The name of a format 1 record is its value's hash, and no container gets it anyway.
    name = os.urandom(8).hex() if record.engine else record.name
    with contextlib.suppress(FileNotFoundError):
        os.rename(record_path(cache, record.name), record_path(cache, name))
    os.unlink(lock_path(cache, record.name))
    return record._replace(name=name)


def find(cache: CacheFolder, fingerprints: Iterable[Fingerprint], chunks: Iterable[bytes]) -> str:
    """Return the name of a value that the stream holds, or nothing."""
    searched, data = [(known.shape.encode(), known) for known in fingerprints], b""
    for chunk in chunks:
        data = data[-_MAX_VALUE_BYTES:] + chunk
        shapes = data.translate(_SHAPES)
        for shape, known in searched:
            start = shapes.find(shape)
            while start >= 0:
                if _hash(cache, data[start : start + known.length]) == known.hash:
                    return known.given_as
                start = shapes.find(shape, start + 1)
    return ""


def _encoded(text: str) -> bytes:
    return os.fsencode(text)[-_MAX_VALUE_BYTES:]


def _hash(cache: CacheFolder, value: bytes) -> str:
    """Return a hash of the value that differs from cache to cache."""
    return blake2b(value, digest_size=16, key=cache.folder_name.encode()[-64:]).hexdigest()
