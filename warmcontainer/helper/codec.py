"""Turn named tuples into JSON values and back.

A reader ignores the fields that it does not know, and takes a field's default if that is missing.
"""

import functools
import typing
from enum import Enum
from typing import Any, TypeVar

_T = TypeVar("_T")


def encode(value: Any) -> Any:
    """Return a value that `json.dumps` can write, with each named tuple as an object."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: encode(item) for name, item in value.items()}
    if isinstance(value, list):
        return [encode(item) for item in value]
    return value.value if isinstance(value, Enum) else value


def decode(kind: type[_T], data: object) -> _T:
    """Return the value that `encode` has made `data` of. Raises ValueError."""
    try:
        return typing.cast(_T, _decode(kind, data))
    except (TypeError, AttributeError) as error:
        raise ValueError(f"this is no {kind.__name__}: {error}") from error


def _decode(kind: Any, data: Any) -> Any:
    if hasattr(kind, "_fields"):
        types = _field_types(kind)
        return kind(**{k: _decode(types[k], item) for k, item in data.items() if k in types})
    outer, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if issubclass(outer, Enum):
        return kind(data)
    if type(data) is not outer and (outer, type(data)) != (float, int):
        raise TypeError(f"a value is no {outer.__name__}")
    # Lists of numbers are taken as they are, since there may be 200,000 of them.
    if not inner or inner[-1] in (int, list[int]):
        return data
    if outer is list:
        return [_decode(inner[0], item) for item in data]
    return {name: _decode(inner[1], item) for name, item in data.items()}


_field_types = functools.cache(typing.get_type_hints)
