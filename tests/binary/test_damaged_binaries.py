"""Whatever a field says, the result is a named "could not read": no crash, hang or big buffer."""

import struct
import tracemalloc

import lz4.block
import pytest
import zstandard
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.support import cuda_files as files
from warmcontainer.binary import fatbin
from warmcontainer.binary.region import FormatError, Region
from warmcontainer.cuda.compatibility import judge
from warmcontainer.scan.build_inventory import Survey

TEXT = b".version 6.4\n" * 50
PACKED = files.module(
    files.ptx(70, payload=lz4.block.compress(TEXT, store_size=False), flags=0x2000, size=len(TEXT)),
    files.ptx(75, payload=zstandard.compress(TEXT), flags=0x8000, size=len(TEXT)),
)
GOOD = files.library(files.OLD, PACKED, needed=["libc.so.6"], relocatable=[files.NEW])
SECTIONS = struct.unpack_from("<Q", GOOD, 40)[0]
DYNSTR, DYNAMIC, FATBIN, RELFATBIN, NAMES = (SECTIONS + 64 * index for index in range(1, 6))
CONTAINER = GOOD.index(fatbin.MAGIC)
ENTRY = CONTAINER + 16
SIZE_FIELDS = [
    40,
    *(section + at for section in (DYNSTR, DYNAMIC, FATBIN, RELFATBIN, NAMES) for at in (24, 32)),
    CONTAINER + 8,
    ENTRY + 8,
]


def seeded(test):
    return seed(20240)(settings(max_examples=300, deadline=None, database=None)(test))


def patched(data, offset, value, width=8):
    return data[:offset] + value.to_bytes(width, "little") + data[offset + width :]


def examine(data):
    """Do everything that the product does with a file, within a bound on reads and memory."""
    reads = []

    def pread(size, offset):
        reads.append(size)
        assert len(reads) < 1000 and size <= len(data)
        return data[offset : offset + size]

    tracemalloc.start()
    try:
        survey = Survey()
        survey.add_binary("/lib/damaged.so", Region(pread, 0, len(data)))
        inventory = survey.inventory()
        for library in inventory.libraries:
            judge(library, 90)
            for module in library.modules:
                for entry in module.entries:
                    unpack_or_refuse(data[module.offset : module.offset + module.size], entry)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    return inventory


def unpack_or_refuse(container, entry):
    try:
        assert len(fatbin.read_ptx(container, entry)) <= entry.size
    except FormatError as error:
        assert str(error)


def reason(data):
    inventory = examine(data)
    assert inventory.libraries == ()
    ((path, why),) = inventory.unreadable
    assert path == "/lib/damaged.so"
    return why


def test_the_undamaged_file_reads():
    (library,) = examine(GOOD).libraries
    assert [fatbin.read_ptx(PACKED, entry) for entry in library.modules[1].entries] == [TEXT, TEXT]


@seeded
@given(st.integers(4, len(GOOD) - 1))
def test_truncated_anywhere(length):
    assert "cut short" in reason(GOOD[:length])


@seeded
@given(st.sampled_from(SIZE_FIELDS), st.integers(len(GOOD), 2**64 - 1))
def test_an_absurd_size_or_offset(field, value):
    assert reason(patched(GOOD, field, value))


@seeded
@given(st.integers(0, len(files.OLD) + len(PACKED) - 1))
def test_overlapping_sections(shift):
    assert "overlap" in reason(patched(GOOD, RELFATBIN + 24, CONTAINER + shift))


@seeded
@given(st.integers(0, 63))
def test_an_entry_that_overlaps_its_header(header_size):
    assert "overlap" in reason(patched(GOOD, ENTRY + 4, header_size, width=4))


@seeded
@given(st.integers(0, 15))
def test_a_container_that_overlaps_its_header(header_size):
    assert "no fat binary" in reason(patched(GOOD, CONTAINER + 6, header_size, width=2))


@seeded
@given(
    st.lists(
        st.tuples(
            st.integers(4, len(GOOD) - 8),
            st.sampled_from([1, 2, 4, 8]),
            st.integers(0, 2**64 - 1) | st.sampled_from([0, 1, 64, 2**29, 2**63, 2**64 - 1]),
        ),
        min_size=1,
        max_size=6,
    )
)
def test_random_damage_is_read_or_named(changes):
    data = GOOD
    for offset, width, value in changes:
        data = patched(data, offset, value % 256**width, width)
    inventory = examine(data)
    assert len(inventory.libraries) + len(inventory.unreadable) <= 1
    assert all(file.reason for file in inventory.unreadable)


def test_an_absurd_count_of_sections():
    assert "limit" in reason(patched(patched(GOOD, 60, 0, width=2), SECTIONS + 32, 2**40))


def test_an_absurd_size_of_ptx():
    assert "claims" in reason(files.library(files.module(files.ptx(70, megabytes=1 << 20))))


def test_endless_empty_modules():
    with pytest.raises(FormatError, match="more than"):
        fatbin.read_modules([Region.of_bytes(files.module() * (fatbin.MAX_RECORDS + 1))])


def test_a_terabyte_of_padding_is_not_read():
    with pytest.raises(FormatError, match="blank"):
        fatbin.read_modules([Region(lambda size, _: bytes(size), 0, 1 << 40)])


@pytest.mark.parametrize(
    "entry",
    [
        files.ptx(70, payload=zstandard.compress(bytes(64 << 20)), flags=0x8000, size=100),
        files.ptx(70, payload=zstandard.compress(TEXT), flags=0x8000, size=1 << 30),
        files.ptx(70, megabytes=1000),
    ],
    ids=["zstd-longer", "zstd-shorter", "lz4-shorter"],
)
def test_ptx_that_lies_about_its_size(entry):
    container = files.module(entry)
    (library,) = examine(files.library(container)).libraries
    with pytest.raises(FormatError):
        fatbin.read_ptx(container, library.modules[0].entries[0])
