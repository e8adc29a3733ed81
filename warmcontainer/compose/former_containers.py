"""Keep Compose from recreating, unasked, the containers of releases up to c591ac1.

Those releases added the caches in one more file, so Compose now finds their services changed.
"""

from collections.abc import Mapping
from typing import Any

from warmcontainer.compose.project import Project
from warmcontainer.errors import UsageError

_COMPOSE = "com.docker.compose"


def refuse_to_recreate(project: Project, project_label: str) -> None:
    """Raise if the line would replace such a container, and does not say so."""
    from warmcontainer.engine.client import Engine

    engine = Engine(project.line.engine)
    rows = engine.containers(project_label, stopped_too=True) if project_label else []
    services = {row["Labels"][f"{_COMPOSE}.service"] for row in rows if _is_former(row)}
    words = set(project.line.words)
    if not services or "--no-recreate" in words:
        return
    named = words & set(project.service_names())
    services &= named if named and "--no-deps" in words else set(project.service_names(*named))
    if "--force-recreate" in words or "run" in words:  # `run` leaves the named service alone.
        services -= named or services
    if names := " ".join(sorted(services)):
        raise UsageError(
            f"Compose would recreate {names}, because an earlier release gave the caches in "
            "another way; no container was changed",
            fix="once their own files can go, run `warmcontainer compose up -d --force-recreate "
            f"{names}`; until then, add --no-recreate to `up`, or --no-deps to `run`",
        )


def _is_former(row: Mapping[str, Any]) -> bool:
    labels = row["Labels"]
    files = labels.get(f"{_COMPOSE}.project.config_files", "")
    is_ours = "io.warmcontainer.compose" in labels or "/memos/compose-" in files
    targets = (mount["Destination"] for mount in row.get("Mounts") or ())
    has_caches = any(target.startswith("/var/cache/warmcontainer/") for target in targets)
    return is_ours and has_caches and labels.get(f"{_COMPOSE}.oneoff") != "True"
