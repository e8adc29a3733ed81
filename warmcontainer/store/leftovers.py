"""Find what a killed container leaves in a cache, and what would hang or slow every later one."""

import contextlib
import json
import math
import os
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from warmcontainer.system import tree

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_CHUNK_BYTES, _MAX_JSON_BYTES = 4096, 16 << 20
_MAX_UNPACKED_BYTES = 4 << 30
_BINARIES = (".cubin", ".hsaco", ".so")
_NEVER_EMPTY = (".json", ".best_config", "vllm_compile_cache.py")
_HASH_LENGTH = 20
_TEMPORARY = re.compile(r"(^|[._])tmp($|[._])")
_LENGTH_PREFIXED = 2


def torch_extension_locks(fd: int, _since: float) -> list[str]:
    """Return the `lock` file of each build. Torch up to 2.10 waits for ever on a killed build's."""
    return [f"{name}/lock" for name in os.listdir(fd) if tree.exists(fd, f"{name}/lock")]


def truncated_jax_entries(fd: int, since: float) -> list[str]:
    """Return the entries that are cut short. JAX writes in place, and never replaces one."""
    found = []
    with os.scandir(fd) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if (
                    entry.name.endswith("-cache")
                    and entry.stat(follow_symlinks=False).st_ctime > since
                ):
                    with tree.open_file(fd, entry.name) as file:
                        if _is_cut_short(file):
                            found.append(entry.name)
    return found


def cut_triton_entries(fd: int, since: float) -> list[str]:
    """Return all the files of each entry that has a broken one.

    Triton would fail on it for ever.
    """
    found = []
    for folder, files in _changed_folders(fd, since):
        with contextlib.suppress(OSError):
            if folder and "/" not in folder and any(map(_is_broken, files)):
                found += [file.path for file in files]
    return found


def cut_binaries(fd: int, since: float) -> list[str]:
    """Return the libraries that are cut off, with the rest of their entry.

    Inductor links in place, and from then on takes the file's existence for success.
    """
    found = []
    for folder, files in _changed_folders(fd, since):
        cut = [file.path for file in files if _is_cut_binary(file) or _is_wrongly_empty(file)]
        is_one_entry = len(os.path.basename(folder)) >= _HASH_LENGTH
        found += [file.path for file in files] if cut and is_one_entry else cut
    return found


def cut_single_files(fd: int, since: float) -> list[str]:
    """Return the entries that are empty or cut off.

    XLA and PyTorch's jiterator fail on an entry that they cannot parse.
    """
    return [
        file.path
        for _, files in _changed_folders(fd, since)
        for file in files
        if not file.status.st_size or (file.name.endswith(".pb") and _is_cut_protobuf(file))
    ]


def _changed_folders(fd: int, since: float) -> Iterator[tuple[str, list[tree.File]]]:
    """Yield the files of each folder that has gained one. Temporary files are never loaded."""
    if since == math.inf:
        return
    for path, status in tree.folders(fd):
        if status.st_ctime > since and not any(map(_TEMPORARY.search, path.split("/"))):
            with contextlib.suppress(OSError), tree.folder(fd, path) as folder_fd:
                yield path, list(_files_in(folder_fd, path))


def _files_in(fd: int, path: str) -> Iterator[tree.File]:
    """Yield the regular files of one folder, but for temporary ones."""
    with os.scandir(fd) as entries:
        for entry in entries:
            if entry.is_file(follow_symlinks=False) and not _TEMPORARY.search(entry.name):
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    yield tree.File(os.path.join(path, entry.name), status, fd)


def _is_wrongly_empty(file: tree.File) -> bool:
    """Return whether a file that must have content has none."""
    return not file.status.st_size and file.name.endswith(_NEVER_EMPTY)


def _is_cut_binary(file: tree.File) -> bool:
    """Return whether a library or cubin ends before its table of sections does."""
    if not file.name.endswith(_BINARIES):
        return False
    try:
        with tree.open_file(file.folder_fd, file.name) as opened:
            header = opened.read(64)
    except OSError:
        return False
    if not header.startswith(b"\x7fELF"):
        return not any(header[:4])  # The linker writes the header last.
    if len(header) < 64:
        return True
    table_at, count = struct.unpack("<40xQ12xH2x", header)  # The table of sections ends the file.
    return bool(table_at + 64 * count > file.status.st_size)


def _is_cut_protobuf(file: tree.File) -> bool:
    """Return whether a field of the message runs past the end of the file."""
    with contextlib.suppress(OSError), tree.open_file(file.folder_fd, file.name) as opened:
        while opened.tell() < file.status.st_size:
            tag, value = _read_varint(opened), _read_varint(opened)
            if tag is None or value is None:
                return True
            if tag & 7 == _LENGTH_PREFIXED:
                if opened.tell() + value > file.status.st_size:
                    return True
                opened.seek(value, os.SEEK_CUR)
            elif tag & 7:
                return False  # XLA's entries have no such field, so this is not ours to judge.
    return False


def _read_varint(file: BinaryIO) -> int | None:
    """Read one of protobuf's numbers. Return None at the end of the file."""
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            return None
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            break
    return value


def _is_broken(file: tree.File) -> bool:
    """Return whether a file of Triton's is invalid JSON, or a cut-off binary."""
    if not file.name.endswith(".json"):
        return _is_cut_binary(file)
    with tree.open_file(file.folder_fd, file.name) as opened:
        try:
            return json.loads(opened.read(_MAX_JSON_BYTES)) is None
        except (ValueError, RecursionError):
            return file.status.st_size <= _MAX_JSON_BYTES


def _is_cut_short(file: BinaryIO) -> bool:
    """Return whether a JAX entry's zstd or zlib stream ends early.

    Other content is not ours to judge.
    """
    chunk = file.read(_CHUNK_BYTES)
    if _ZSTD_MAGIC.startswith(chunk[:4]):
        import zstandard

        return _ends_early(chunk, file, zstandard.ZstdDecompressor().decompressobj())
    return chunk[:1] == b"\x78" and _ends_early(chunk, file, zlib.decompressobj())


def _ends_early(chunk: bytes, file: BinaryIO, unpacker: Any) -> bool:
    """Return whether the file ends, or is damaged, before its compressed stream does."""
    unpacked_bytes = 0
    while chunk and not unpacker.eof and max(unpacked_bytes, file.tell()) < _MAX_UNPACKED_BYTES:
        try:
            unpacked_bytes += len(unpacker.decompress(chunk))
        except Exception:  # Each library has its own error for a damaged stream.
            return True
        chunk = file.read(_CHUNK_BYTES)
    return not chunk and not unpacker.eof


_FATAL = (cut_triton_entries, cut_binaries, cut_single_files)
FINDERS = {find.__name__: find for find in (torch_extension_locks, truncated_jax_entries, *_FATAL)}
FATAL = {find.__name__ for find in _FATAL}
"""The finders of files that a container would fail on, even while their writer still runs."""
