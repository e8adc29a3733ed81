"""Make text from images and logs safe to show in a terminal."""

import re

_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([0-~])"
)


def strip_escapes(text: str) -> str:
    """Drop colour codes, cursor movements and window titles."""
    return _ESCAPE_SEQUENCE.sub("", text) if "\x1b" in text else text


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on, such as `\\x1b` and `\\n`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
