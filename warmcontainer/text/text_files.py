"""The one reader of text that users bring: config, compose, manifests and logs."""

import io
import json
import sys

from warmcontainer.errors import InputError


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


def read_text(path: str, max_bytes: int) -> str:
    """Read a file, or standard input for `-`, as text with plain line ends."""
    return decode(read_bytes(path, max_bytes), path)


def decode(data: bytes, path: str, errors: str = "strict", newline: str | None = None) -> str:
    """Read UTF-8, UTF-16 or UTF-32. The last two arguments are those of `open`."""
    try:
        return io.TextIOWrapper(
            io.BytesIO(data), json.detect_encoding(data), errors, newline
        ).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not valid {error.encoding.upper()}",
            fix="save the file as UTF-8",
        ) from error
