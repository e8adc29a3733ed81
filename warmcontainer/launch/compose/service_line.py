"""A Compose service as the `docker run` line of the same container, to take its snapshot."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from warmcontainer.arguments.docker_flags import ALIASES
from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.launch.compose.project import Project, as_text
from warmcontainer.planner.container import Container
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.snapshot import health

# Keys whose value, or each of whose values, is that of the flag with the same name.
_SAME_NAME = (
    *("user", "hostname", "runtime", "ipc", "pid", "shm_size", "cpus", "cpu_shares", "tmpfs"),
    *("cap_add", "cap_drop", "security_opt", "group_add", "dns", "volumes_from", "pids_limit"),
    *("read_only", "init", "privileged", "tty", "platform"),
)
_FLAGS = {key: f"--{key.replace('_', '-')}" for key in _SAME_NAME} | {
    "working_dir": "--workdir",
    "stdin_open": "--interactive",
    "network_mode": "--network",
    "mem_limit": "--memory",
    "cpuset": "--cpuset-cpus",
    "extra_hosts": "--add-host",
}
# These make no difference to the program, or are read apart.
_OTHER_KEYS = (
    *("image", "build", "pull_policy", "profiles", "depends_on", "scale", "restart", "labels"),
    *("container_name", "ports", "expose", "logging", "stop_signal", "stop_grace_period", "attach"),
    *("command", "entrypoint", "environment", "env_file", "volumes", "secrets", "configs"),
    *("networks", "gpus", "devices", "deploy", "ulimits", "healthcheck"),
)


class Untranslatable(Exception):
    """The service has something for which we know no flag."""


def line_of(project: Project, name: str, container: Container) -> RunArgs:
    """Return the service's line, without its variables. Raises Untranslatable."""
    service = project.services[name]
    for key in service:
        if key not in (*_FLAGS, *_OTHER_KEYS) and not key.startswith("x-"):
            raise Untranslatable(f"it has `{key}`")
    flags = [*_simple_flags(service), *_mount_flags(service, container), *_gpu_flags(service)]
    flags += [Flag("--network", network) for network in project.networks_of(name)[:1]]
    command = container.command
    if container.entrypoint is not None:
        flags.append(Flag("--entrypoint", "".join(container.entrypoint[:1])))
        command = (*container.entrypoint[1:], *command)
    return RunArgs((), (), (container.image, *command)).with_flags(flags)


def health_check_of(service: Mapping[str, Any]) -> list[str]:
    """Return the service's own check, in the form of Docker's `Test`. Empty if it has none."""
    check = service.get("healthcheck", {})
    return ["NONE"] if check.get("disable") else [as_text(word) for word in check.get("test") or ()]


def _simple_flags(service: Mapping[str, Any]) -> Iterator[Flag]:
    """Yield the `docker run` flags for a service's plain settings, limits and health check."""
    for key, flag in _FLAGS.items():
        value = service.get(key)
        for item in value if isinstance(value, list) else [value] if value else []:
            yield Flag(flag, None if item is True else as_text(item))
    for name, limit in (service.get("ulimits") or {}).items():
        text = f"{limit['soft']}:{limit['hard']}" if isinstance(limit, dict) else limit
        yield Flag("--ulimit", f"{name}={text}")
    limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
    for key, flag in (("memory", "--memory"), ("cpus", "--cpus"), ("pids", "--pids-limit")):
        if limits.get(key):
            yield Flag(flag, str(limits[key]))
    yield from health.flags_for(health_check_of(service))


def _mount_flags(service: Mapping[str, Any], container: Container) -> Iterator[Flag]:
    """Yield a flag for each volume, config and secret. The `tmpfs` key has its own."""
    in_memory = {as_text(spec).partition(":")[0] for spec in service.get("tmpfs") or ()}
    for mount in container.mounts:
        if mount.target in in_memory:
            continue
        # Compose hands an anonymous volume on to the next container, and a restore would empty it.
        if not mount.source or mount.source.startswith(("configs:", "secrets:")):
            raise Untranslatable(f"its mount at {mount.target} is no file, folder or named volume")
        flag, value = Mount(*mount).docker_flags(selinux=False)
        yield Flag(ALIASES.get(flag, flag), value)


def _gpu_flags(service: Mapping[str, Any]) -> Iterator[Flag]:
    for device in service.get("devices") or ():
        ends = [device["source"], device["target"]] if isinstance(device, dict) else [device]
        yield Flag("--device", as_text(":".join(dict.fromkeys(ends))))
    reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {})
    for request in [*(service.get("gpus") or ()), *(reserved.get("devices") or ())]:
        ids, count = request.get("device_ids") or (), request.get("count", -1)
        if request.get("driver") == "cdi":
            yield from (Flag("--device", name) for name in ids)
        elif ids:
            yield Flag("--gpus", json.dumps(f"device={','.join(ids)}"))
        else:
            yield Flag("--gpus", "all" if count in (-1, "all") else str(count))
