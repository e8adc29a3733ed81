"""Where earlier releases kept a kind's entries. A start moves them to today's part."""

from warmcontainer.planner import kinds
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import Part, digest, part_for
from warmcontainer.planner.kinds import AOTAUTOGRAD, CUDA, INDUCTOR, VLLM, Kind


def at_our_path(kind: Kind, facts: Facts, named: bool, *, is_enabled: bool) -> list[Part]:
    """Entries whose build is unknown are taken in only for a kind that the user has enabled."""
    both_keys = (facts, facts.with_first_keys())
    variables = sorted(facts.container.env.items())
    if kind == AOTAUTOGRAD:
        line = digest([variables, facts.argv])
        return [part_for(kinds.IMAGE, facts, named, INDUCTOR.name, line=line)]
    if kind == VLLM:
        return [part_for(kinds.CPU, known, named) for known in both_keys if is_enabled]
    found = [part_for(kind.scope, f, named, kind.name if kind == CUDA else "") for f in both_keys]
    if kind.name == "cupy":
        found += [part_for(kinds.TAG, known, named) for known in both_keys]
    if kind.name == "numba" and variables:
        found.append(part_for(kind.scope, facts, named, kind.name, line=digest([variables, ()])))
    return found


def at_own_path(kind: Kind, facts: Facts, named: bool, path: str) -> list[Part]:
    """Those that were mounted at a folder which the image's variable names."""
    both_keys = (facts.with_first_keys(), facts)
    return [part_for(kind.scope, known, named, kind.name, path=path) for known in both_keys]
