"""The one reader of text that users bring: config, compose, manifests and logs."""

import codecs
import sys

from warmcontainer.errors import InputError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: str, max_bytes: int) -> bytes:
    """Read a file, or standard input for `-`."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(max_bytes + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}", fix="check the path and its permissions"
        ) from error
    if len(data) > max_bytes:
        raise InputError(
            f"{path} is larger than the limit of {max_bytes >> 20} MiB",
            fix="check that it is the right file, or split it",
        )
    return data


def encoding_of(start: bytes) -> str:
    """Name the codec for a file that begins with `start`."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def decode(data: bytes, path: str) -> str:
    """Return the text with no byte order mark and with plain line ends."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not valid {error.encoding.upper()}",
            fix="save the file as UTF-8",
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
