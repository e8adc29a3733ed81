"""Bounds-checked reads, so that no field of a damaged file is ever trusted."""

from collections.abc import Callable
from typing import NamedTuple


class FormatError(ValueError):
    """A file breaks its own format. The text completes "could not read FILE: ..."."""


class Region(NamedTuple):
    """`size` bytes of a file, from `start`. `pread(size, offset)` reads from the whole file."""

    pread: Callable[[int, int], bytes]
    start: int
    size: int

    @classmethod
    def of_bytes(cls, data: bytes) -> "Region":
        return cls(lambda size, offset: data[offset : offset + size], 0, len(data))

    def part(self, offset: int, size: int, what: str) -> "Region":
        """Return a region inside this one. `what` names it in the error if it does not fit."""
        if offset + size > self.size:
            raise FormatError(f"{what} is cut short")
        return Region(self.pread, self.start + offset, size)

    def read(self, offset: int, size: int, what: str) -> bytes:
        """Return bytes of the region. `what` names them in the error if they are not all there."""
        data = self.pread(size, self.start + offset) if offset + size <= self.size else None
        if data is None or len(data) != size:
            raise FormatError(f"{what} is cut short")
        return data
