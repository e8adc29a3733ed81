"""Keep Compose from recreating a container because of us.

Compose recreates a container when its service's definition changes, and what we add is a part of
that. So each container carries our additions in a label. While its service and image are
unchanged it gets exactly those again, whatever has become of our settings, store or version.
"""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from warmcontainer.errors import InputError
from warmcontainer.launch.compose.override import in_memory
from warmcontainer.launch.compose.prefetch import Row
from warmcontainer.launch.compose.project import Project
from warmcontainer.planner.keys import digest
from warmcontainer.store.root import read_json
from warmcontainer.text.quoting import for_compose

LABEL = "io.warmcontainer.compose"
FORMAT_VERSION = 1
_COMPOSE = "com.docker.compose"
# Compose's own hash of a service leaves these out.
_NOT_HASHED = ("build", "pull_policy", "scale", "depends_on", "profiles")

Additions = dict[str, Any]
"""What our override says of one service."""


class Kept(NamedTuple):
    """A service whose containers Compose has no reason of its own to recreate."""

    additions: Additions
    running: int


def labelled(additions: Additions, service: Mapping[str, Any]) -> Additions:
    """Return the additions with a label that records them, and the service they are for."""
    record = {"format": FORMAT_VERSION, "service": _fingerprint(service), "additions": additions}
    return _with_label(additions, json.dumps(record, sort_keys=True))


def _with_label(additions: Additions, text: str) -> Additions:
    return additions | {"labels": {**additions.get("labels", {}), LABEL: for_compose(text)}}


def containers_by_service(project: Project) -> dict[str, list[Row]]:
    """Return the project's containers, stopped ones too, without those of `compose run`."""
    found: dict[str, list[Row]] = {}
    for row in project.containers:
        labels = row.get("Labels") or {}
        name = labels.get(f"{_COMPOSE}.service")
        if name in project.services and labels.get(f"{_COMPOSE}.oneoff") != "True":
            found.setdefault(name, []).append(row)
    return found


def is_ours(row: Row) -> bool:
    """Return whether we have added anything to the container."""
    return LABEL in row["Labels"] or bool(_unlabelled_additions(row))


def kept_services(project: Project, rows: Mapping[str, list[Row]]) -> dict[str, Kept]:
    """Return the services that Compose would leave alone, each with the additions that it has.

    Call it once the images have been built and pulled.
    """
    current = {
        name: [row for row in found if _has_current_image(project, name, row)]
        for name, found in rows.items()
        if not _is_made_anew(project, name)
    }
    additions: dict[str, Additions] = {}
    unlabelled: dict[str, Row] = {}
    for name, found in current.items():
        for row in found:
            if LABEL not in row["Labels"]:
                unlabelled[name] = row
            elif (recorded := _recorded_additions(row, project.services[name])) is not None:
                additions[name] = recorded
    unlabelled = {name: row for name, row in unlabelled.items() if name not in additions}
    for name in _unchanged(project, unlabelled):
        additions[name] = _unlabelled_additions(unlabelled[name])
    return {
        name: Kept(added, sum(row["State"] == "running" for row in current[name]))
        for name, added in additions.items()
    }


def _is_made_anew(project: Project, name: str) -> bool:
    """Return whether the line's own flags give the service a new container."""
    line = project.line
    is_named = name in line.named_services or not line.named_services
    if line.subcommand == "run":
        return is_named  # It gets a container of its own, and the service's are left alone.
    if not is_named:
        return line.is_on("--always-recreate-deps")
    return line.is_on("--force-recreate", "-V", "--renew-anon-volumes")


def _has_current_image(project: Project, name: str, row: Row) -> bool:
    """Return whether the container runs the build that its service names now."""
    image = project.image_of(name)
    if image is None or row["ImageID"] == image.id.partition("#")[0]:
        return image is not None
    # A rebuild can change the ID alone, which Compose may overlook.
    former = project.engine.image(row["ImageID"])
    return former is not None and former.build == image.build


def _recorded_additions(row: Row, service: Mapping[str, Any]) -> Additions | None:
    """Return the additions in the container's label, or None if its service has changed since."""
    with contextlib.suppress(ValueError):
        text = row["Labels"][LABEL]
        match json.loads(text):
            case {"service": str(made_for), "additions": dict(additions)}:
                if made_for == _fingerprint(service):
                    return _with_label(additions, text)
    return None


def _fingerprint(service: Mapping[str, Any]) -> str:
    """Return a digest of what Compose compares when it decides to recreate a container."""
    hashed = {key: value for key, value in service.items() if key not in _NOT_HASHED}
    if "deploy" in hashed:
        hashed["deploy"] = {k: v for k, v in hashed["deploy"].items() if k != "replicas"}
    return digest({key: value for key, value in hashed.items() if not key.startswith("x-")})


def _unlabelled_additions(row: Row) -> Additions:
    """Return our additions to a container without our label.

    Plain Compose added nothing. Release 3cfa368 left its additions in the last file.
    """
    labels = row["Labels"]
    path = labels.get(f"{_COMPOSE}.project.config_files", "").rpartition(",")[2]
    match read_json(path) if "/memos/compose-" in path else None:
        case {"services": dict(services)}:
            additions = services.get(labels[f"{_COMPOSE}.service"], {})
            return dict(additions) if "volumes" in additions and "labels" not in additions else {}
    return {}


def _unchanged(project: Project, rows: Mapping[str, Row]) -> set[str]:
    """Return those of the services whose hash is still the one on their container."""
    # The hash of a service that refers to another holds that one's container ID, so it cannot be
    # worked out beforehand.
    found = {name for name in rows if _refers_to_another(project.services[name])}
    if found == set(rows):
        return found
    import subprocess

    override = in_memory({"services": {name: _unlabelled_additions(r) for name, r in rows.items()}})
    asked = ("config", f"--hash={','.join(rows)}")
    # Some versions hash a service without its env files, unless they have been read in already.
    files = [f"--file={path}" for path in (in_memory(json.loads(project.config)), override)]
    resolved = subprocess.run(
        [*project.line.program, *files, "--profile=*", f"--project-name={project.name}", *asked],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    hashes = resolved.stdout.split()
    with contextlib.suppress(InputError):
        hashes += project.line.ask(*asked, added_file=override).answer().split()
    if not hashes:
        return set(rows)
    return found | {
        n for n, r in rows.items() if r["Labels"].get(f"{_COMPOSE}.config-hash") in hashes
    }


def _refers_to_another(service: Mapping[str, Any]) -> bool:
    """Return whether the service shares another's volumes, network, IPC or processes."""
    modes: Iterable[str] = (service.get(key, "") for key in ("network_mode", "ipc", "pid"))
    return bool(service.get("volumes_from")) or any(mode.startswith("service:") for mode in modes)
