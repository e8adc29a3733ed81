"""What a snapshot fits, and what keeps a container from having one."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from warmcontainer.planner.container import is_gpu_device, is_within
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import digest
from warmcontainer.planner.records import CachePlan
from warmcontainer.text.units import version_tuple

FIRST_DRIVER = 580
Key = Mapping[str, str]
"""A digest of each thing that must be the same, by its name in a message."""
Flags = Mapping[str, list[str]]
"""A container's settings, each under the name of the `docker run` flag that makes it."""

# Every other field of a request is in the key, whether we know it or not.
_LEFT_OUT = (
    # These are in the facts, or are read apart.
    *("Image", "Env", "Cmd", "Entrypoint", "HostConfig", "NetworkingConfig", "NetworkMode"),
    *("Binds", "Mounts", "Volumes", "Tmpfs", "Devices", "DeviceRequests", "Ulimits", "NanoCpus"),
    # The program cannot observe these.
    *("AttachStdout", "AttachStderr", "ExposedPorts", "Healthcheck", "LogConfig", "StopSignal"),
    *("StopTimeout", "MemorySwappiness"),
)
# Most fields are named as their flag is, as ShmSize is for --shm-size.
_FLAG_NAMES = {
    "WorkingDir": "--workdir",
    "IpcMode": "--ipc",
    "PidMode": "--pid",
    "UTSMode": "--uts",
    "ExtraHosts": "--add-host",
    "ReadonlyRootfs": "--read-only",
    "Sysctls": "--sysctl",
}
_SHARED_NAMESPACES = {
    "IpcMode": "--ipc",
    "PidMode": "--pid",
    "NetworkMode": "--network",
    "UsernsMode": "--userns",
    "CgroupnsMode": "--cgroupns",
}
# With these, the program could take over CRIU, which runs beside it.
_UNSAFE_CAPABILITIES = ("ALL", "SYS_ADMIN", "SYS_PTRACE")
UNORDERED = ("--volume", "--tmpfs", "--ulimit", "--device", "--add-host", "--cap-add", "--cap-drop")


def snapshot_key(flags: Flags, facts: Facts, plan: CachePlan, host: Mapping[str, str]) -> Key:
    """Return the key of a container. `host` has the kernel and the CPU's features."""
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
    values |= {f"the flag {name}": given for name, given in flags.items()}
    values["the set of caches"] = [
        sorted(plan.environment.items()),
        sorted((target, part.folder_name) for target, part in plan.mounts.items()),
    ]
    return {name: digest(value) for name, value in values.items()}


def flags_of(request: CreateRequest) -> Flags:
    """Return a request's settings, in one spelling for the CLI's requests and Compose's."""
    request = request.anonymous()
    host = request.host
    flags = {
        _FLAG_NAMES.get(field) or "-" + re.sub("(?=[A-Z])", "-", field).lower(): _texts(value)
        for field, value in {**request.body, **host}.items()
        # With `systempaths=unconfined`, an empty list takes the place of the engine's own.
        if field not in _LEFT_OUT and (value or (field, value) == ("MaskedPaths", []))
    }
    networks = dict.fromkeys([host.get("NetworkMode") or "", *sorted(request.networks)])
    in_memory = host.get("Tmpfs") or {}
    flags |= {
        "--network": [name for name in networks if name not in ("", "default", "bridge")],
        "--volume": [
            repr([*mount, *_mount_options(item)])
            for mount, item in request.mounts()
            if mount.target not in in_memory
        ],
        "--tmpfs": [f"{path}:{options}".removesuffix(":") for path, options in in_memory.items()],
        "--ulimit": [_ulimit(limit) for limit in host.get("Ulimits") or ()],
        "--cpus": [f"{host['NanoCpus'] / 1e9:g}"] if host.get("NanoCpus") else [],
        "--gpus": [without_gpu_choice("--gpus", _gpus(each)) for each in request.gpu_requests()],
        "--device": [without_gpu_choice("--device", device) for device in request.devices()],
    }
    for name in ("--cap-add", "--cap-drop"):
        flags[name] = [value.upper().removeprefix("CAP_") for value in flags.get(name, ())]
    return {name: sorted(v) if name in UNORDERED else v for name, v in flags.items() if v}


def _texts(value: Any) -> list[str]:
    """Return a field's value as the values of a flag. A switch has an empty one."""
    items = value if isinstance(value, list) and value else ["" if value is True else value]
    return [item if isinstance(item, str) else json.dumps(item, sort_keys=True) for item in items]


def _mount_options(item: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the options of a mount that the program can observe, such as a subpath."""
    groups = (group for group in item.values() if isinstance(group, dict))
    unseen = ("CreateMountpoint", "Labels")
    return sorted((k, v) for group in groups for k, v in group.items() if v and k not in unseen)


def _ulimit(limit: Mapping[str, Any]) -> str:
    name, soft, hard = limit["Name"], limit.get("Soft", 0), limit.get("Hard", 0)
    return f"{name}={soft}" if soft == hard else f"{name}={soft}:{hard}"


def _gpus(request: Mapping[str, Any]) -> str:
    """Return a device request as a value of `--gpus`."""
    count, ids = request.get("Count"), ",".join(request.get("DeviceIDs") or ())
    chosen = f'"device={ids}"' if ids else "all" if count == -1 else str(count)
    capabilities = {name for group in request.get("Capabilities") or () for name in group}
    return ",".join([chosen, *sorted(capabilities - {"gpu"})])


def without_gpu_choice(name: str, value: str) -> str:
    """Return a flag's value without the choice among GPUs. Their number still counts."""
    if name == "--gpus" and "device=" in value:
        return re.sub(r"GPU-[0-9a-f-]+|\d+", "N", value)
    if name == "--device" and is_gpu_device(value):
        return re.sub(r"(?<=nvidia)\d+|(?<==)(GPU-[0-9a-f-]+|\d+)", "N", value)
    return value


def differences(key: Key, other: Key) -> list[str]:
    """Name what differs between two keys."""
    return [name for name in dict.fromkeys([*key, *other]) if key.get(name) != other.get(name)]


def obstacles(
    request: CreateRequest, facts: Facts, has_gpu: bool, store_root: str
) -> Iterator[str]:
    """Yield each thing in the request or the host that rules a snapshot out."""
    host = request.host
    if request.body.get("Tty"):
        yield "--tty gives it a terminal"
    if request.body.get("OpenStdin"):
        yield "--interactive gives it stdin"
    if host.get("Privileged"):
        yield "--privileged would let it take over the helper"
    for name in flags_of(request).get("--cap-add", ()):
        if name in _UNSAFE_CAPABILITIES:
            yield f"--cap-add={name} would let it take over the helper"
    for field, name in _SHARED_NAMESPACES.items():
        if re.match("host$|container:", value := host.get(field) or ""):
            yield f"{name}={value} shares a namespace"
    if host.get("VolumesFrom"):
        yield "--volumes-from ties it to another container"
    for mount in facts.container.mounts:
        if mount.target == "/dev/shm" and mount.source:
            yield "its /dev/shm is shared, by a mount"
        if mount.source.startswith(("configs:", "secrets:")):
            yield f"Compose copies {mount.target} in, since it has no file"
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
