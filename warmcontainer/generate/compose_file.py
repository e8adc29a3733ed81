"""`generate compose`: a whole file for an image, or an override for a project."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from warmcontainer.config.settings import nearest, parsed
from warmcontainer.config.warm_up_command import AUTO, WarmUp, parse_warm_up
from warmcontainer.errors import InputError, UsageError
from warmcontainer.generate import compose_snapshot, deployment
from warmcontainer.generate.common import DeployedContainer, Options, target_for, target_for_image
from warmcontainer.generate.compose_project import ProjectFiles
from warmcontainer.generate.compose_services import Service
from warmcontainer.generate.deployment import TOOLS, WORKPLACE, Role
from warmcontainer.planner.container import Container
from warmcontainer.text.quoting import for_compose, yaml_data, yaml_line, yaml_text, yaml_words
from warmcontainer.workload import profiles

# A second container with these would clash with the service, or be taken for it.
_IDENTITY = (
    *("build", "container_name", "develop", "labels", "label_file", "mac_address"),
    *("ports", "post_start", "pre_stop", "scale"),
)
_DEPLOY_IDENTITY = ("labels", "replicas", "restart_policy")
_PURPOSES = {
    Role.TOOLS: "Lends a shell to images that have none.",
    Role.PREPARE: "Opens the volumes to any user, and adds the cache entries that the image has.",
    Role.SEED: "Adds the entries of the cache image.",
    Role.PRECOMPILE: "Compiles on every core what the driver's cache lacks, or else does nothing.",
}
_ALL_GPUS = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
_FILTERS = {"yaml": yaml_text, "words": yaml_words}


def whole_file(
    image: str, name: str, user: str, command: str, warm_up: str | None, options: Options
) -> str:
    """Return a compose file with one service for the image."""
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9._-]*", name):
        raise UsageError(
            f"--service: Compose does not accept the name {name!r}",
            fix="use letters, digits, dots, dashes and underscores",
        )
    if not re.fullmatch(r"([\w.-]+(:[\w.-]+)?)?", user):
        raise UsageError(f"--user: {user!r} is not a user", fix="write NAME, UID or UID:GID")
    words = parsed("--command", command, parse_warm_up).command if command else ()
    target = target_for_image(Container(image, user, command=words), options)
    gpus = {"deploy": {"resources": {"reservations": {"devices": [_ALL_GPUS]}}}}
    service = _service(name, target, {"image": image}, gpus, {}, warm_up, options)
    service |= {
        "settings": {"image": image} | ({"user": user} if user else {}),
        "command": [for_compose(word) for word in words],
    }
    profile = target.deployment.profile
    return options.templates.render(
        "compose.yaml.j2", profile.name, _FILTERS, service=service, framework=profile.title
    )


def override(
    project: ProjectFiles,
    names: Sequence[str],
    warm_up: str | None,
    options: Options,
    prepare: compose_snapshot.Prepare | None = None,
) -> str:
    """Return an override that adds caches to the project's GPU services, or to the named ones.

    With `prepare`, they resume their snapshots too.
    """
    services = []
    for service in _chosen(project, names):
        container, spellings = project.container_of(service)
        # Compose names the image of a service that it builds after the project and the service.
        spelled = service.spelled("image") or f"${{COMPOSE_PROJECT_NAME}}-{service.name}"
        reference = service.text("image") or f"{project.name}-{service.name}"
        pinned = deployment.is_pinned(spelled) and "build" not in service.values
        target = target_for(container, options, reference, pinned)
        shared = _shared_with_steps(service, spelled)
        found = _service(
            service.name, target, shared, service.gpu_settings, spellings, warm_up, options
        )
        found["resuming"] = prepare and compose_snapshot.additions(
            service, target.deployment, prepare
        )
        if not any(found[part] for part in ("steps", "environment", "warm_up", "resuming")):
            options.say(f"note: {service.name} sets all its caches itself, and is left as it is")
            continue
        _check_names(found, project)
        if "build" in service.values:
            options.say(
                f"note: `docker compose run {service.name}` now needs its image to exist; "
                "`docker compose up` or `docker compose build` makes it"
            )
        if found["warm_up"] and not project.is_in_one_file(service.name):
            options.say(
                f"note: {service.name} gets no warm-up step, which can extend only one file"
            )
            found["warm_up"] = None
        found["profiles"] = list(dict.fromkeys(_spelled_items(service, "profiles")))
        if found["warm_up"]:
            found["warm_up"] |= _apart_from(service, shared, project)
        services.append(found)
    for warning in dict.fromkeys(project.warnings):
        options.say.warn(warning)
    if not services:
        raise InputError(f"there is nothing to add to {project.path}", fix="use it as it is")
    return options.templates.render(
        "compose.override.yaml.j2",
        profiles.choose((), options.framework).name,
        _FILTERS,
        services=services,
        volumes=list(dict.fromkeys(name for found in services for name in found["volumes"])),
        external=sorted({n for s in services if s["resuming"] for n in s["resuming"]["volumes"]}),
    )


def _chosen(project: ProjectFiles, names: Sequence[str]) -> list[Service]:
    """Return the named services, or else those that ask for a GPU."""
    for name in names:
        if name not in project.service_names:
            raise UsageError(
                f"{project.path} has no service {name!r}",
                fix=f"did you mean {nearest(name, project.service_names)!r}?",
            )
    services = [project.service(name) for name in dict.fromkeys(names or project.service_names)]
    services = [service for service in services if names or service.wants_gpu]
    if not services:
        raise InputError(
            f"no service in {project.path} asks for a GPU", fix="name some with --service"
        )
    for service in services:
        if not service.spelled("image") and "build" not in service.values:
            raise InputError(f"{service.where} has neither `image` nor `build`", fix="add one")
    return services


def _shared_with_steps(service: Service, image: str) -> dict[str, str]:
    """Return what makes another service start the very same image, in the file's own spelling."""
    shared = {key: service.spelled(key) for key in ("platform", "pull_policy")}
    if "build" in service.values:
        shared["pull_policy"] = "never"
    return {"image": image} | {key: value for key, value in shared.items() if value}


