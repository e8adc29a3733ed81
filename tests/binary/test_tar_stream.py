"""Our tar reader and writer, against the standard library's."""

import hashlib
import io
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmcontainer.binary import tar
from warmcontainer.binary.tar import Member, Reader
from warmcontainer.errors import Refused

NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0/"), min_size=1, max_size=150)


def read(data, chunk_bytes=700):
    reader = Reader(data[i : i + chunk_bytes] for i in range(0, len(data), chunk_bytes))
    return [(member, b"".join(reader.content())) for member in reader]


@settings(deadline=None, database=None)
@given(NAMES, st.binary(max_size=1500), st.integers(0, 2**63 - 1), st.integers(0, 2**32 - 1))
def test_what_we_write_is_read_alike_by_tarfile_and_by_us(name, content, mtime_ns, uid):
    member = Member(name, len(content), 0o666, mtime_ns, uid=uid)
    data = tar.header(member) + content + tar.padding(len(content)) + tar.END
    assert read(data) == [(member, content)]
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        (info,) = archive
        assert (info.name, info.uid, archive.extractfile(info).read()) == (name, uid, content)
        assert info.mtime == pytest.approx(mtime_ns / 1e9)


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_are_read_in_each_dialect(dialect):
    info = tarfile.TarInfo(f"{'a' * 90}/{'é' * 45}")
    assert read(info.tobuf(dialect) + tar.END)[0][0].path == info.name


def test_a_size_beyond_ustars_is_kept():
    info = tarfile.TarInfo("large")
    info.size = 9 << 30
    ours = tar.header(Member("large", info.size))
    for data in (ours, info.tobuf(tarfile.GNU_FORMAT)):
        assert next(iter(Reader(iter([data])))).size_bytes == info.size


def test_a_huge_extended_header_is_refused_unread():
    data = tar.header(Member("pax", 4 << 30, kind=b"x"))
    with pytest.raises(Refused, match="header cannot be read"):
        read(data)


@pytest.mark.parametrize("record", [b"0 a=b\n", b"99 path=x\n", b"11 size=-1\n", b"13 mtime=nan\n"])
def test_a_bad_pax_record_is_refused(record):
    extension = tar.header(Member("pax", len(record), kind=b"x")) + record
    with pytest.raises(Refused, match="header cannot be read"):
        read(extension + tar.padding(len(record)) + tar.small_file("a", b""))


@pytest.mark.parametrize("chunks", [1, 5, 50])
def test_the_checksum_covers_what_was_read_when_hashing_falls_behind(chunks):
    class Slow(ThreadPoolExecutor):
        def submit(self, update, chunk):
            return super().submit(lambda: (time.sleep(0.005), update(chunk)))

    first = tar.small_file("first", bytes(n % 251 for n in range(chunks * 1024)))
    data = first + tar.END
    with Slow(1) as pool:
        reader = tar.HashingReader((data[i : i + 1024] for i in range(0, len(data), 1024)), pool)
        next(iter(reader))
        b"".join(reader.content())
        assert reader.sha256() == hashlib.sha256(first).hexdigest()
