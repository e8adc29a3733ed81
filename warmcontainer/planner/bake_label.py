"""What `bake` puts in an image, and the label that records it for `doctor`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from warmcontainer.planner.kinds import INDUCTOR
from warmcontainer.planner.records import CachePlan, Slot

LABEL = "io.warmcontainer.baked"
FORMAT_VERSION = 1
MADE_BY = "warmcontainer bake"
"""What an image's history says of a layer that `bake` added."""


class Bake(NamedTuple):
    """One run of `bake`."""

    base: str
    base_id: str
    driver: str
    arch: str
    kinds: tuple[str, ...]
    hardware: str = ""
    """The CPU and GPU models, if it holds a cache that breaks on others."""


def read_label(labels: Mapping[str, str]) -> list[Bake]:
    """Return the bakes that an image's labels record.

    Oldest first. Raises ValueError for a label that is damaged, or from a later release.
    """
    if LABEL not in labels:
        return []
    try:
        document = json.loads(labels[LABEL])
        if document["format"] != FORMAT_VERSION:
            raise ValueError(f"it has format {document['format']}, not {FORMAT_VERSION}")
        return [_bake(row) for row in document["bakes"]]
    except (json.JSONDecodeError, TypeError, KeyError, RecursionError) as error:
        raise ValueError("it is damaged") from error


def _bake(row: Any) -> Bake:
    """Read one row of the label."""
    texts = {field: str(row[field]) for field in Bake._fields if field != "kinds"}
    return Bake(kinds=tuple(map(str, row["kinds"])), **texts)


def changed_config(
    config: Mapping[str, Any],
    plan: CachePlan,
    slots: Iterable[Slot],
    bakes: Sequence[Bake],
) -> dict[str, Any]:
    """Return an image's configuration with the variables of the baked kinds, and our label.

    Other kinds' variables are not set, because moving an empty cache could only do harm.
    """
    baked = [slot.kind for slot in slots]
    names = {n for k in baked for n in (k.variable, *k.settings, *k.subfolders)}
    if INDUCTOR in baked:
        names.add("USER")
    added = {name: value for name, value in plan.environment.items() if name in names}
    kept = [line for line in config.get("Env") or () if line.partition("=")[0] not in added]
    label = json.dumps({"format": FORMAT_VERSION, "bakes": [bake._asdict() for bake in bakes]})
    return {
        **config,
        "Env": [*kept, *(f"{name}={value}" for name, value in added.items())],
        "Labels": {**(config.get("Labels") or {}), LABEL: label},
    }
