"""What `generate compose --snapshot` adds to a service."""

from collections.abc import Callable
from typing import Any

from warmcontainer.generate.compose_services import Service
from warmcontainer.generate.deployment import Deployment
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.snapshot import health
from warmcontainer.snapshot.line import Additions, Line
from warmcontainer.text.quoting import for_compose, yaml_line, yaml_words

Prepare = Callable[[str], tuple[Line, Additions]]
"""Gives the line of the service of that name, and what its containers need to resume."""
_KEYS = {"Init": "init", "IpcMode": "ipc", "ShmSize": "shm_size"}


def additions(service: Service, deployment: Deployment, prepare: Prepare) -> dict[str, Any]:
    """Return what the template shows. Every text in it is escaped for Compose."""
    line, added = prepare(service.name)
    # The program goes on using each cache that it had. A file can keep only some of those.
    kept = [*(volume.target for volume in deployment.volumes), *deployment.plan.throwaway]
    lacking = [path for path in line.cache_folders if path not in kept]
    mounts = [mount for mount in (*added.mounts, *map(Mount, lacking)) if mount.target not in kept]
    settings = {_KEYS[field]: str(value).lower() for field, value in added.host.items()}
    settings["tmpfs"] = f"[{yaml_words([for_compose(m.tmpfs) for m in mounts if not m.source])}]"
    settings["labels"] = f"[{yaml_words([f'{k}={v}' for k, v in added.labels.items()])}]"
    if check := _health_check(service, line):
        settings["healthcheck"] = f"{{test: [{yaml_words(check)}]}}"
    return {
        "environment": added.variables,
        "mounts": [_mount(mount) for mount in mounts if mount.source],
        "settings": settings,
        "volumes": [mount.source for mount in mounts if mount.source[:1] not in ("", "/")],
    }


def _mount(mount: Mount) -> str:
    source, target = (yaml_line(for_compose(path)) for path in (mount.source, mount.target))
    kind = "bind, bind: {create_host_path: true}" if mount.source.startswith("/") else "volume"
    return f"{{type: {kind}, source: {source}, target: {target}, read_only: true}}"


def _health_check(service: Service, line: Line) -> list[str]:
    """The service's own keeps its spelling, so that no variable's value is written out."""
    check = line.request.health_check(line.planned.facts.image)
    spelled = service.nested("healthcheck", "test")
    if check and spelled:
        return health.held(["CMD-SHELL", spelled] if isinstance(spelled, str) else spelled, False)
    return health.held([for_compose(word) for word in check], has_shell=False)
