"""What a snapshot fits, and what keeps a container from having one."""

import os
import re
from collections.abc import Iterator, Mapping

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.planner.container import is_gpu_device, is_within, parse_volume
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import digest
from warmcontainer.planner.records import CachePlan
from warmcontainer.text.units import version_tuple

FIRST_DRIVER = 580
Key = Mapping[str, str]
"""A digest of each thing that must be the same, by its name in a message."""

# The facts hold what these flags say, however it was spelt.
_IN_FACTS = ("--env", "--env-file", "--entrypoint", "--quiet", "--platform", "--expose")
_SHARED_NAMESPACES = ("--ipc", "--pid", "--network", "--userns", "--cgroupns")
# With these, the program could take over CRIU, which runs beside it.
_UNSAFE_CAPABILITIES = ("ALL", "SYS_ADMIN", "SYS_PTRACE")


def snapshot_key(args: RunArgs, facts: Facts, plan: CachePlan, host: Mapping[str, str]) -> Key:
    """Return the key of a line. `host` has the kernel and the CPU's features."""
    machine = facts.machine
    values: dict[str, object] = {
        "the image's build": facts.image.build,
        "the command": facts.argv,
        "the driver": machine.driver,
        "the GPU model": machine.gpu_models,
        "the CPU model": machine.cpu_model,
        **host,
    }
    values |= {f"the variable {name}": value for name, value in facts.env.items()}
    flags: dict[str, list[str]] = {}
    for name, value in args.anonymous().flags:
        if name not in _IN_FACTS:
            flags.setdefault(f"the flag {name}", []).append(_comparable(name, value or ""))
    values |= flags
    values["the set of caches"] = [
        sorted(plan.environment.items()),
        sorted((target, part.folder_name) for target, part in plan.mounts.items()),
    ]
    return {name: digest(value) for name, value in values.items()}


def _comparable(name: str, value: str) -> str:
    """Return a flag's value without the choice among GPUs. Their number still counts."""
    if name == "--volume":
        target, source, read_only = parse_volume(value)
        return repr([target, os.path.abspath(source) if source[:1] == "." else source, read_only])
    if name == "--gpus" and "device=" in value:
        return re.sub(r"GPU-[0-9a-f-]+|\d+", "N", value)
    if name == "--device" and is_gpu_device(value):
        return re.sub(r"(?<=nvidia)\d+|(?<==)(GPU-[0-9a-f-]+|\d+)", "N", value)
    return value


def differences(key: Key, other: Key) -> list[str]:
    """Name what differs between two keys."""
    return [name for name in dict.fromkeys([*key, *other]) if key.get(name) != other.get(name)]


def obstacles(args: RunArgs, facts: Facts, has_gpu: bool, store_root: str) -> Iterator[str]:
    """Yield each thing in the line or the host that rules a snapshot out."""
    for switch, what in (("--tty", "a terminal"), ("--interactive", "stdin")):
        if args.is_on(switch):
            yield f"{switch} gives it {what}"
    if args.is_on("--privileged"):
        yield "--privileged would let it take over the helper"
    for value in args.values("--cap-add"):
        if value.upper().removeprefix("CAP_") in _UNSAFE_CAPABILITIES:
            yield f"--cap-add={value} would let it take over the helper"
    for name in _SHARED_NAMESPACES:
        if re.match("host$|container:|service:", value := args.last(name) or ""):
            yield f"{name}={value} shares a namespace"
    if args.values("--volumes-from"):
        yield "--volumes-from ties it to another container"
    for mount in facts.container.mounts:
        if mount.target == "/dev/shm" and mount.source:
            yield "its /dev/shm is shared, by a mount"
        if "/" in mount.source and is_within(store_root, os.path.abspath(mount.source)):
            yield f"the mount at {mount.target} would let it read the snapshot"
    if has_gpu and (problem := driver_problem(facts.machine.driver)):
        yield problem
    if facts.container.asks_for_amd:
        yield "it has an AMD GPU"
    if not facts.argv:
        yield "it has no command"


def driver_problem(driver: str) -> str:
    """Return why a driver cannot take a process off the GPU, if it cannot."""
    if version_tuple(driver) < (FIRST_DRIVER,):
        return f"the driver is {driver or 'missing'}, and must be {FIRST_DRIVER} or later"
    return ""
