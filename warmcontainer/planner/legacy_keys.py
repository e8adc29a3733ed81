"""Where earlier releases kept a kind's entries. A start moves them to today's part."""

from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import Part, digest, part_for
from warmcontainer.planner.kind import Kind, Scope
from warmcontainer.planner.kinds import AOTAUTOGRAD, CUDA, INDUCTOR, VLLM


def with_first_keys(facts: Facts) -> Facts:
    """Return facts that give the first release's keys: by tag and image ID.

    Volumes and generated files still use these keys, because their entries cannot be moved.
    """
    return facts._replace(python="", image=facts.image._replace(build=""))


def _and_earlier(facts: Facts) -> list[Facts]:
    """Return these facts, and those that give each earlier key."""
    found = [facts, with_first_keys(facts)]
    if facts.machine.amd_targets:  # Release 3cfa368 saw no AMD GPU.
        found += [each._replace(machine=facts.machine._replace(amd_targets=())) for each in found]
    return found


def at_our_path(kind: Kind, facts: Facts, named: bool, *, is_enabled: bool) -> list[Part]:
    """Return the earlier parts of a kind that is mounted below our own folder.

    Entries whose build is unknown are taken in only for a kind that the user has enabled.
    """
    every_key = _and_earlier(facts)
    variables = sorted(facts.container.env.items())
    if kind == AOTAUTOGRAD:
        line = digest([variables, facts.argv])
        return [part_for(Scope.IMAGE, f, named, INDUCTOR.name, line=line) for f in every_key[::2]]
    if kind == VLLM:
        return [part_for(Scope.CPU, known, named) for known in every_key if is_enabled]
    found = [part_for(kind.scope, f, named, kind.name if kind == CUDA else "") for f in every_key]
    if kind.name == "cupy":
        found += [part_for(Scope.TAG, known, named) for known in every_key]
    if kind.name == "numba" and variables:
        found.append(part_for(kind.scope, facts, named, kind.name, line=digest([variables, ()])))
    return found


def at_own_path(kind: Kind, facts: Facts, named: bool, path: str) -> list[Part]:
    """Return the earlier parts of a kind that was mounted where the image's variable points."""
    every_key = _and_earlier(facts)
    return [part_for(kind.scope, known, named, kind.name, path=path) for known in every_key]


def rekeyed(part: Part, facts: Facts, named: bool) -> list[Part]:
    """Return the part as earlier releases keyed it, where that differs."""
    more = {field: part.field(field) or "" for field in ("path", "sources")}
    earlier = (
        part_for(part.scope, known, named, part.kind, **more) for known in _and_earlier(facts)
    )
    return [former for former in dict.fromkeys(earlier) if former != part]
