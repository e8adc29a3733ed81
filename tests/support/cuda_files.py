"""CUDA libraries written byte by byte, for shapes that today's nvcc cannot or will not build."""

import struct

from warmcontainer.binary.region import Region
from warmcontainer.scan.build_inventory import Survey


def entry(kind, arch, payload=b"code" * 4, *, version=(6, 4), flags=0, size=0):
    """`kind` is 1 for PTX and 2 for a cubin. `size` is that of a compressed payload unpacked."""
    padded = payload + bytes(-len(payload) % 8)
    fields = (kind, 64, len(padded), len(payload), version[1], version[0], arch, flags, size)
    return struct.pack("<H2xIQI4xHHI8xQ8xQ", *fields) + padded


def ptx(arch, megabytes=0, **options):
    """With `megabytes`, an entry that only claims to unpack to that much."""
    if megabytes:
        options.update(flags=0x2000, size=megabytes << 20)
    return entry(1, arch, **options)


def cubin(arch, **options):
    return entry(2, arch, **options)


def module(*entries):
    body = b"".join(entries)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def library(*modules, needed=(), soname="", runpath="", relocatable=(), filler=0, note=b""):
    """An ELF file with just the sections that a scan reads, after `filler` zero bytes."""
    strings, tags = b"\0", b""
    for tag, text in [*((1, name) for name in needed), (14, soname), (29, runpath)]:
        if text:
            tags += struct.pack("<qQ", tag, len(strings))
            strings += text.encode() + b"\0"
    sections = [
        (".dynstr", 3, strings),
        (".dynamic", 6, tags + bytes(16)),
        (".nv_fatbin", 1, b"".join(modules)),
        ("__nv_relfatbin", 1, b"".join(relocatable)),
        *[(".note.cuda.fwd_compatibility", 7, note)] * bool(note),
    ]
    names = b"\0" + b"".join(name.encode() + b"\0" for name, _, _ in sections) + b".shstrtab\0"
    body, table = bytes(filler), bytes(64)
    for name, kind, data in [*sections, (".shstrtab", 3, names)]:
        fields = (names.index(name.encode()), kind, 64 + len(body), len(data), 1)
        table += struct.pack("<II16xQQI20x", *fields)
        body += data
    count = len(sections) + 2
    header = struct.pack("<HHI16xQ4xH4xHHH", 3, 62, 1, 64 + len(body), 64, 64, count, count - 1)
    return b"\x7fELF\x02\x01\x01" + bytes(9) + header + body + table


def surveyed(files):
    """The inventory of `files`: each path holds bytes, or text for the target of a link."""
    survey = Survey()
    for path, content in files.items():
        if isinstance(content, str):
            survey.add_link(path, content)
        else:
            survey.add_name(path)
            if content:
                survey.add_binary(path, Region.of_bytes(content))
    return survey.inventory()


OLD = module(cubin(35), cubin(60), cubin(70), ptx(70))
"""Like CUDA 10's own: native up to Volta, and compiled on anything newer."""
NEW = module(cubin(70), cubin(80), cubin(90), ptx(90, version=(8, 0)))
NO_PTX = module(cubin(35), cubin(60), cubin(70))
