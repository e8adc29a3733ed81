"""Translate between `docker run` flags, the SDK's keyword arguments and its request."""

import csv
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import docker
from docker.constants import DEFAULT_DOCKER_API_VERSION
from docker.types import DeviceRequest, Mount
from docker.utils.ports import build_port_bindings

from warmcontainer.arguments.run_args import RunArgs, is_true
from warmcontainer.engine.env_files import read_env_files
from warmcontainer.errors import EngineError, UsageError
from warmcontainer.planner import container as containers
from warmcontainer.planner.create_request import CreateRequest

_TEXTS = {
    "--name": "name",
    "--user": "user",
    "--workdir": "working_dir",
    "--hostname": "hostname",
    "--network": "network_mode",
    "--runtime": "runtime",
    "--ipc": "ipc_mode",
    "--shm-size": "shm_size",
    "--memory": "mem_limit",
    "--platform": "platform",
}
_LISTS = {"--device": "devices", "--cap-add": "cap_add", "--cap-drop": "cap_drop"}
_SWITCHES = {
    "--interactive": "stdin_open",
    "--tty": "tty",
    "--read-only": "read_only",
    "--init": "init",
    "--privileged": "privileged",
}
_OTHERS = (
    *("--env", "--env-file", "--volume", "--mount", "--tmpfs", "--label", "--publish", "--gpus"),
    *("--entrypoint", "--cpus", "--restart", "--rm", "--detach", "--pull", "--quiet"),
)
_SUPPORTED = (*_TEXTS, *_LISTS, *_SWITCHES, *_OTHERS)
_ONLY_OF_RUN = ("stream", "stdout", "stderr", "remove")
_INSTALL = "install the docker CLI, which takes every flag"


def refuse_unsupported(args: RunArgs) -> None:
    """Raise UsageError for a line that cannot be run without the CLI."""
    others = [flag.name for flag in args.flags if flag.name not in _SUPPORTED]
    if others or not args.understood:
        raise UsageError(
            f"with no docker CLI installed, {', '.join(others) or 'this flag'} is not supported",
            fix=f"{_INSTALL}, or keep to {' '.join(sorted(_SUPPORTED))}",
        )
    if not args.image:
        raise UsageError("no image was given", fix="write it after the options")


def create_arguments(args: RunArgs) -> dict[str, Any]:
    """Return a `docker run` line's options as the arguments of `containers.create`."""
    refuse_unsupported(args)
    wanted = containers.from_args(args, read_env_files(args), os.environ)
    found: dict[str, Any] = {key: args.last(flag) for flag, key in _TEXTS.items()}
    found |= {key: args.values(flag) for flag, key in _LISTS.items()}
    found |= {key: args.is_on(flag) for flag, key in _SWITCHES.items()}
    policy, _, retries = (args.last("--restart") or "no").partition(":")
    try:
        found |= {
            "detach": args.is_on("--detach"),
            "environment": dict(wanted.env),
            "volumes": [
                os.path.abspath(v) if v.startswith(".") else v for v in args.values("--volume")
            ],
            "mounts": [_mount(spec) for spec in args.values("--mount")],
            "tmpfs": dict(spec.partition(":")[::2] for spec in args.values("--tmpfs")),
            "labels": dict(label.partition("=")[::2] for label in args.values("--label")),
            "ports": build_port_bindings(args.values("--publish")),
            "device_requests": [_gpu_request(spec) for spec in args.values("--gpus")],
            "entrypoint": None if wanted.entrypoint is None else list(wanted.entrypoint) or [""],
            "nano_cpus": int(float(args.last("--cpus") or 0) * 1e9),
            "restart_policy": {"Name": policy, "MaximumRetryCount": int(retries or 0)},
        }
    except ValueError as error:
        raise UsageError(f"cannot read a flag's value: {error}", fix=_INSTALL) from error
    return {key: value for key, value in found.items() if value}


def _mount(spec: str) -> Mount:
    """Return a `--mount` value as the SDK takes it."""
    fields = containers.mount_fields(spec)
    if others := set(fields) - {"type", "source", "target", "readonly"}:
        raise ValueError(f"--mount with {', '.join(sorted(others))}")
    return Mount(
        fields.get("target") or "",
        fields.get("source"),
        fields.get("type") or "volume",  # type: ignore[arg-type]
        read_only="readonly" in fields and is_true(fields["readonly"]),
    )


def _gpu_request(spec: str) -> DeviceRequest:
    """Return a `--gpus` value as the SDK takes it."""
    fields = {}
    for field in next(csv.reader([spec]), []):
        name, equals, value = field.partition("=")
        fields[name if equals else "count"] = value if equals else name
    if others := set(fields) - {"count", "device", "capabilities", "driver"}:
        raise ValueError(f"--gpus with {', '.join(sorted(others))}")
    count = fields.get("count", "0" if "device" in fields else "1")
    return DeviceRequest(
        driver=fields.get("driver", ""),
        count=-1 if count == "all" else int(count),
        device_ids=re.findall(r"[^,]+", fields.get("device", "")),
        capabilities=[[*re.findall(r"[^,]+", fields.get("capabilities", "")), "gpu"]],
    )


class _Asked(Exception):
    """Carries the request out of the SDK."""


class _RecordingClient(docker.APIClient):
    def create_container_from_config(self, config: Any, *_: Any, **__: Any) -> NoReturn:
        raise _Asked(json.loads(json.dumps(config)))


def request_of(image: str, command: Any, arguments: Mapping[str, Any]) -> CreateRequest:
    """Return the request that the SDK makes of the arguments of `containers.run`."""
    client = docker.DockerClient(version=DEFAULT_DOCKER_API_VERSION)
    client.api = _RecordingClient(version=DEFAULT_DOCKER_API_VERSION)
    for_create = {name: value for name, value in arguments.items() if name not in _ONLY_OF_RUN}
    try:
        client.containers.create(image, command, **for_create)
    except _Asked as asked:
        return CreateRequest(asked.args[0], arguments.get("platform") or "")
    raise EngineError("the Docker SDK made no request", fix="install version 7 of it")


def environment_from(arguments: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the SDK's `environment` argument as a mapping of texts."""
    given = arguments.get("environment") or {}
    if not isinstance(given, Mapping):
        pairs = (line.partition("=") for line in given)
        given = {name: value if equals else None for name, equals, value in pairs}
    found: dict[str, str | None] = {}
    for name, value in given.items():
        if isinstance(value, bytes):
            value = os.fsdecode(value)
        found[name] = None if value is None else str(value)
    return found


def tmpfs_from(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return the options of each tmpfs by its path. The SDK takes a mapping or a list."""
    given = arguments.get("tmpfs") or {}
    if isinstance(given, Mapping):
        return dict(given)
    return {path: options for path, _, options in (spec.partition(":") for spec in given)}


def binds_from(arguments: Mapping[str, Any]) -> list[str]:
    """Return the SDK's `volumes` argument as `-v` values."""
    from docker.utils import convert_volume_binds

    return list(convert_volume_binds(arguments.get("volumes") or []))
