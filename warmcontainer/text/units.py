"""Sizes and durations, as people type and read them."""

import re

_SIZE_STEPS = "bkmgt"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_QUANTITY = r"(\d{1,20}(?:\.\d+)?)\s*([a-z]*)"


def parse_size(text: str) -> int:
    """Return the bytes in `20G`, `1.5 GiB` or `1000`. Steps are 1024, as in Docker's own flags."""
    match = re.fullmatch(_QUANTITY, text.strip().lower())
    if not match or not re.fullmatch(r"b?|[kmgt]i?b?", match[2]):
        raise ValueError(f"{text!r} is not a size such as 500M or 20G")
    return int(float(match[1]) * 1024 ** _SIZE_STEPS.index(match[2][:1] or "b"))


def parse_duration(text: str) -> float:
    """Return the seconds in `30d`, `12h` or `2 weeks`."""
    match = re.fullmatch(_QUANTITY, text.strip().lower())
    units = r"[smhdw]|(sec(ond)?|min(ute)?|hour|day|week)s?"
    if not match or not re.fullmatch(units, match[2]):
        raise ValueError(f"{text!r} is not a duration such as 90s, 12h or 30d")
    return float(match[1]) * _SECONDS[match[2][0]]


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.{0 if unit == 'B' else 1}f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"


def version_tuple(text: str) -> tuple[int, ...]:
    """Return the leading numbers of a version: (2, 18, 1) for `2.18.1rc0`, () if there are none."""
    match = re.match(r"\d{1,9}(\.\d{1,9})*", text)
    return tuple(map(int, match[0].split("."))) if match else ()
