"""Remember enough of a secret value to find it in a file, without storing the value.

A fingerprint has the value's length, a keyed hash, and its shape: one bit for each of its first
bytes. The shape finds the few places in a file that are worth hashing.
"""

import os
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import NamedTuple

from warmcontainer.errors import StoreError
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import read_json, write_json

FORMAT_VERSION = 1
_SHAPE_BYTES = 20
_MAX_VALUE_BYTES = 256
"""Of a longer value, the end is enough to know it by."""
# Control bytes get a class of their own, which rules out most of a binary file at once.
_SHAPES = bytes(ord("2" if byte < 32 else "01"[byte.bit_count() % 2]) for byte in range(256))


class Fingerprint(NamedTuple):
    """What is stored of one secret value."""

    hash: str
    length: int
    shape: bytes
    given_as: str


def folder_of(cache: CacheFolder) -> str:
    """Return the folder of a cache's fingerprints."""
    return os.path.join(cache.path, "secrets")


def remember(cache: CacheFolder, values: Mapping[str, str]) -> None:
    """Store a fingerprint of each value.

    `values` maps each secret to the name that it was given by.
    """
    for text, name in values.items():
        value = os.fsencode(text)[-_MAX_VALUE_BYTES:]
        shape = value[:_SHAPE_BYTES].translate(_SHAPES).decode()
        record = {"format": FORMAT_VERSION, "length": len(value), "shape": shape, "name": name}
        os.makedirs(folder_of(cache), 0o700, exist_ok=True)
        write_json(os.path.join(folder_of(cache), _hash(cache, value)), record)


class Finder:
    """Searches for every value that the containers of one cache were given."""

    def __init__(self, cache: CacheFolder) -> None:
        self._cache = cache
        folder = folder_of(cache)
        names = os.listdir(folder) if os.path.isdir(folder) else []
        self.fingerprints = [self._read(name) for name in names if not name.endswith(".tmp")]

    def _read(self, name: str) -> Fingerprint:
        """Read one fingerprint. A damaged one is an error, since its secret could then leave."""
        path = os.path.join(folder_of(self._cache), name)
        match read_json(path):
            case {"format": 1, "length": int(length), "shape": str(shape), "name": str(given_as)}:
                return Fingerprint(name, length, shape.encode(), given_as)
        raise StoreError(
            f"cannot search the cache for secrets, because {path} is damaged",
            fix="remove the cache with `warmcontainer cache rm`, and warm it afresh",
        )

    def find(self, chunks: Iterable[bytes]) -> str:
        """Return the name of a value that the stream holds, or nothing."""
        data = b""
        for chunk in chunks:
            data = data[-_MAX_VALUE_BYTES:] + chunk
            shapes = data.translate(_SHAPES)
            for known in self.fingerprints:
                start = shapes.find(known.shape)
                while start >= 0:
                    if _hash(self._cache, data[start : start + known.length]) == known.hash:
                        return known.given_as
                    start = shapes.find(known.shape, start + 1)
        return ""


def _hash(cache: CacheFolder, value: bytes) -> str:
    """Return a hash of the value that differs from cache to cache."""
    return blake2b(value, digest_size=16, key=cache.folder_name.encode()[-64:]).hexdigest()
