"""`doctor --log`."""

import re

from warmcontainer.doctor.logs import LogReport, read_log
from warmcontainer.errors import InputError
from warmcontainer.text import text_files

MAX_LOG_BYTES = 64 << 20
MAX_LOG_LINES = 1_000_000
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"\x7fELF")


def examine_log(path: str) -> LogReport:
    """Read a log file, or standard input for `-`, and report its silences and known messages."""
    data = text_files.read_bytes(path, MAX_LOG_BYTES)
    if data.startswith(_PACKED):
        raise InputError(
            f"{path} is compressed or binary, not a text log",
            fix="unpack it, as in `zcat FILE | warmcontainer doctor --log -`",
        )
    # Programs print any bytes they like, and the timestamps around them are still good.
    # A log that was rotated in place starts with a hole.
    text = text_files.decode(re.sub(rb"\A\0{4,}", b"", data), path, "replace", "")
    if (text.count("\n") or text.count("\r")) > MAX_LOG_LINES:
        raise InputError(
            f"{path} is longer than the limit of {MAX_LOG_LINES:,} lines",
            fix="give only the start, as in `head -n 10000 FILE | warmcontainer doctor --log -`",
        )
    return read_log(text)
