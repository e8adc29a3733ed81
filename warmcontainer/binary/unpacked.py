"""Read what a compressed file holds, in pieces of a bounded size."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, BinaryIO

import zstandard

_CHUNK_BYTES = 1 << 20
_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError)
_OPENERS: dict[bytes, Any] = {
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(
        file, read_across_frames=True, closefd=False
    ),
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}


def contents(file: BinaryIO) -> Iterator[bytes]:
    """Yield the file's bytes, and then, if it is compressed, as much as can be unpacked of it."""
    magic = file.read(8)
    file.seek(0)
    yield from _chunks(file)
    file.seek(0)
    try:
        if magic.startswith(b"\x78"):
            yield from _inflated(file)
        elif magic.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    yield from _chunks(archive.open(member))
        for start, opener in _OPENERS.items():
            if magic.startswith(start):
                yield from _chunks(opener(file))
    except (*_DAMAGE, zstandard.ZstdError, zipfile.BadZipFile):
        return


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    # Unlike `read`, `read1` hands over what came before a damaged place.
    read = getattr(stream, "read1", stream.read)
    return iter(lambda: read(_CHUNK_BYTES), b"")


def _inflated(file: BinaryIO) -> Iterator[bytes]:
    """Yield what a zlib stream holds."""
    inflater = zlib.decompressobj()
    while not inflater.eof and (packed := inflater.unconsumed_tail or file.read(_CHUNK_BYTES)):
        yield inflater.decompress(packed, _CHUNK_BYTES)
    yield inflater.flush()
