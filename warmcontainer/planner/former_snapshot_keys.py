"""Recognise the snapshots of release c591ac1, whose keys hold a digest for each phrase.

Such a key cannot be turned into today's, so a line is keyed once more as that release did it.
"""

import itertools
import os

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.planner.container import parse_volume
from warmcontainer.planner.facts import Facts, Machine
from warmcontainer.planner.keys import digest
from warmcontainer.planner.records import CachePlan
from warmcontainer.planner.snapshot_key import (
    UNORDERED,
    Flags,
    Host,
    Key,
    without_gpu_choice,
)

_IN_FACTS = ("--env", "--env-file", "--entrypoint", "--quiet", "--platform", "--expose")
_NO_LONGER_COUNTED = tuple(f"the flag --{name}" for name in ("health-", "no-healthcheck"))
_MAX_ORDERS = 50_000


def former_key(flags: Flags, facts: Facts, plan: CachePlan, host: Host) -> Key:
    values: dict[str, object] = {"the image's build": facts.image.build, "the command": facts.argv}
    values |= {f"the variable {name}": value for name, value in facts.env.items()}
    values |= {f"the flag {name}": given for name, given in flags.items()}
    folders = sorted((target, part.folder_name) for target, part in plan.mounts.items())
    values["the set of caches"] = [sorted(plan.environment.items()), folders]
    return {name: digest(value) for name, value in values.items()} | host_key(facts.machine, host)


def host_key(machine: Machine, host: Host) -> dict[str, str]:
    return {
        "the driver": digest(machine.driver),
        "the GPU model": digest(machine.gpu_models),
        "the CPU model": digest(machine.cpu_model),
        "the CPU's features": digest(host.cpu_features),
        "the kernel": digest(host.kernel),
    }


def typed_flags(args: RunArgs) -> Flags:
    """Return the flags as that release put them in a key.

    It took a seccomp file by its name, so the content is unknown, and such a line fits nothing.
    """
    flags: dict[str, list[str]] = {}
    for name, given in args.anonymous().flags:
        value = given or ""
        if name == "--volume":
            target, source, read_only = parse_volume(value)
            source = os.path.abspath(source) if source[:1] == "." else source
            value = repr([target, source, read_only])
        if name == "--security-opt" and value.startswith("seccomp") and value[8:] != "unconfined":
            value += " as it is now"
        if name not in _IN_FACTS:
            flags.setdefault(name, []).append(without_gpu_choice(name, value))
    return flags


def in_todays_order(key: Key, flags: Flags) -> Key:
    """Return a stored key as it would be made today, where it is one of these flags.

    A service's key had its mounts and the like in the order of the Compose file.
    """
    today = {name: value for name, value in key.items() if not name.startswith(_NO_LONGER_COUNTED)}
    for name in set(UNORDERED) & set(flags):
        orders = itertools.islice(itertools.permutations(flags[name]), _MAX_ORDERS)
        if key.get(f"the flag {name}", "") in map(digest, orders):
            today[f"the flag {name}"] = digest(flags[name])
    return today
