"""A cache as one compressed stream. docs/transfer-formats.md has the format."""

import contextlib
import hashlib
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import zstandard

from warmcontainer.binary import tar
from warmcontainer.binary.tar import CHUNK_BYTES, FILE, HashingReader, Member
from warmcontainer.errors import Refused
from warmcontainer.transfer.manifest import MAX_MANIFEST_BYTES, Manifest
from warmcontainer.transfer.read_cache import Outgoing
from warmcontainer.transfer.unpack import Incoming, check_member

LEVEL = 3
# Each thread holds some 25 MB of input and output.
THREADS = min(4, os.cpu_count() or 1)
_MANIFEST = "manifest.json"
_CHECKSUM_BYTES = 65
_MAX_WINDOW_BYTES = 1 << 27
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def write(output: BinaryIO, manifest: Manifest, outgoing: Outgoing) -> None:
    """Write the manifest, then each part's files and checksum, as one zstd stream."""
    compressor = zstandard.ZstdCompressor(LEVEL, threads=THREADS, write_checksum=True)
    # Not a context manager: after a failure the frame must stay unfinished.
    writer = compressor.stream_writer(output, write_size=CHUNK_BYTES, closefd=False)
    checksum, pending = hashlib.sha256(), bytearray()

    def put(data: bytes, *, flush: bool = False) -> None:
        pending.extend(data)
        if flush or len(pending) >= CHUNK_BYTES:
            checksum.update(pending)
            writer.write(pending)
            pending.clear()

    put(tar.small_file(_MANIFEST, manifest.to_text().encode()))
    for number, part in enumerate(manifest.parts):
        for member, content in outgoing.files(part):
            put(tar.header(Member(f"{number}/{member.path}", *member[1:])))
            for chunk in content:
                put(chunk)
            put(tar.padding(member.size_bytes))
        put(tar.header(Member(f"{number}.sha256", _CHECKSUM_BYTES)), flush=True)
        put(f"{checksum.hexdigest()}\n".encode() + tar.padding(_CHECKSUM_BYTES))
    put(tar.END, flush=True)
    writer.flush(zstandard.FLUSH_FRAME)
    output.flush()


def read(fd: int, incoming: Incoming) -> Manifest:
    """Unpack and check the whole archive. Raises Refused."""
    with ThreadPoolExecutor(1) as pool, contextlib.closing(_Unpacker(fd)) as unpacker:
        chunks = iter(unpacker)
        reader = HashingReader(chunks, pool)
        members = iter(reader)
        first = next(members, Member(""))
        if first.path != _MANIFEST or first.kind != FILE or first.size_bytes > MAX_MANIFEST_BYTES:
            raise Refused("is not a cache archive: it does not begin with a manifest")
        manifest = Manifest.from_text(b"".join(reader.content()))
        for number, part in enumerate(manifest.parts):
            prefix = f"{number}/"
            for member in members:
                check_member(member)
                if not member.path.startswith(prefix):
                    _check_sum(reader, member, number)
                    break
                incoming.add(part, member.path[len(prefix) :], member, reader.content())
            else:
                raise Refused("is cut short")
        for member in members:
            check_member(member)
            raise _unlisted(member)
        # Only padding is left, but zstd checks its frame at the very end.
        if any(count > 1 for count, _ in enumerate(chunks)):
            raise Refused("is damaged: it goes on after its end")
    return manifest


def _check_sum(reader: HashingReader, member: Member, number: int) -> None:
    """Raise Refused unless the member is the checksum of all that came before it."""
    if member.path != f"{number}.sha256" or member.size_bytes != _CHECKSUM_BYTES:
        raise _unlisted(member)
    if f"{reader.sha256()}\n".encode() != b"".join(reader.content()):
        raise Refused("is damaged: a checksum does not match")


def _unlisted(member: Member) -> Refused:
    """Return the refusal of a file that belongs to no part."""
    return Refused(f"holds a file that its manifest does not account for: {member.path[:200]}")


class _Unpacker:
    """Decompresses a little ahead of its reader, on another core."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._head = b""
        self._closed = False
        self._ready: queue.Queue[bytes | Exception] = queue.Queue(maxsize=4)
        # A daemon, because a pipe may never give it the bytes that it waits for.
        self._thread = threading.Thread(target=self._unpack, daemon=True)
        self._thread.start()

    def read(self, size_bytes: int) -> bytes:
        """Return more compressed bytes. zstd calls this, and asks for no more once its frame is
        complete.
        """
        data = os.read(self._fd, size_bytes)
        self._head += data[: len(_ZSTD_MAGIC) - len(self._head)]
        if not _ZSTD_MAGIC.startswith(self._head):
            raise Refused("is not a cache archive")
        if not data:
            raise Refused("is cut short" if self._head else "is empty")
        return data

    def _unpack(self) -> None:
        """Decompress into the queue, ending with an empty chunk or an error."""
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)
        last: bytes | Exception = b""
        try:
            for chunk in decompressor.read_to_iter(self, CHUNK_BYTES, CHUNK_BYTES):  # type: ignore[arg-type]
                self._ready.put(chunk)
                if self._closed:
                    return
        except zstandard.ZstdError as error:
            last = Refused(f"is damaged: {error}")
        except Exception as error:
            last = error
        self._ready.put(last)

    def __iter__(self) -> Iterator[bytes]:
        while chunk := self._ready.get():
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
        self._thread.join(0.5)
