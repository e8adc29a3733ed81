"""What a workload prints, with the time at which each piece arrived."""

import bisect
import os
from collections.abc import Iterator
from typing import IO

_MAX_LINE_BYTES = 1 << 16
_TAIL_BYTES = 2000


class TimedOutput:
    """One thread appends to it while another reads. The bytes are kept in a file."""

    def __init__(self, file: IO[bytes]) -> None:
        """`file` is unbuffered, and open for appending and reading."""
        self._file = file
        self._ends: list[int] = []
        self._seconds: list[float] = []
        self._taken_bytes = 0

    def append(self, data: bytes, seconds: float) -> None:
        self._file.write(data)
        self._seconds.append(seconds)
        self._ends.append(self._size_bytes + len(data))

    def lines(self) -> Iterator[tuple[float, bytes]]:
        """Yield each line so far, with the seconds from the workload's start to its arrival."""
        position, size_bytes = 0, self._size_bytes
        with open(self._file.name, "rb") as file:
            while line := file.readline(min(_MAX_LINE_BYTES, size_bytes - position)):
                position += len(line)
                yield self._seconds[bisect.bisect_left(self._ends, position)], line

    def take_new_lines(self) -> list[bytes]:
        """Return the lines that have arrived since the last call.

        An unfinished line is returned again, since a server may say no more once it is ready.
        """
        data = os.pread(self._file.fileno(), 1 << 24, self._taken_bytes)
        if b"\n" in data:
            self._taken_bytes += data.rfind(b"\n") + 1
        elif len(data) > _MAX_LINE_BYTES:
            self._taken_bytes += len(data)
        return data.splitlines()

    def tail(self) -> str:
        """Return the end of the output, as text."""
        start = max(0, self._size_bytes - _TAIL_BYTES)
        return os.pread(self._file.fileno(), _TAIL_BYTES, start).decode(errors="replace")

    @property
    def _size_bytes(self) -> int:
        return self._ends[-1] if self._ends else 0
