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


def at_our_path(kind: Kind, facts: Facts, named: bool, *, is_enabled: bool) -> list[Part]:
    """Return the earlier parts of a kind that is mounted below our own folder.

    Entries whose build is unknown are taken in only for a kind that the user has enabled.
    """
    both_keys = (facts, with_first_keys(facts))
    variables = sorted(facts.container.env.items())
    if kind == AOTAUTOGRAD:
        line = digest([variables, facts.argv])
        return [part_for(Scope.IMAGE, facts, named, INDUCTOR.name, line=line)]
    if kind == VLLM:
        return [part_for(Scope.CPU, known, named) for known in both_keys if is_enabled]
    found = [part_for(kind.scope, f, named, kind.name if kind == CUDA else "") for f in both_keys]
    if kind.name == "cupy":
        found += [part_for(Scope.TAG, known, named) for known in both_keys]
    if kind.name == "numba" and variables:
        found.append(part_for(kind.scope, facts, named, kind.name, line=digest([variables, ()])))
    return found


def at_own_path(kind: Kind, facts: Facts, named: bool, path: str) -> list[Part]:
    """Return the earlier parts of a kind that was mounted where the image's variable points."""
    both_keys = (with_first_keys(facts), facts)
    return [part_for(kind.scope, known, named, kind.name, path=path) for known in both_keys]


def rekeyed(part: Part, facts: Facts, named: bool) -> list[Part]:
    """Return the part as the first release keyed it, if that differs."""
    more = {field: part.field(field) or "" for field in ("path", "sources")}
    first = part_for(part.scope, with_first_keys(facts), named, part.kind, **more)
    return [first] if first != part else []
