"""Read what a Compose service asks of its container, for `generate compose`."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

from warmcontainer.planner.container import (
    Container,
    UserMount,
    clean_path,
    parse_volume,
    with_service_gpus,
)

Text = Callable[[Any, str], str]
"""Turns a value, and the key that it stands under, into the text that Compose would use."""

_FILE_FOLDERS = {"configs": "/", "secrets": "/run/secrets"}


def read_service(service: Mapping[str, Any], text: Text) -> Container:
    """Return its mounts, command, stdin and GPUs. The caller adds the image, user and variables."""
    mounts = [
        UserMount(clean_path(text(spec, "tmpfs").split(":")[0]))
        for spec in service.get("tmpfs") or ()
    ]
    mounts += [_volume(item, text) for item in service.get("volumes") or ()]
    for section, folder in _FILE_FOLDERS.items():
        for item in service.get(section) or ():
            fields = item if isinstance(item, dict) else {"source": item}
            name, target = (text(fields.get(key), section) for key in ("source", "target"))
            mounts.append(UserMount(clean_path(target or name, folder), name or "?", True))
    entrypoint = service.get("entrypoint")
    container = Container(
        image="",
        mounts=tuple({mount.target: mount for mount in mounts}.values()),
        entrypoint=None if entrypoint is None else _words(entrypoint, text, "entrypoint"),
        command=_words(service.get("command"), text, "command"),
        runtime=text(service.get("runtime"), "runtime"),
        interactive=text(service.get("stdin_open"), "stdin_open").lower() == "true",
    )
    resources = (service.get("deploy") or {}).get("resources") or {}
    requests = [
        (resources.get("reservations") or {}).get(k) for k in ("devices", "generic_resources")
    ]
    reserved = [text(word, "deploy") for word in _scalars(requests)]
    devices = [text(word, "devices") for word in _scalars(service.get("devices"))]
    return with_service_gpus(container, service.get("gpus"), reserved, devices)


def _volume(item: Any, text: Text) -> UserMount:
    """Read one item of a service's `volumes`, in its short or its long form."""
    if not isinstance(item, dict):
        # A source from a variable that only production sets is still a source.
        spec = text(item, "volumes")
        return parse_volume(f"?{spec}" if spec.startswith(":") else spec)
    target, source, read_only = (
        text(item.get(key), "volumes") for key in ("target", "source", "read_only")
    )
    return UserMount(clean_path(target), source, read_only.lower() == "true")


def _words(command: Any, text: Text, key: str) -> tuple[str, ...]:
    """Return a command as words, whether it is given as a list or as one text."""
    if isinstance(command, list):
        return tuple(text(word, key) for word in command)
    try:
        return tuple(shlex.split(text(command, key)))
    except ValueError:
        return (text(command, key),)


def _scalars(value: Any) -> list[Any]:
    """Return every plain value inside nested lists and mappings."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [word for item in value for word in _scalars(item)]
    return [] if value is None else [value]
