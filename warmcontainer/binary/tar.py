"""Write and read tar streams in constant memory.

`tarfile` keeps every member, loads an extended header of any size, rounds times to a float, and
alone takes longer over many small files than `tar` takes for the whole job.
"""

import hashlib
import os
import re
import struct
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, NamedTuple

from warmcontainer.errors import Refused

FILE, HARD_LINK, SYMBOLIC_LINK, FOLDER = b"0", b"1", b"2", b"5"
END = bytes(1024)
CHUNK_BYTES = 1 << 20
NS = 10**9
_BLOCK = 512
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s80x155s12x")
_USTAR = b"ustar\x0000"
_PAX, _GNU_NAME, _GNU_LINK = b"x", b"L", b"K"
_MAX_EXTENSION_BYTES = 1 << 16
_MAX_EXTENSIONS = 3
# Without SHA instructions, hashing is as slow as unpacking, and in lockstep each stalls the other.
_HASH_LAG_CHUNKS = 8
_TIME = re.compile(rb"(-?\d{1,11})(?:\.(\d{1,9})\d*)?")


class Unreadable(Refused):
    """The stream itself is broken."""


class Member(NamedTuple):
    """The header of one file in a tar."""

    path: str
    size_bytes: int = 0
    mode: int = 0o644
    mtime_ns: int = 0
    kind: bytes = FILE
    link: str = ""
    uid: int = 0
    gid: int = 0


def header(member: Member) -> bytes:
    """Return a ustar header, after a pax one for whatever ustar cannot say."""
    path, link = os.fsencode(member.path), os.fsencode(member.link)
    size, uid, gid = member.size_bytes, member.uid, member.gid
    seconds, nanoseconds = divmod(max(member.mtime_ns, 0), NS)
    records = b""
    if len(path) > 100:
        records += _record(b"path=" + path)
    if len(link) > 100:
        records += _record(b"linkpath=" + link)
    if nanoseconds or seconds >= 8**11:
        records += _record(b"mtime=%d.%09d" % (seconds, nanoseconds))
    if size >= 8**11:
        records, size = records + _record(b"size=%d" % size), 0
    if max(uid, gid) >= 8**7:
        records, uid, gid = records + _record(b"uid=%d" % uid) + _record(b"gid=%d" % gid), 0, 0
    block = _block(path, member.mode, uid, gid, size, seconds % 8**11, member.kind, link)
    if not records:
        return block
    extension = _block(b"pax", 0o644, 0, 0, len(records), 0, _PAX, b"")
    return b"".join((extension, records, padding(len(records)), block))


def padding(size_bytes: int) -> bytes:
    """Return the zeros that fill a file's last block."""
    return bytes(-size_bytes % _BLOCK)


def small_file(path: str, content: bytes, mode: int = 0o644) -> bytes:
    """Return a whole member: header, content and padding."""
    return header(Member(path, len(content), mode)) + content + padding(len(content))


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def _record(text: bytes) -> bytes:
    """Return one pax record. Its length comes first, and counts its own digits."""
    length = len(text) + 2
    return b"%d %s\n" % (length + len(str(length + len(str(length)))), text)


def _block(
    path: bytes, mode: int, uid: int, gid: int, size: int, seconds: int, kind: bytes, link: bytes
) -> bytes:
    """Return one header block, with its checksum."""
    numbers = (b"%07o" % mode, b"%07o" % uid, b"%07o" % gid, b"%011o" % size, b"%011o" % seconds)
    block = _HEADER.pack(path, *numbers, b" " * 8, kind, link, _USTAR, b"")
    return b"%s%06o\0%s" % (block[:148], _sum(block), block[155:])


def _sum(block: bytes) -> int:
    """Return the sum of a block's bytes.

    Adler-32's low half is the sum of the bytes, and half a block cannot make it wrap.
    """
    return (zlib.adler32(block[:256], 0) & 0xFFFF) + (zlib.adler32(block[256:], 0) & 0xFFFF)


