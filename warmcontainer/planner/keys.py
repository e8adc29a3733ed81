"""What a cache is kept per. A cache is one name; its parts are folders with a key each.

Folder names are a stored format: changing how they are derived strands every user's cache.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmcontainer.planner.facts import Facts, Image, Machine
from warmcontainer.planner.kind import Scope

_DEFAULT_REGISTRY = re.compile(r"^((index\.|registry-1\.)?docker\.io/)?(library/(?=[^/]+$))?")


class Part(NamedTuple):
    """One folder of a cache, named by its scope and key. Parts are what containers mount."""

    scope: Scope
    key: tuple[tuple[str, str], ...]
    kind: str = ""
    """Set if the part is one kind's folder. Otherwise it holds a folder for each kind."""

    @property
    def folder_name(self) -> str:
        """Return a folder's name that is readable, safe, and different for different names."""
        return f"{self.scope}-{digest([self.kind, sorted(self.key)])}"

    def field(self, name: str) -> str | None:
        """Return one value of the key, or None if the part is not kept per that field."""
        return dict(self.key).get(name)

    def to_json(self) -> dict[str, Any]:
        return {"scope": self.scope, "kind": self.kind, "key": dict(self.key)}

    @classmethod
    def from_json(cls, data: Any) -> "Part":
        """Read what `to_json` wrote. Raise ValueError for anything else."""
        try:
            part = cls(Scope(data["scope"]), tuple(sorted(data["key"].items())), data["kind"])
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise ValueError("not the description of a cache part") from error
        texts = [part.kind, *(text for pair in part.key for text in pair)]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("not the description of a cache part")
        return part


def digest(value: object) -> str:
    """Return a short, stable hash of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def folder_name(name: str) -> str:
    """Readable, safe on any filesystem, and different for different names."""
    return f"{re.sub(r'[^a-z0-9]+', '-', name.lower())[-48:].strip('-') or 'cache'}-{digest(name)}"


def split_reference(reference: str, image: Image = Image()) -> tuple[str, str]:  # noqa: B008
    """Return the repository and the tag (or digest) of an image, in one spelling."""
    image_id, wanted_id = image.id.removeprefix("sha256:"), reference.removeprefix("sha256:")
    if image_id and image_id.startswith(wanted_id) and f"{reference}:latest" not in image.tags:
        return split_reference(image.tags[0]) if image.tags else (image_id[:12], "")
    name, _, pinned = reference.partition("@")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:
        repository, tag = name, pinned or "latest"
    return _DEFAULT_REGISTRY.sub("", repository), tag


def cache_name(facts: Facts, chosen: str) -> str:
    """Return the name that the user chose, or else the image's repository."""
    return chosen or split_reference(facts.container.image, facts.image)[0]


def machine_key(machine: Machine) -> dict[str, str]:
    """Return this host's value for each key field that depends on the host."""
    return {
        "driver": machine.driver,
        "arch": machine.arch_names,
        "gpu": machine.gpu_models,
        "cpu": machine.cpu_model,
        "engine": machine.remote,
    }


_KEY_FIELDS = {
    Scope.DRIVER: ("driver", "arch"),
    Scope.TAG: ("tag", "user", "arch"),
    Scope.CPU: ("tag", "user", "arch", "cpu"),
    Scope.IMAGE: ("image", "user", "gpu"),
    Scope.NATIVE: ("image", "user", "gpu", "cpu"),
    Scope.DOWNLOADS: ("user",),
}


def part_for(scope: Scope, facts: Facts, named: bool, kind: str = "", **more: str) -> Part:
    """Return the part that a container with these facts uses for a scope.

    `named` is whether the user chose the cache, which shares it between tags. `kind` makes it that
    kind's own part, and `more` adds fields to the key.
    """
    tag = facts.python or split_reference(facts.container.image, facts.image)[1]
    values = machine_key(facts.machine) | {
        "tag": "" if named else tag,
        "user": facts.account.uid,
        "image": facts.image.build or facts.image.id.removeprefix("sha256:"),
    }
    key = {field: values[field] for field in _KEY_FIELDS[scope]}
    key |= {field: value for field, value in more.items() if value}
    if facts.machine.remote:
        key["engine"] = facts.machine.remote
    return Part(scope, tuple(sorted(key.items())), kind)


def volume_name(cache_name: str, part: Part) -> str:
    """Return the name of a part's volume. It is the same however a client reaches the engine."""
    anywhere = part._replace(key=tuple(pair for pair in part.key if pair[0] != "engine"))
    return f"warmcontainer-{folder_name(cache_name)}-{anywhere.folder_name}"


def differences(part: Part, wanted: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Return each key field that is not as wanted, with the part's value and the wanted one."""
    return {f: (value, wanted[f]) for f, value in part.key if f in wanted and wanted[f] != value}
