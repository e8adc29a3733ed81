"""The base of the enums whose values are stored or printed."""

from enum import Enum


class TextEnum(str, Enum):
    """A member is its own text in messages and JSON, as with Python 3.11's `StrEnum`."""

    def __str__(self) -> str:
        return str(self.value)
