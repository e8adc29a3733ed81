"""CUDA fat binaries: one container a module, holding that module's code for several GPUs.

NVIDIA does not document the layout. The tests compare this reader with cuobjdump.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from warmcontainer.binary import elf
from warmcontainer.binary.region import FormatError, Region

MAGIC = b"\x50\xed\x55\xba"
PTX, CUBIN = "ptx", "cubin"
MAX_RECORDS = 200_000
MAX_PTX_BYTES = 1 << 30

_CONTAINER = struct.Struct("<4s2xHQ")
_ENTRY = struct.Struct("<H2xIQIIHHI8xQ8xQ")
_KINDS = {1: PTX, 2: CUBIN}
_LZ4, _ZSTD, _EXACT_TARGET, _FAMILY_TARGET = 0x2000, 0x8000, 0x100000, 0x200000
_MAX_PADDING_BYTES = 4 << 20
_MAX_LZ4_RATIO = 255
_MAX_STUB_BYTES = _MAX_HEADER_BYTES = 8192
_STEP_BYTES = 1 << 20


class Entry(NamedTuple):
    """One module's code for one architecture."""

    kind: str
    """`PTX` or `CUBIN`."""
    arch: int
    """90 for sm_90."""
    target: str
    """`a` for this architecture only, `f` for its family, or empty."""
    version: int
    """For PTX its ISA version: 604 for 6.4."""
    offset: int
    """Of the payload, from the start of the container."""
    stored_size: int
    size: int
    """After decompression."""
    compression: str
    """`lz4`, `zstd` or empty."""
    options: str = ""
    """For the compiler of PTX, such as `-maxrregcount=48`."""


class Module(NamedTuple):
    """A whole container. `offset` is in the file, and these bytes are what the driver loads."""

    offset: int
    size: int
    entries: tuple[Entry, ...]
    is_stub: bool = False
    """nvcc adds a module without a single kernel to whatever it links."""


def read_modules(sections: Iterable[Region]) -> tuple[Module, ...]:
    """List the modules that have entries. Only headers and the tiniest cubins are read."""
    modules = []
    records_left = MAX_RECORDS
    for section in sections:
        position = _skip_padding(section, 0)
        while position < section.size:
            header = section.read(position, _CONTAINER.size, "a fat binary header")
            magic, header_size, entries_size = _CONTAINER.unpack(header)
            if magic != MAGIC or header_size < _CONTAINER.size:
                raise FormatError(f"no fat binary starts at byte {section.start + position}")
            container = section.part(position, header_size + entries_size, "a fat binary")
            entries, records_left = _read_entries(container, header_size, records_left - 1)
            if entries:
                is_stub = _is_stub(container, entries)
                modules.append(Module(container.start, container.size, entries, is_stub))
            position = _skip_padding(section, position + container.size)
    return tuple(modules)


def _is_stub(container: Region, entries: tuple[Entry, ...]) -> bool:
    """Return whether a module is a tiny cubin without any kernel."""
    if any(e.kind == PTX or max(e.size, e.stored_size) > _MAX_STUB_BYTES for e in entries):
        return False
    try:
        cubin = _unpack(container, entries[0])
    except FormatError:
        return False
    # Each kernel has a section named .text.KERNEL.
    return cubin.startswith(elf.MAGIC) and b".text." not in cubin


def _skip_padding(section: Region, position: int) -> int:
    """Return the position of the first byte that is not zero."""
    limit, step = position + _MAX_PADDING_BYTES, 64
    while position < section.size:
        block = section.read(position, min(step, section.size - position), "padding")
        rest = block.lstrip(b"\0")
        position += len(block) - len(rest)
        if rest:
            break
        if position > limit:
            raise FormatError("its CUDA section is blank")
        step = min(2 * step, _STEP_BYTES)
    return position


def _read_entries(
    container: Region, position: int, records_left: int
) -> tuple[tuple[Entry, ...], int]:
    """Return a module's entries, and how many more records the file may have."""
    entries = []
    while records_left >= 0 and position < container.size:
        records_left -= 1
        header = container.read(position, _ENTRY.size, "a fat binary entry")
        kind, header_size, padded, packed, options_at, *fields = _ENTRY.unpack(header)
        minor, major, arch, flags, size = fields
        if header_size < _ENTRY.size:
            raise FormatError("a fat binary entry overlaps its own header")
        offset = position + header_size
        position = offset + padded
        if position > container.size:
            raise FormatError("a fat binary entry is cut short")
        if kind not in _KINDS:
            continue
        compression = _first_set(flags, {_LZ4: "lz4", _ZSTD: "zstd"})
        if not compression:
            packed = size = padded
        if packed > padded:
            raise FormatError("a fat binary entry overlaps the next")
        if kind == 1 and size > MAX_PTX_BYTES:
            raise FormatError(f"a module claims {size} bytes of PTX")
        target = _first_set(flags, {_EXACT_TARGET: "a", _FAMILY_TARGET: "f"})
        version = 100 * major + minor
        options = ""
        if kind == 1 and _ENTRY.size <= options_at <= header_size - 8 < _MAX_HEADER_BYTES:
            header = container.read(offset - header_size, header_size, "a fat binary entry")
            start, length = struct.unpack_from("<II", header, options_at)
            options = header[start : start + length].decode("latin-1").strip("\0 ")
        entries.append(
            Entry(_KINDS[kind], arch, target, version, offset, packed, size, compression, options)
        )
    if records_left < 0:
        raise FormatError(f"it has more than {MAX_RECORDS} fat binary entries")
    return tuple(entries), records_left


def _first_set(flags: int, names: dict[int, str]) -> str:
    """Return the name of the first of these bits that is set, or nothing."""
    return next((name for bit, name in names.items() if flags & bit), "")


def read_ptx(container: bytes, entry: Entry) -> bytes:
    """Return the PTX text of `entry`, without the zero bytes that end it. Raises `FormatError`."""
    return _unpack(Region.of_bytes(container), entry).rstrip(b"\0")


def _unpack(container: Region, entry: Entry) -> bytes:
    """Return an entry's code, decompressed."""
    payload = container.read(entry.offset, entry.stored_size, "a module's code")
    if entry.compression == "lz4":
        payload = _unpack_lz4(payload, entry.size)
    elif entry.compression == "zstd":
        payload = _unpack_zstd(payload, entry.size)
    if len(payload) != entry.size:
        raise FormatError("a module's code is not as long as its header says")
    return payload


def _unpack_lz4(payload: bytes, size: int) -> bytes:
    import lz4.block

    # LZ4 allocates the stated size up front, so a size that the payload cannot reach is refused.
    if size > min(MAX_PTX_BYTES, len(payload) * _MAX_LZ4_RATIO):
        raise FormatError(f"{len(payload)} bytes of LZ4 cannot hold {size} bytes")
    try:
        return bytes(lz4.block.decompress(payload, uncompressed_size=size))
    except (lz4.block.LZ4BlockError, ValueError) as error:
        raise FormatError("a module's code is not valid LZ4") from error


def _unpack_zstd(payload: bytes, size: int) -> bytes:
    import zstandard

    text, step = bytearray(), min(size + 1, _STEP_BYTES)
    try:
        with zstandard.ZstdDecompressor().stream_reader(payload) as reader:
            while len(text) <= min(size, MAX_PTX_BYTES) and (part := reader.read(step)):
                text += part
    except zstandard.ZstdError as error:
        raise FormatError("a module's code is not valid zstd") from error
    return bytes(text)
