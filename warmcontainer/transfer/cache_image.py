"""A cache as an image in a registry: its tags and paths. docs/transfer-formats.md has the format.

Tags are a stored format: changing how they are derived strands every pushed cache.
"""

import re
from collections.abc import Mapping

from warmcontainer.errors import UsageError
from warmcontainer.planner import kinds
from warmcontainer.planner.facts import Machine
from warmcontainer.planner.keys import Part, digest, machine_key
from warmcontainer.planner.kind import ROOT, Scope

LABEL = "io.warmcontainer.manifest"
LISTINGS = "/warmcontainer-layers"
"""Each layer has a file here that lists its entries."""
KEYS = "/warmcontainer-keys"
"""Below this, at a part's path plus `.key`, is its key as lines that a shell can compare."""
HOOK = "/warmcontainer-hook"
"""The `sitecustomize` package that reads the bytecode."""

# What each tag is derived from. The image under the `tag` scope's tag holds only caches that
# check their own entries, so it is the one to copy from where nothing can look at the host.
_TAG_FIELDS = {
    Scope.DRIVER: ("driver", "arch"),
    Scope.TAG: ("tag", "driver", "arch"),
    Scope.IMAGE: ("image", "gpu"),
    Scope.CPU: ("tag", "arch", "cpu"),
    Scope.NATIVE: ("image", "gpu", "cpu"),
}
SCOPES_HELD = {
    Scope.DRIVER: (Scope.DRIVER,),
    Scope.TAG: (Scope.DRIVER, Scope.TAG),
    Scope.IMAGE: (Scope.IMAGE,),
    Scope.CPU: (Scope.CPU,),
    Scope.NATIVE: (Scope.NATIVE,),
}

_HOST = r"(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]+)?"
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<repository>(?:{_HOST}/)?{_COMPONENT}(?:/{_COMPONENT})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


def parse_reference(text: str) -> tuple[str, str]:
    """Return the repository as it was written, and its digest or else its tag, if it has either."""
    match = _REFERENCE.fullmatch(text) if len(text) < 512 else None
    if not match:
        raise UsageError(
            f"{text!r} is not the name of an image or repository",
            fix="write it in lower case and without a scheme, like registry.example.com/team/name",
        )
    return match["repository"], match["digest"] or match["tag"] or ""


def join_reference(repository: str, version: str) -> str:
    """Return an image's name from its repository, and its tag or digest."""
    return f"{repository}{'@' if ':' in version else ':'}{version}"


def wanted_key(machine: Machine, image_tag: str, image_id: str = "") -> dict[str, str]:
    """Return the key of a part that fits, less its user. `image_tag` is empty for a named cache."""
    return machine_key(machine) | {"tag": image_tag, "image": image_id.removeprefix("sha256:")}


def tag_for(name: str, key: Mapping[str, str], scope: Scope = Scope.TAG) -> str:
    """Return the tag of a scope's cache image: readable, and different for different keys.

    `key` needs only the fields of that scope.
    """
    fields = {field: key[field] for field in _TAG_FIELDS[scope]}
    words = [name.rpartition("/")[2], scope, *fields.values()]
    slugs = [re.sub(r"[^a-z0-9._]+", "-", word.lower())[:20].strip("-._") for word in words]
    return "-".join([*filter(None, slugs), digest([name, scope, fields])])


def with_generation(tag: str, number: int) -> str:
    """Return the tag of a later image, for a registry whose tags cannot move."""
    return f"{tag}-g{number}" if number else tag


def step_tag(image_digest: str) -> str:
    """Return the tag of the small image that has what came after an image."""
    return f"after-{image_digest.rpartition(':')[2][:32]}"


def build_tag(name: str, key: Mapping[str, str]) -> str:
    """Return the tag which says that a cache was pushed for this build and kind of host."""
    return f"built-{digest([name, *(key[field] for field in ('image', 'driver', 'arch'))])}"


def path_of(part: Part) -> str:
    """Return where a part lies in a cache image: where the plan mounts it."""
    if part.scope == Scope.DRIVER:
        return kinds.CUDA.path
    return part.field("path") or f"{ROOT}/{part.scope}"


def rekeyed(part: Part, field: str, value: str) -> Part:
    """Return the same part for another tag or user.

    One that is not kept per `field` stays as it is.
    """
    return part._replace(key=tuple((f, value if f == field else old) for f, old in part.key))
