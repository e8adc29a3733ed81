"""Read the tar streams that the engine sends, in one pass and in bounded memory."""

import functools
import os
import posixpath
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, cast

from warmcontainer.binary.region import Region
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.scan.build_inventory import START_BYTES, Survey, is_worth_reading

_IN_MEMORY_BYTES = 16 << 20


class Stream:
    """Chunks as a file that only seeks forward.

    tarfile's own stream mode copies every byte several times, even those that it skips.
    """

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")
        self._position = 0
        self.last_read = b""

    def pieces(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            if not self._rest:
                chunk = next(self._chunks, None)
                if chunk is None:
                    raise tarfile.ReadError("the stream ended early")
                self._rest = memoryview(chunk)
            piece, self._rest = self._rest[:size], self._rest[size:]
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        self.last_read = b"".join(self.pieces(size))
        return self.last_read

    def seek(self, position: int) -> None:
        for _ in self.pieces(position - self._position):
            pass

    def tell(self) -> int:
        return self._position


def members(stream: Stream) -> Iterator[tarfile.TarInfo]:
    """Yield each member with `stream` at the start of its content."""
    with tarfile.TarFile(fileobj=cast(IO[bytes], stream), encoding="utf-8") as archive:
        while member := archive.next():
            # tarfile would otherwise keep a record of every file in the image.
            archive.members.clear()  # type: ignore[attr-defined]
            yield member
    # tarfile takes a damaged header for the end, and half a scan must not be remembered.
    if any(stream.last_read):
        raise tarfile.ReadError("the stream is damaged")


def scan_tar(
    chunks: Iterable[bytes], spool: IO[bytes], on_read: Callable[[int], None]
) -> Inventory:
    """Survey a root filesystem.

    ELF keeps its table of sections last, so a binary is held until its end has arrived: in memory
    if it is small, and otherwise in `spool`.
    """
    survey, stream = Survey(), Stream(_counted(chunks, on_read))
    for member in members(stream):
        path = _absolute(member.name)
        if member.issym():
            survey.add_link(path, member.linkname)
            continue
        survey.add_name(path)
        if member.islnk():
            survey.add_link(path, _absolute(member.linkname))
        elif member.isreg():
            start = stream.read(min(member.size, START_BYTES))
            if is_worth_reading(start):
                survey.add_binary(path, _hold(start, member.size, stream, spool))
    return survey.inventory()


def _absolute(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))


def _counted(chunks: Iterable[bytes], on_read: Callable[[int], None]) -> Iterator[bytes]:
    total = reported = 0
    for chunk in chunks:
        total += len(chunk)
        if total - reported >= 1 << 20:
            on_read(reported := total)
        yield chunk
    on_read(total)


def _hold(start: bytes, size: int, stream: Stream, spool: IO[bytes]) -> Region:
    rest = stream.pieces(size - len(start))
    if size <= _IN_MEMORY_BYTES:
        return Region.of_bytes(b"".join([start, *rest]))
    spool.seek(0)
    spool.write(start)
    spool.writelines(rest)
    spool.flush()
    return Region(functools.partial(os.pread, spool.fileno()), 0, size)
