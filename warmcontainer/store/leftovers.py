"""Find what a killed container leaves in a cache, and what would hang or slow every later one."""

import contextlib
import json
import os
import struct
import zlib
from typing import Any, BinaryIO

from warmcontainer.system import tree

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_CHUNK_BYTES, _MAX_JSON_BYTES = 4096, 16 << 20
_MAX_UNPACKED_BYTES = 4 << 30


def torch_extension_locks(fd: int, _since: float) -> list[str]:
    """Torch up to 2.10 waits for ever on the `lock` of a build that was killed."""
    return [f"{name}/lock" for name in os.listdir(fd) if tree.exists(fd, f"{name}/lock")]


def truncated_jax_entries(fd: int, since: float) -> list[str]:
    """JAX writes in place, and never replaces an entry that is cut short."""
    found = []
    with os.scandir(fd) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if (
                    entry.name.endswith("-cache")
                    and entry.stat(follow_symlinks=False).st_ctime > since
                ):
                    with tree.open_file(fd, entry.name) as file:
                        found += [entry.name] if _is_cut_short(file) else []
    return found


def cut_triton_entries(fd: int, since: float) -> list[str]:
    """All the files of each entry that has a broken one. Triton would fail on it for ever."""
    files: dict[str, list[str]] = {}
    broken = set()
    for file in tree.walk(fd):
        entry, _, name = file.path.partition("/")
        if name and "/" not in name:
            files.setdefault(entry, []).append(file.path)
            with contextlib.suppress(OSError):
                if file.status.st_ctime > since and _is_broken(file):
                    broken.add(entry)
    return [path for entry in sorted(broken) for path in files[entry]]


def _is_broken(file: tree.File) -> bool:
    if not file.name.endswith((".json", ".cubin", ".hsaco", ".so")):
        return False
    with tree.open_file(file.folder_fd, file.name) as opened:
        if not file.name.endswith(".json"):
            # ELF keeps its table of sections at the end.
            header = opened.read(64)
            is_elf = header.startswith(b"\x7fELF") and len(header) == 64
            table_at, count = struct.unpack("<40xQ12xH2x", header) if is_elf else (0, 0)
            return not header or table_at + 64 * count > file.status.st_size
        try:
            return json.loads(opened.read(_MAX_JSON_BYTES)) is None
        except (ValueError, RecursionError):
            return file.status.st_size <= _MAX_JSON_BYTES


def _is_cut_short(file: BinaryIO) -> bool:
    """JAX compresses with zstd if it can, else zlib. Other content is not ours to judge."""
    chunk = file.read(_CHUNK_BYTES)
    if _ZSTD_MAGIC.startswith(chunk[:4]):
        import zstandard

        return _ends_early(chunk, file, zstandard.ZstdDecompressor().decompressobj())
    return chunk[:1] == b"\x78" and _ends_early(chunk, file, zlib.decompressobj())


def _ends_early(chunk: bytes, file: BinaryIO, unpacker: Any) -> bool:
    unpacked_bytes = 0
    while chunk and not unpacker.eof and max(unpacked_bytes, file.tell()) < _MAX_UNPACKED_BYTES:
        try:
            unpacked_bytes += len(unpacker.decompress(chunk))
        except Exception:  # Each library has its own error for a damaged stream.
            return True
        chunk = file.read(_CHUNK_BYTES)
    return not chunk and not unpacker.eof


FINDERS = {
    find.__name__: find
    for find in (torch_extension_locks, truncated_jax_entries, cut_triton_entries)
}
