"""What NVIDIA's container toolkit does with an image, as of its version 1.20."""

import contextlib
import json
import operator
import posixpath
import re
from collections.abc import Mapping

from warmcontainer.binary import elf
from warmcontainer.binary.region import Region
from warmcontainer.cuda.inventory import CompatDriver, Inventory, follow_links
from warmcontainer.text.units import version_tuple

_COMPAT_FOLDER, _MAX_NOTE_BYTES = "/usr/local/cuda/compat", 4096
_CONDITION = re.compile(r"(cuda|driver|arch)([<>!]?=|[<>])([\d.]+)")
_TESTS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_TESTS |= {">": operator.gt, ">=": operator.ge}


def host_branches(library: Region) -> list[int] | None:
    """Return the host drivers that a compat libcuda says it can stand on, if it says."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        for name, note in elf.sections(library):
            if name == b".note.cuda.fwd_compatibility":
                text = note.read(0, min(note.size, _MAX_NOTE_BYTES), "the note")
                described = json.loads(text[text.index(b'{"') :].rstrip(b"\0"))
                return list(map(int, described["driver"]))
    return None


def compat_in_use(
    inventory: Inventory, env: Mapping[str, str], driver: str, by_toolkit: bool
) -> CompatDriver | None:
    """Return the libcuda of the image that will stand in for the host's, if one will."""

    def held_in(folder: str) -> list[CompatDriver]:
        real = follow_links(folder, inventory.links)
        return [d for d in inventory.compat_drivers if posixpath.dirname(d.path) == real]

    for folder in filter(None, env.get("LD_LIBRARY_PATH", "").split(":")):
        for found in held_in(folder):
            return found if found.version != driver else None
    match held_in(_COMPAT_FOLDER) if by_toolkit else []:
        case [only]:
            theirs, ours = version_tuple(only.version), version_tuple(driver)
            if only.host_branches is None:
                return only if theirs[:1] > ours[:1] else None
            return only if theirs > ours and (not ours or ours[0] in only.host_branches) else None
    return None


def unmet_requirements(env: Mapping[str, str], host: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Return the variables for which `--gpus` is refused.

    What `host` does not know is taken to fit.
    """

    def holds(condition: str) -> bool:
        found = _CONDITION.fullmatch(condition)
        if not found or not host.get(found[1]):
            return True
        has, asked = ((*v, 0, 0)[:3] for v in (host[found[1]], version_tuple(found[3])))
        return bool(_TESTS[found[2]](has, asked))

    if env.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true"):
        return []
    return [
        name
        for name, value in env.items()
        if re.match("NVIDIA_REQUIRE_(?!JETPACK)", name)
        and value.strip()
        and not any(all(map(holds, choice.split(","))) for choice in value.split())
    ]
