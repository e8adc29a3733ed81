"""Write timed events to the file that WARMCONTAINER_DEBUG names, one JSON object a line.

Every process of ours appends to the same file. This does not use `logging`, whose import would
add 14 ms to each start, and without the variable it imports and writes nothing.
"""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False  # `replay` imports this file.
if TYPE_CHECKING:
    from collections.abc import Iterable

VARIABLE = "WARMCONTAINER_DEBUG"
_MIN_HIDDEN_LENGTH = 4

if os.environ.get(VARIABLE):
    # Background processes inherit the variable, and have another working folder.
    os.environ[VARIABLE] = os.path.abspath(os.environ[VARIABLE])
_hidden: set[str] = set()


def is_on() -> bool:
    return bool(os.environ.get(VARIABLE))


def hide(values: Iterable[str | None]) -> None:
    """Keep these values of the user's out of later events, such as a reason that quotes one."""
    if is_on():
        _hidden.update(value for value in values if value and len(value) >= _MIN_HIDDEN_LENGTH)


def event(name: str, **fields: object) -> None:
    """Append one event. A file that cannot be written never fails the command."""
    if not is_on():
        return
    import contextlib
    import json

    record = {"time": round(time.time(), 4), "pid": os.getpid(), "event": name}
    line = json.dumps(record | {key: _cleaned(value) for key, value in fields.items()})
    with contextlib.suppress(OSError):
        fd = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with open(fd, "wb", buffering=0) as file:
            file.write(f"{line}\n".encode())


def failure(error: BaseException) -> None:
    """Append the traceback of an error that the user sees as one line, or not at all."""
    if is_on():
        import traceback

        event("failure", traceback="".join(traceback.format_exception(error)))


def _cleaned(value: object) -> object:
    """Return a value as JSON can hold it, with the user's hidden values replaced."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {str(_cleaned(key)): _cleaned(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(item) for item in value]
    text = str(value)
    for secret in sorted(_hidden, key=len, reverse=True):
        text = text.replace(secret, "<hidden>")
    return text
