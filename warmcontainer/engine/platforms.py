"""Platforms as people write them, and as the Engine API takes them."""

import json

_ALIASES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i386": "386"}
_ALIASES |= {"armhf": "arm", "armel": "arm"}


def parse(text: str) -> dict[str, str]:
    """Return a platform's OS, architecture and variant, or {} if it names no architecture."""
    words = text.lower().split("/")
    system = words.pop(0) if words[1:] or words[0] in ("linux", "windows") else "linux"
    if not words or not words[0]:
        return {}
    platform = {"os": system, "architecture": _ALIASES.get(words[0], words[0])}
    if words[1:]:
        platform["variant"] = words[1]
    return platform


def query(text: str) -> dict[str, str]:
    """Return the query that asks for a platform.

    Engines that hold one platform for each name ignore it.
    """
    return {"platform": json.dumps(wanted)} if (wanted := parse(text)) else {}