def _number(field: bytes) -> int:
    """Read a header's number, in octal or in GNU's base 256."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(field.strip(b" \0") or b"0", 8)


class Reader:
    """Yields each member; `content` then gives its bytes. Raises Unreadable for a broken stream."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = b""
        self._position = 0
        self._unread_bytes = 0

    def __iter__(self) -> Iterator[Member]:
        while True:
            try:
                member = self._next_member()
            except Refused:
                raise
            except ValueError as error:
                raise Unreadable("is damaged: a header cannot be read") from error
            if member is None:
                return
            self._unread_bytes = member.size_bytes
            yield member
            for _ in self.content():
                pass
            self._take(-member.size_bytes % _BLOCK)

    def content(self) -> Iterator[memoryview]:
        """Yield what is left of the present member's bytes."""
        while self._unread_bytes:
            if self._position == len(self._chunk):
                self._advance()
            piece = memoryview(self._chunk)[self._position : self._position + self._unread_bytes]
            self._position += len(piece)
            self._unread_bytes -= len(piece)
            yield piece

    def _advance(self) -> None:
        """Move on to the next chunk of the stream."""
        self._chunk, self._position = next(self._chunks, b""), 0
        if not self._chunk:
            raise Unreadable("is cut short")

    def read(self, count: int) -> bytes:
        """Return the next bytes of the member's content, or as many as it has."""
        count = min(count, self._unread_bytes)
        rest_bytes, data = self._unread_bytes - count, self._take(count)
        self._unread_bytes = rest_bytes
        return data

    def _take(self, count: int) -> bytes:
        """Return the next bytes of the stream, across chunks."""
        data = self._chunk[self._position : self._position + count]
        self._position += len(data)
        if len(data) == count:
            return data
        self._unread_bytes = count - len(data)
        return b"".join((data, *self.content()))

    def _next_member(self) -> Member | None:
        """Read a header and its extensions. Return None at the end of the archive."""
        extended: dict[bytes, bytes] = {}
        for _ in range(_MAX_EXTENSIONS + 1):
            block = self._take(_BLOCK)
            name, mode, uid, gid, size, mtime, check, kind, link, magic, prefix = _HEADER.unpack(
                block
            )
            total = _sum(block)
            if not total and not extended:
                return None
            if _number(check) != total - sum(check) + 8 * ord(" "):
                raise ValueError
            size_bytes = _number(size)
            if kind not in (_PAX, _GNU_NAME, _GNU_LINK):
                break
            if not 0 <= size_bytes <= _MAX_EXTENSION_BYTES:
                raise ValueError
            text = self._take(size_bytes + -size_bytes % _BLOCK)[:size_bytes]
            if kind == _PAX:
                extended |= _records(text)
            else:
                extended[b"path" if kind == _GNU_NAME else b"linkpath"] = text.rstrip(b"\0")
        else:
            raise ValueError
        path = name.partition(b"\0")[0]
        if prefix[0] and magic == _USTAR:
            path = prefix.partition(b"\0")[0] + b"/" + path
        size_bytes = int(extended.get(b"size", size_bytes))
        if size_bytes < 0:
            raise ValueError
        return Member(
            os.fsdecode(extended.get(b"path", path)),
            size_bytes,
            _number(mode),
            _time_ns(extended[b"mtime"]) if b"mtime" in extended else _number(mtime) * NS,
            FILE if kind == b"\0" else kind,
            os.fsdecode(extended.get(b"linkpath", link).partition(b"\0")[0]),
            int(extended.get(b"uid", _number(uid))),
            int(extended.get(b"gid", _number(gid))),
        )


def _records(text: bytes) -> dict[bytes, bytes]:
    """Return the keys and values of a pax header."""
    records = {}
    while text:
        digits = text[:8].partition(b" ")[0]
        length = int(digits)
        if not len(digits) + 2 < length <= len(text):
            raise ValueError
        key, _, value = text[len(digits) + 1 : length - 1].partition(b"=")
        records[key], text = value, text[length:]
    return records


def _time_ns(text: bytes) -> int:
    """Read a pax time without rounding it."""
    match = _TIME.fullmatch(text)
    if not match:
        raise ValueError
    return int(match[1]) * NS + int((match[2] or b"").ljust(9, b"0"))


class HashingReader(Reader):
    """Also takes the SHA-256 of the stream. `pool` has one thread, which keeps the order."""

    def __init__(self, chunks: Iterator[bytes], pool: ThreadPoolExecutor) -> None:
        super().__init__(chunks)
        self._pool = pool
        self._hash = hashlib.sha256()
        self._hashing: deque[Future[None]] = deque()

    def _advance(self) -> None:
        self._hashing.append(self._pool.submit(self._hash.update, self._chunk))
        if len(self._hashing) > _HASH_LAG_CHUNKS:
            self._hashing.popleft().result()
        super()._advance()

    def sha256(self) -> str:
        """Return the hash of every byte that has been read."""
        while self._hashing:
            self._hashing.popleft().result()
        so_far = self._hash.copy()
        so_far.update(self._chunk[: self._position])
        return so_far.hexdigest()
