"""Read and write the few of CRIU's images that we change.

`pagemap-PID.img` lists runs of pages, whose bytes follow one another in `pages-ID.img`, and
`mm-PID.img` lists the mappings. `core-TID.img` has a thread's state. An image is 8 bytes of magic,
then protobuf messages, each after its length.

CRIU's own `pycriu` is not used, since a user's helper image need not have it. It also took 0.44 s
for 20,000 runs of pages against our 0.20 s, after 0.26 s to import.
"""

import functools
import re
import struct
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

PAGE_BYTES = 4096
_MAGIC_BYTES = 8
_PAGES_ID = 1
_ADDRESS, _OLD_COUNT, _FLAGS, _COUNT = 1, 2, 4, 5
_PRESENT, _LAZY = 4, 2
_MAPPINGS, _START, _ADVICE = 14, 1, 9
_THREAD, _CREDENTIALS, _PROFILE = 5, 10, 15
_VARINT = re.compile(rb"[\x80-\xff]{0,9}[\x00-\x7f]")
_HAS_LENGTH = 2


class Run(NamedTuple):
    """Pages that follow one another in the process's memory."""

    address: int
    size_bytes: int
    flags: int


class Pagemap(NamedTuple):
    """One process's pages."""

    path: Path
    magic: bytes
    pages_id: int
    runs: list[Run]

    @property
    def pages_path(self) -> Path:
        return self.path.with_name(f"pages-{self.pages_id}.img")

    def write(self) -> None:
        messages = [{_PAGES_ID: self.pages_id}]
        for run in self.runs:
            count = run.size_bytes // PAGE_BYTES
            messages.append(
                {_ADDRESS: run.address, _OLD_COUNT: count, _FLAGS: run.flags, _COUNT: count}
            )
        self.path.write_bytes(self.magic + b"".join(_framed(_encode(m)) for m in messages))


def read_pagemap(path: Path) -> Pagemap | None:
    """Return a pagemap, or None if it holds anything that CRIU 4.2 does not write."""
    data = path.read_bytes()
    head, *entries = _decode(data[_MAGIC_BYTES:])
    if set(head) != {_PAGES_ID}:
        return None
    runs = []
    for entry in entries:
        if set(entry) != {_ADDRESS, _OLD_COUNT, _FLAGS, _COUNT}:
            return None
        if entry[_FLAGS] & ~_LAZY != _PRESENT:
            return None
        runs.append(Run(entry[_ADDRESS], entry[_COUNT] * PAGE_BYTES, entry[_FLAGS]))
    found = Pagemap(path, data[:_MAGIC_BYTES], head[_PAGES_ID], runs)
    is_plain = found.pages_path.stat().st_size == sum(run.size_bytes for run in runs)
    return found if is_plain else None


def add_advice(path: Path, starts: Collection[int], advice: int) -> None:
    """Have CRIU call `madvise` on the mappings of an `mm` image that begin at these addresses."""

    def advised(message: bytes) -> bytes:
        mapping = _numbers_by_field(message)
        if mapping[_START] not in starts:
            return message
        return _encode(mapping | {_ADVICE: mapping.get(_ADVICE, 0) | 1 << advice})

    path.write_bytes(_changed_image(path.read_bytes(), _MAPPINGS, advised))


def with_profile(core: bytes, profile: str) -> bytes:
    """Return a `core` image whose thread has an AppArmor profile."""
    field = _varint(_PROFILE << 3 | _HAS_LENGTH) + _varint(len(profile)) + profile.encode("ascii")
    return _changed_image(
        core, _THREAD, lambda thread: _changed(thread, _CREDENTIALS, lambda old: old + field)
    )


def _changed_image(image: bytes, field: int, change: Callable[[bytes], bytes]) -> bytes:
    """Return an image of one message, with that changed as by `_changed`."""
    return image[:_MAGIC_BYTES] + _framed(_changed(image[_MAGIC_BYTES + 4 :], field, change))


def _changed(message: bytes, field: int, change: Callable[[bytes], bytes]) -> bytes:
    """Return a message in which `change` has been applied to each value of one field."""
    changed = bytearray()
    for key, value in _fields(message):
        value = change(value) if key >> 3 == field else value
        length = _varint(len(value)) if key & 7 == _HAS_LENGTH else b""
        changed += _varint(key) + length + value
    return bytes(changed)


def numbers_in(data: bytes) -> list[int]:
    """Return each varint in protobuf data, keys too. Text and raw bytes add meaningless ones."""
    return list(map(_number, _VARINT.findall(data)))


@functools.cache
def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))


def _decode(data: bytes) -> list[dict[int, int]]:
    messages, position = [], 0
    while position < len(data):
        (length,) = struct.unpack_from("<I", data, position)
        position += 4 + length
        messages.append(_numbers_by_field(data[position - length : position]))
    return messages


def _numbers_by_field(message: bytes) -> dict[int, int]:
    """Read a message of numbers. A field that is no number comes out as -1."""
    numbers = numbers_in(message)
    fields = [-1 if key & 7 else key >> 3 for key in numbers[::2]]
    return dict(zip(fields, numbers[1::2], strict=False))


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the key and the encoded value of each field, which is a number or another message."""
    position = 0
    while (key := _VARINT.match(message, position)) and (head := _VARINT.match(message, key.end())):
        value, position = head[0], head.end()
        if _number(key[0]) & 7 == _HAS_LENGTH:
            position += _number(value)
            value = message[head.end() : position]
        yield _number(key[0]), value


def _encode(message: dict[int, int]) -> bytes:
    return b"".join(_varint(field << 3) + _varint(value) for field, value in message.items())


def _framed(message: bytes) -> bytes:
    return struct.pack("<I", len(message)) + message


def _varint(number: int) -> bytes:
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])
