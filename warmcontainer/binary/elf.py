"""The little of ELF that matters here: where the CUDA code is, and which libraries are needed.

An image holds thousands of ELF files. pyelftools is too slow for that many and allocates whatever
a size field says, so it serves as the tests' reference and this reader does the work.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.binary.region import FormatError, Region

MAGIC = b"\x7fELF"
MAX_SECTIONS = 1 << 18
MAX_TABLE_BYTES = 16 << 20
MAX_DYNAMIC_STRINGS = 1024
MAX_STRING_BYTES = 1 << 16

_LITTLE_ENDIAN_64_BIT = b"\x02\x01"
_HEADER = struct.Struct("<18xH20xQ10xHHH")
_SECTION = struct.Struct("<II16xQQI20x")
_DYNAMIC_TAG = struct.Struct("<qQ")
_EM_CUDA = 190
_SHN_XINDEX = 0xFFFF
_SHT_DYNAMIC, _SHT_NOBITS = 6, 8
_DT_NEEDED, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 14, 15, 29


class Elf(NamedTuple):
    """What matters here of one ELF file."""

    fatbins: tuple[Region, ...] = ()
    relocatable_fatbins: tuple[Region, ...] = ()
    soname: str = ""
    needed: tuple[str, ...] = ()
    search_path: tuple[str, ...] = ()


class _Section(NamedTuple):
    name_offset: int
    type: int
    offset: int
    size: int
    link: int


def is_host_code(start: bytes) -> bool:
    """Return whether a file that begins so is ELF for a CPU that CUDA runs on, and not a lone
    cubin.
    """
    if not start.startswith(MAGIC):
        return False
    if len(start) < _HEADER.size:
        return True  # Cut short, which `read_elf` reports.
    return start[4:6] == _LITTLE_ENDIAN_64_BIT and _HEADER.unpack_from(start)[0] != _EM_CUDA


def read_elf(file: Region) -> Elf:
    """Find a file's CUDA sections and the libraries that it needs. Raises FormatError."""
    sections, names_index = _read_sections(file)
    if not sections:
        return Elf()
    names = _read_table(file, _linked(sections, names_index), "the table of section names")

    def named(name: str) -> tuple[Region, ...]:
        wanted = name.encode() + b"\0"
        return tuple(
            file.part(section.offset, section.size, f"section {name}")
            for section in sections
            # Files of debug symbols list every section but hold none of their bytes.
            if names.startswith(wanted, section.name_offset) and section.type != _SHT_NOBITS
        )

    fatbins, relocatable = named(".nv_fatbin"), named("__nv_relfatbin")
    end = 0
    for start, size in sorted((part.start, part.size) for part in fatbins + relocatable):
        if start < end:
            raise FormatError("its CUDA sections overlap")
        end = start + size

    strings = _read_dynamic_strings(file, sections)
    folders = strings[_DT_RUNPATH] or strings[_DT_RPATH]
    return Elf(
        fatbins,
        relocatable,
        soname="".join(strings[_DT_SONAME][:1]),
        needed=tuple(strings[_DT_NEEDED]),
        search_path=tuple(filter(None, "".join(folders[:1]).split(":"))),
    )


def sections(file: Region) -> Iterator[tuple[bytes, Region]]:
    """Yield each section that has bytes in the file, with its name."""
    found, names_index = _read_sections(file)
    names = _read_table(file, _linked(found, names_index), "the table of section names")
    for section in found:
        if section.type != _SHT_NOBITS:
            name = names[section.name_offset : names.find(b"\0", section.name_offset)]
            yield name, file.part(section.offset, section.size, "a section")


def _read_sections(file: Region) -> tuple[list[_Section], int]:
    """Return the section headers, and the index of the one that holds their names."""
    header = file.read(0, _HEADER.size, "the ELF header")
    _, table_offset, entry_size, count, names_index = _HEADER.unpack(header)
    if table_offset == 0:
        return [], 0
    if entry_size != _SECTION.size:
        raise FormatError(f"its section headers claim to be {entry_size} bytes long")
    if count == 0 or names_index == _SHN_XINDEX:
        # Numbers too large for the ELF header are kept in the first section header.
        first = _Section(*_SECTION.unpack(file.read(table_offset, entry_size, "the section table")))
        count = count or first.size
        names_index = first.link if names_index == _SHN_XINDEX else names_index
    if count > MAX_SECTIONS:
        raise FormatError(f"it claims {count} sections, and the limit is {MAX_SECTIONS}")
    table = file.read(table_offset, count * entry_size, "the section table")
    return list(map(_Section._make, _SECTION.iter_unpack(table))), names_index


def _linked(sections: list[_Section], index: int) -> _Section:
    """Return the section at an index that the file gives, which may be wrong."""
    if index >= len(sections):
        raise FormatError(f"it refers to section {index} of {len(sections)}")
    return sections[index]


def _read_table(file: Region, section: _Section, what: str) -> bytes:
    """Return a section's bytes, unless it claims to be too large."""
    if section.size > MAX_TABLE_BYTES:
        raise FormatError(f"{what} claims to be {section.size} bytes long")
    return file.read(section.offset, section.size, what)


def _read_dynamic_strings(file: Region, sections: list[_Section]) -> dict[int, list[str]]:
    """Return the file's own name, the libraries that it needs and its search path, by tag."""
    found: dict[int, list[str]] = {_DT_NEEDED: [], _DT_SONAME: [], _DT_RPATH: [], _DT_RUNPATH: []}
    dynamic = next((section for section in sections if section.type == _SHT_DYNAMIC), None)
    if dynamic is None:
        return found
    tags = _read_table(file, dynamic, "the dynamic section")
    linked = _linked(sections, dynamic.link)
    # Symbol names can make this table hundreds of megabytes long, so it is never read whole.
    strings = file.part(linked.offset, linked.size, "the table of library names")
    room = MAX_STRING_BYTES
    for tag, value in _DYNAMIC_TAG.iter_unpack(tags[: len(tags) - len(tags) % _DYNAMIC_TAG.size]):
        if tag == 0:
            break
        if tag in found:
            text = _read_string(strings, value)
            found[tag].append(text)
            room -= len(text)
            if room < 0 or len(found[tag]) > MAX_DYNAMIC_STRINGS:
                raise FormatError("its list of needed libraries is too long")
    return found


def _read_string(strings: Region, offset: int) -> str:
    """Return the text at an offset of a string table."""
    for attempt_bytes in (256, MAX_STRING_BYTES):
        size = max(0, min(attempt_bytes, strings.size - offset))
        text, end, _ = strings.read(offset, size, "a library name").partition(b"\0")
        if end:
            return text.decode(errors="surrogateescape")
    raise FormatError("a library name has no end")
