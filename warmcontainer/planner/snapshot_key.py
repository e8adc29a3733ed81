"""What a snapshot fits: each thing that its program could observe, by a name that never changes."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmcontainer.helper import hosts
from warmcontainer.planner import secrets
from warmcontainer.planner.container import UserMount, is_gpu_device
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.facts import Facts, Machine
from warmcontainer.planner.keys import digest

Key = Mapping[str, str]
"""A value that may be secret, or is long, is a digest behind `sha256:`."""
IMAGE, CACHES = "image", "caches"
_DIGEST = "sha256:"
_LONGEST_FLAG = 200
_KERNELS_FOLDER = re.compile(r"/(proc|sys|dev(?!/shm))(/|$)")
_PHRASES = {
    IMAGE: "the image's files",
    "command": "the command",
    CACHES: "the settings of its caches",
    "env": "the variable",
    "flag": "the flag",
}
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
    "OpenStdin": "--interactive",
    "IpcMode": "--ipc",
    "PidMode": "--pid",
    "UTSMode": "--uts",
    "ExtraHosts": "--add-host",
    "ReadonlyRootfs": "--read-only",
    "Sysctls": "--sysctl",
}
UNORDERED = ("--volume", "--tmpfs", "--ulimit", "--device", "--add-host", "--cap-add", "--cap-drop")


class Host(NamedTuple):
    kernel: str
    cpu_features: str
    """The whole line of /proc/cpuinfo."""


def snapshot_key(
    request: CreateRequest, facts: Facts, cache_settings: object, host: Host
) -> dict[str, str]:
    """Return the key of a container. It has no path or name that is only this host's.

    It has the settings that choose the caches, and not the plan, which depends on what this host
    knows of the image so far.
    """
    flags = flags_of(request, names_sources=False)
    key = {IMAGE: _DIGEST + facts.image.content, "command": _hidden(facts.argv)}
    key |= host_key(facts.machine, host)
    for name, value in facts.env.items():
        key[f"env.{name}"] = value if secrets.is_setting(name, value) else _hidden(value)
    for name, given in flags.items():
        text = json.dumps(given) if given[1:] else given[0]
        key[f"flag.{name}"] = text if len(text) <= _LONGEST_FLAG else _hidden(given)
    key[CACHES] = _hidden(cache_settings)
    return key


def host_key(machine: Machine, host: Host) -> dict[str, str]:
    """Return the part of a key that is the same for all containers of a host."""
    return {
        hosts.DRIVER: machine.driver,
        hosts.GPU_MODEL: machine.gpu_models,
        hosts.CPU_FEATURES: host.cpu_features.partition(":")[2].strip(),
        hosts.KERNEL: host.kernel,
    }


def _hidden(value: object) -> str:
    return _DIGEST + digest(value)


def flags_of(request: CreateRequest, names_sources: bool = True) -> Flags:
    """Return a request's settings, in one spelling for the CLI's requests and Compose's."""
    request = request.anonymous(keeps_streams=True)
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
            repr([*mount, *_mount_options(item)] if names_sources else _by_content(mount, item))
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


def _by_content(mount: UserMount, item: Mapping[str, Any]) -> list[object]:
    """Leave out where a mount's files come from, since their content is compared."""
    is_compared = mount.source and not _KERNELS_FOLDER.match(mount.source)
    options = [pair for pair in _mount_options(item) if pair[0] != "DriverConfig"]
    return [*(mount._replace(source="any") if is_compared else mount), *options]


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


def differences(key: Key, stored: Key) -> list[str]:
    """Say what keeps a stored key from fitting."""
    names = hosts.other_fields_that_differ(key, stored)
    return [*hosts.differences(stored, key), *(_in_words(name, key, stored) for name in names)]


def _in_words(name: str, key: Key, stored: Key) -> str:
    """Say what a differing field is, with both its values if they are short and readable."""
    group, _, member = name.partition(".")
    phrase = f"{_PHRASES.get(group, group)} {member}".strip()
    was, now = (each.get(name, "none") for each in (stored, key))
    is_shown = all(0 < len(value) <= 40 and not value.startswith(_DIGEST) for value in (was, now))
    return f"{phrase} ({was} then, {now} now)" if is_shown else phrase
