"""The CUDA driver's cache folder.

Little of the driver's behaviour is documented. This was seen with driver 580 on H100 and H200 GPUs,
and `make test-gpu` checks the main points. If a driver stores nothing for a module, `warm` reports
that, and the mount still works as a plain cache.

- It creates folders with mode 0700, which shuts out other uids. So warmcontainer creates all 256
  beforehand, open to all, below a private parent.
- It ignores a cache whose `index` it cannot write, and deletes every entry if `index` is missing or
  empty. So warmcontainer checks it before each run, and rebuilds it from the entries.
- It finds entries that `index` does not list, even ones added while it runs. So warmcontainer
  merges by adding files.
- It waits only briefly for a lock on `index`, then compiles. So warmcontainer never locks it, and
  gives each worker its own folder.
- It changes nothing on a hit. So warmcontainer keeps its own record of use.
- It fails at once on a miss with `CUDA_DISABLE_PTX_JIT=1`. So warmcontainer uses that for `verify`
  and `--warm-strict`.
- It then lets `cuLibraryLoadData` succeed, with no kernels. So warmcontainer looks a module up with
  `cuModuleLoadData`, or counts its kernels.

`index` is little-endian: u32 0x41, u32 count, u64 total bytes, then for each entry its u64 name and
its u64 size less 28. An entry is u32 0x41, u64 key length, u64 cubin length, the cubin's u64 FNV-1a
hash, the key (compiler build time, `HOST64`, the target, the PTX, a zero byte, options) and the
cubin. Its name is the key's FNV-1a hash.
"""

import contextlib
import hashlib
import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from warmcontainer.system import tree

INDEX = "index"
FOLDERS = tuple(f"{high:x}/{low:x}" for high in range(16) for low in range(16))
ENTRY_PATH = re.compile(r"[0-9a-f]/[0-9a-f]/[0-9a-f]{1,14}")
_MAGIC = 0x41
_INDEX_HEADER = struct.Struct("<IIQ")
ENTRY_HEADER = struct.Struct("<IQQQ")
_MAX_KEY_BYTES = 1 << 30


class EntryHeader(NamedTuple):
    """The start of an entry's file. The key and the cubin follow it."""

    magic: int
    key_bytes: int
    cubin_bytes: int
    checksum: int

    @classmethod
    def read(cls, file: BinaryIO) -> "EntryHeader | None":
        """Return None for a file that is too short, or has a layout that we do not know."""
        data = file.read(ENTRY_HEADER.size)
        header = cls(*ENTRY_HEADER.unpack(data)) if len(data) == ENTRY_HEADER.size else None
        return header if header and header.magic == _MAGIC else None

    @property
    def file_bytes(self) -> int:
        """The size of the whole entry."""
        return ENTRY_HEADER.size + self.key_bytes + self.cubin_bytes


def index_bytes(entries: Iterable[tuple[str, int]] = ()) -> bytes:
    """Return an index for entries given as (path, file size), the first to be evicted first."""
    rows = [
        (int(path[0] + path[2] + path[4:].zfill(14), 16), size_bytes - ENTRY_HEADER.size)
        for path, size_bytes in entries
        if ENTRY_PATH.fullmatch(path) and size_bytes > ENTRY_HEADER.size
    ]
    total_bytes = min(sum(size_bytes for _, size_bytes in rows), 2**64 - 1)
    header = _INDEX_HEADER.pack(_MAGIC, len(rows), total_bytes)
    return header + b"".join(struct.pack("<QQ", *row) for row in rows)


def entries(fd: int) -> Iterator[tree.File]:
    """Yield the entries of the driver cache that is open at `fd`."""
    return (file for file in tree.walk(fd) if ENTRY_PATH.fullmatch(file.path))


def index_status(fd: int) -> os.stat_result | None:
    """Return the index's status, or None if it would make the driver ignore or wipe the cache."""
    try:
        status = os.lstat(INDEX, dir_fd=fd)
    except FileNotFoundError:
        return None
    usable = stat.S_ISREG(status.st_mode) and status.st_mode & 0o666 == 0o666
    return status if usable and status.st_size >= _INDEX_HEADER.size else None


def lists_entries(fd: int) -> bool:
    """Return whether the index is usable and names any entry."""
    status = index_status(fd)
    return bool(status and status.st_size > _INDEX_HEADER.size)


def prepare(fd: int, workspace: str) -> None:
    """Make the folder usable by every uid. `workspace` is private and on the same filesystem."""
    if index_status(fd):
        return
    # The driver would create these with mode 0700, and shut out every other uid.
    for path in FOLDERS:
        with tree.folder(fd, path, create=True):
            pass
    rebuild_index(fd, workspace)


def rebuild_index(fd: int, workspace: str) -> None:
    """List every entry, so that all count towards the driver's size limit."""
    found = sorted(entries(fd), key=lambda file: file.status.st_mtime_ns)
    temporary = os.path.join(workspace, f"index.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "wb") as file:
            os.fchmod(file.fileno(), 0o666)
            file.write(index_bytes((entry.path, entry.status.st_size) for entry in found))
        try:
            tree.move_in(temporary, fd, INDEX)
        except IsADirectoryError:
            os.rename(INDEX, f"not-an-index-{os.urandom(4).hex()}", src_dir_fd=fd, dst_dir_fd=fd)
            tree.move_in(temporary, fd, INDEX)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def is_cut_short(entry: tree.File) -> bool:
    """Return whether an entry is shorter than its header says. One of an unknown layout is not."""
    with contextlib.suppress(OSError), tree.open_file(entry.folder_fd, entry.name) as file:
        header = EntryHeader.read(file)
        return header is not None and entry.status.st_size < header.file_bytes
    return False


class Source(NamedTuple):
    """What one compilation starts from."""

    arch: int
    ptx: bytes
    options: bytes = b""

    @property
    def id(self) -> str:
        """A name that is the same for a library's module and for its entry.

        Options follow a `+`.
        """
        name = f"sm_{self.arch}-{hashlib.sha256(self.ptx.strip()).hexdigest()[:32]}"
        options = b"".join(self.options.strip(b"\0").split())
        return f"{name}+{hashlib.sha256(options).hexdigest()[:8]}" if options else name


def read_source(entry: tree.File) -> Source | None:
    """Return what an entry was made from.

    None for an entry that is cut short, or laid out in a way that we do not know.
    """
    try:
        with tree.open_file(entry.folder_fd, entry.name) as file:
            header = EntryHeader.read(file)
            if header is None or header.file_bytes != entry.status.st_size:
                return None
            # The second limit keeps a sparse file from costing more memory than disk.
            if header.key_bytes > min(_MAX_KEY_BYTES, 50 * entry.disk_bytes):
                return None
            key = file.read(header.key_bytes)
    except OSError:
        return None
    target = re.search(rb"HOST64sm_(\d{2,3})[af]?", key[:256])
    return Source(int(target[1]), *key[target.end() :].split(b"\0", 1)) if target else None
