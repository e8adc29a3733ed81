"""Turn the text of a warm-up command into the words that a container runs."""

import re
import shlex
from typing import NamedTuple

AUTO = "auto"
_QUOTED = re.compile(r"""\\.|'[^']*'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)


class WarmUp(NamedTuple):
    """The command of a warm-up's container."""

    command: tuple[str, ...]
    entrypoint: str | None = None
    """None keeps the entrypoint that the real container has."""


def parse_warm_up(text: str) -> WarmUp:
    """Read `text` as a shell would. Only a command that needs a shell is given to one."""
    text = text.strip()
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"the command {text!r} has an unclosed quote") from error
    if not words:
        raise ValueError("the command is empty")
    expands = any(
        re.search(r"[$`]", re.sub(r"\\.", "", inside)) for inside in _QUOTED.findall(text)
    )
    bare = _QUOTED.sub("-", text)
    if expands or re.search(r"[|&;<>$`*?\n]|^\w+=|(^|\s)[~#]", bare):
        return WarmUp(("/bin/sh", "-c", text))
    return WarmUp(tuple(words))
