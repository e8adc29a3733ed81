"""The parts of the helper that need no container."""

import os
import struct
import time

import pytest

from warmcontainer.helper import (
    checksums,
    codec,
    criu,
    format,
    lookups,
    protocol,
    reseed,
    sandbox,
    versions,
)
from warmcontainer.planner import secrets


def test_a_message_survives_its_line_and_added_fields():
    needs = protocol.Needs(["/a\udcff"], [], False, True, [protocol.Step(["a"], "", 0, "", "", "")])
    sent = protocol.Prove(needs.target("id", 7), needs)
    assert protocol.from_line(protocol.to_line(sent)) == sent
    assert codec.decode(format.Checksum, {"size_bytes": 1, "added": 2}) == format.Checksum(1)


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"format": "2"}', '{"format": 2}', '{"format": 1}', '{"format": 2, "cache": 1}'],
)
def test_a_damaged_record_is_not_taken_for_a_newer_one(tmp_path, text):
    (tmp_path / format.RECORD).write_text(text)
    with pytest.raises(versions.Unreadable, match="damaged"):
        versions.read_record(tmp_path)


def test_a_checksum_covers_every_piece(tmp_path):
    with open(path := tmp_path / "file", "wb") as file:
        file.truncate(130 << 20)
        found = {checksums.of({"a": path})["a"]}
        for offset in (0, (64 << 20) - 1, 64 << 20, (130 << 20) - 1):
            os.pwrite(file.fileno(), b"x", offset)
            found.add(checksums.of({"a": path})["a"])
    assert len(found) == 5


def test_a_patch_that_does_not_apply_fails():
    assert criu.patched(b"a/run/b", b"/run", b"/sys") == b"a/sys/b"
    for pattern, text in ((b"/var", b"/sys"), (b"/run", b"/longer")):
        with pytest.raises(protocol.Failure, match="lacks the text"):
            criu.patched(b"a/run/b", pattern, text)


def test_only_a_generator_of_this_start_is_marked_as_due(tmp_path):
    def generator(reseeded_at, length=0x7FFFFFFF):
        return struct.pack("qqIIqq", 0x7FFFFFFF, length, 3, 65536, reseeded_at, 420)

    now = int(time.time())
    others = generator(12345) + generator(now, length=0x17FFFFFFF)
    (path := tmp_path / "pages-1.img").write_bytes(generator(now) + others)
    reseed.expire_openssl(tmp_path, now)
    assert path.read_bytes() == generator(0) + others


def test_a_dns_answer_is_read_through_its_aliases_and_junk_is_ignored():
    question = b"\x02DB\x03lan\x00" + struct.pack("!HH", 1, 1)
    alias = b"\xc0\x0c" + struct.pack("!HHIH", 5, 1, 60, 3) + b"\x01x\x00"
    address = b"\x01x\x00" + struct.pack("!HHIH", 1, 1, 60, 4) + bytes([10, 0, 0, 7])
    message = struct.pack("!6H", 1, 0x8180, 1, 2, 0, 0) + question + alias + address
    assert lookups.parse_answer(message) == ("db.lan", ["10.0.0.7"])
    assert {lookups.parse_answer(message[:size]) for size in range(len(message))} == {None}


def test_a_changed_default_of_the_engine_is_named():
    before, now = {"Max open files": "1048576 1048576"}, {"Max open files": "1024 524288"}
    assert "'Max open files' is '1024 524288'" in sandbox.first_difference(before, now)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("serve --api-key abc --port 80", "serve --api-key *** --port 80"),
        ("serve --hf-token=abc --max-tokens 9", "serve --hf-token=*** --max-tokens 9"),
        ("sh -c 'HF_TOKEN=abc serve --fast'", "sh -c 'HF_TOKEN=*** serve --fast'"),
        ("serve --db=pg://me:abc@db", "serve --db=pg://me:***@db"),
    ],
)
def test_a_listed_command_shows_no_secret(command, shown):
    assert secrets.masked(command) == shown