def _spelled_items(service: Service, key: str) -> list[str]:
    """Return a list of the service's, with its variables left as they are."""
    service.texts(key)  # Refuses items that are not text.
    return service.items(key)


def _service(
    name: str,
    target: DeployedContainer,
    shared: Mapping[str, str],
    gpu_settings: Mapping[str, Any],
    spellings: Mapping[str, str],
    warm_up: str | None,
    options: Options,
) -> dict[str, Any]:
    """Return what the templates show of one service. Every text in it is escaped for Compose."""

    def spell(path: str) -> str:
        return spellings.get(path) or for_compose(path)

    volumes, tools = target.deployment.volumes, f"{name}-warm-tools"
    steps: list[dict[str, Any]] = []
    for step in target.steps(options):
        mounts = [f"{v.name}:{WORKPLACE}/{v.name}" for v in volumes if step.role != Role.TOOLS]
        if step.needs_tools:
            mounts.append(f"{tools}:{TOOLS}")
        gpu = dict(gpu_settings) if step.needs_gpu else {}
        steps.append(
            {
                "name": f"{name}-warm-{step.role}",
                "purpose": _PURPOSES[step.role],
                "settings": {"image": step.image} if step.image else shared,
                "entrypoint": [for_compose(word) for word in step.command],
                "folders": [[kind, spell(source), place] for kind, source, place in step.folders],
                "mounts": mounts,
                "driver_mounts": list(map(yaml_data, gpu.pop("volumes", ()))),
                "gpu": {key: yaml_data(value) for key, value in gpu.items()},
                "waits_for": [step["name"] for step in steps[-1:]],
            }
        )
    workload = _workload(name, target, warm_up, options)
    return {
        "name": name,
        "environment": {k: for_compose(v) for k, v in target.deployment.plan.environment.items()},
        "mounts": [_mount(v.name, spell(v.target), ":" in v.target) for v in volumes]
        + [
            f"{{type: tmpfs, target: {yaml_line(spell(path))}, tmpfs: {{mode: {0o1777}}}}}"
            for path in target.deployment.plan.throwaway
        ],
        "volumes": [v.name for v in volumes] + [s["name"] for s in steps if s["name"] == tools],
        "steps": steps,
        "waits_for": [step["name"] for step in steps[-1:]],
        "warm_up": workload
        and {
            "name": f"{name}-warm-up",
            "entrypoint": workload.entrypoint,
            "command": [for_compose(word) for word in workload.command],
        },
    }


def _mount(volume: str, target: str, has_colon: bool) -> str:
    """Return a volume's mount as YAML.

    The engine's own copying is off: it skips a used volume, and races on a shared one.
    """
    if has_colon:
        where = f"source: {volume}, target: {yaml_line(target)}"
        return f"{{type: volume, {where}, volume: {{nocopy: true}}}}"
    spec = f"{volume}:{target}:nocopy"
    return yaml_line(spec) if "\n" in spec else yaml_text(spec)


def _workload(
    name: str, target: DeployedContainer, text: str | None, options: Options
) -> WarmUp | None:
    """Return the service's warm-up, or None if it gets none."""
    text = (target.setup.settings.warm_up if text is None else text).strip()
    word, _, framework = text.partition(":")
    if not text:
        return None
    if word != AUTO:
        given = parsed("--warm-up", text, parse_warm_up)
        if target.setup.settings.ready or given.command == target.deployment.facts.image.command:
            options.say(f"note: {name} gets no warm-up step, because a server's would never end")
            return None
        return given
    if not framework and not target.knows_framework:
        raise UsageError(
            f"--warm-up auto: cannot tell the framework of {name} without its image",
            fix="pull or build the image, or give --framework",
        )
    profile = profiles.named(framework) if framework else target.deployment.profile
    workload = profiles.workload(profile, target.programs, options.templates.read)
    if workload is None:
        options.say.warn(f"no built-in warm-up can run in {name}; give --warm-up a command")
    return workload


def _apart_from(
    service: Service, shared: Mapping[str, str], project: ProjectFiles
) -> dict[str, Any]:
    """Return how the warm-up differs from the service that it extends.

    It extends the service so that none of that one's settings or secrets are written out.
    """
    return {
        "file": for_compose(os.path.basename(project.path)),
        "settings": shared if "build" in service.values else {},
        "resets": [key for key in _IDENTITY if key in service.values],
        "deploy_resets": [k for k in _DEPLOY_IDENTITY if service.nested("deploy", k) is not None],
        "networks": list(service.values.get("networks", ())),
    }


def _check_names(found: Mapping[str, Any], project: ProjectFiles) -> None:
    """Raise InputError if the project has a service with the name of a step."""
    for added in filter(None, [*found["steps"], found["warm_up"]]):
        if added["name"] in project.service_names:
            raise InputError(
                f"{project.path} has a service called {added['name']} already",
                fix="rename it, or generate from the file that does not have it",
            )
