"""Read and write small files of ours, so that no reader sees half of one."""

import contextlib
import json
import os
from typing import Any


def write_atomically(path: str, data: bytes, mode: int = 0o600) -> None:
    """Replace a file in one step. By default only its owner can read it."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def read_json(path: str) -> Any:
    """Return a file's JSON, or None if it is missing or damaged.

    Every record here can be made again.
    """
    try:
        with open(path, "rb") as file:
            return json.loads(file.read())
    except (OSError, ValueError, RecursionError):
        return None


def write_json(path: str, value: Any) -> None:
    """Write a value unless the file has it already, so that its time shows real changes."""
    text = json.dumps(value, sort_keys=True)
    if read_json(path) != json.loads(text):
        write_atomically(path, text.encode())
