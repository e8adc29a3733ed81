"""The Python API: the Docker SDK's `containers.run`, with warm caches."""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import docker
import docker.errors
import docker.types
from docker.models.images import Image as SdkImage

from warmcontainer.arguments.run_args import Flag
from warmcontainer.config.warm_up_command import WarmUp
from warmcontainer.engine import endpoint, sdk, sdk_arguments
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import EngineError, InputError, StoreError, UsageError, WorkloadFailed
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.records import Purpose
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.plan_container import plan_container
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import Setup
from warmcontainer.start.before_start import ready_to_start
from warmcontainer.start.fallback import Fallback
from warmcontainer.text.reporter import Reporter

_log = logging.getLogger("warmcontainer")
_say = Reporter(_log.info, _log.warning)
_IDENTITY = (
    *("name", "ports", "publish_all_ports", "detach", "restart_policy", "labels", "mac_address"),
    *("remove", "auto_remove", "stdout", "stderr", "stream", "stdin_open", "tty"),
    "networking_config",
)
_KEYWORDS = {"Init": "init", "IpcMode": "ipc_mode", "ShmSize": "shm_size"}


class Plan(NamedTuple):
    """What to add to a container so that it uses its caches."""

    environment: dict[str, str]
    volumes: dict[str, dict[str, str]]
    """In the form that the SDK's `volumes` argument takes."""
    warnings: tuple[str, ...]

    def apply(self, **kwargs: Any) -> dict[str, Any]:
        """Return the keyword arguments for `containers.run` or `create`, with the caches added."""
        mounts = [
            (Mount(volume["bind"], source, "ro" in volume["mode"]), volume["mode"])
            for source, volume in self.volumes.items()
        ]
        return _with_additions(kwargs, mounts, self.environment)


def run(
    image: str | SdkImage,
    command: str | list[str] | None = None,
    stdout: bool = True,
    stderr: bool = False,
    remove: bool = False,
    *,
    client: docker.DockerClient | None = None,
    warm_name: str | None = None,
    warm_up: str | None = None,
    warm_enable: str | Iterable[str] = (),
    warm_snapshot: bool = False,
    **kwargs: Any,
) -> Any:
    """Take what `client.containers.run` takes and return what it returns, with warm caches.

    If the cache cannot be set up, this logs a warning and runs the container without it.
    """
    client = client or _connect(image)
    with contextlib.ExitStack() as held:
        with Fallback((), _say) as fallback:
            setup = _setup(client, image, warm_name, warm_up, warm_enable)
            fallback.settings = setup.settings
            planned = _ready(held, client, setup, image, command, kwargs)
            given, kwargs = kwargs, _applied(planned, kwargs)
            if warm_snapshot:
                request = sdk_arguments.request_of(_reference(image), command, given)
                kwargs = _resuming(kwargs, request, planned)
        run_container: Any = client.containers.run
        return run_container(image, command, stdout, stderr, remove, **kwargs)


def plan(
    image: str | SdkImage,
    command: str | list[str] | None = None,
    *,
    client: docker.DockerClient | None = None,
    warm_name: str | None = None,
    warm_up: str | None = None,
    warm_enable: str | Iterable[str] = (),
    **kwargs: Any,
) -> Plan:
    """Get the caches ready for a container that you start yourself, with the same `kwargs`.

    Raises WarmcontainerError if they cannot be set up.
    """
    client = client or _connect(image)
    with contextlib.ExitStack() as held, sdk.explained():
        setup = _setup(client, image, warm_name, warm_up, warm_enable)
        planned = _ready(held, client, setup, image, command, kwargs, is_handed_out=True)
    volumes = {
        mount.source: {"bind": mount.target, "mode": _mode(mount, planned)}
        for mount in planned.mounts()
    }
    return Plan(dict(planned.plan.environment), volumes, planned.plan.warnings)


def _connect(image: str | SdkImage) -> docker.DockerClient:
    """Return a client for the engine that the settings choose."""
    try:
        return sdk.connect(Setup.load(_reference(image)).engine.endpoint)
    except (InputError, StoreError, UsageError):  # These are met again, and handled, later.
        return sdk.connect(endpoint.locate())


def _reference(image: str | SdkImage) -> str:
    """Return the name by which an image's settings and cache are found."""
    return image if isinstance(image, str) else next(iter(image.tags), str(image.id))


def _setup(
    client: docker.DockerClient,
    image: str | SdkImage,
    name: str | None,
    warm_up: str | None,
    enable: str | Iterable[str],
) -> Setup:
    """Load the setup, with the `warm_` arguments as flags and the caller's client as the engine."""
    options = {"--warm-name": name, "--warm-up": warm_up}
    flags = [Flag(flag, value) for flag, value in options.items() if value is not None]
    enabled = [enable] if isinstance(enable, str) else enable
    flags += [Flag("--warm-enable", kind) for kind in enabled]
    setup = Setup.load(_reference(image), flags)
    return setup._replace(engine=sdk.SdkEngine(client, setup.engine.endpoint.cli))


def _ready(
    held: contextlib.ExitStack,
    client: docker.DockerClient,
    setup: Setup,
    image: str | SdkImage,
    command: str | list[str] | None,
    kwargs: Mapping[str, Any],
    *,
    is_handed_out: bool = False,
) -> Planned:
    """Pull the image if need be, plan the container, and hold its cache until `held` closes."""

    def run_warm_up(planned: Planned, warm_up: WarmUp) -> None:
        if setup.settings.ready and warm_up.entrypoint is None:
            raise WorkloadFailed("is a server, which only the command line can warm")
        like = {key: value for key, value in kwargs.items() if key not in _IDENTITY}
        if warm_up.entrypoint is not None:
            like["entrypoint"] = [warm_up.entrypoint]
        with scratch(setup.store, setup.engine) as space:
            like = _applied(planned, {**like, "labels": dict(space.labels)})
            container = client.containers.create(image, list(warm_up.command), **like)
            try:
                container.start()
            except docker.errors.APIError as error:
                raise WorkloadFailed(f"did not start: {error.explanation}") from error
            if status := container.wait()["StatusCode"]:
                raise WorkloadFailed(f"exited with status {status}", status)

    exact = image if isinstance(image, str) else str(image.id)
    platform = kwargs.get("platform") or ""
    found = setup.open().engine.image(exact, platform)
    if found is None:
        client.images.pull(exact, platform=kwargs.get("platform"))
        found = setup.engine.image(exact, platform)
    if found is None:
        raise EngineError(f"the engine has no image {exact}", fix="pull or build it")
    request = sdk_arguments.request_of(_reference(image), command, kwargs)
    purpose = Purpose(
        nonce=os.urandom(8).hex() if is_handed_out else "", is_handed_out=is_handed_out
    )
    planned = plan_container(setup, request.container(found), found, purpose, scans=False)
    # The container may well outlive this call, so the engine is asked whether it still runs.
    ready = held.enter_context(ready_to_start(planned, run_warm_up, _say, detached=True))
    ready.do_tasks()
    return ready.planned


def _applied(planned: Planned, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the SDK's keyword arguments with the plan's mounts and variables added."""
    mounts = [(mount, _mode(mount, planned)) for mount in planned.mounts()]
    labels = kwargs.get("labels") or {}
    labels = dict(labels) if isinstance(labels, Mapping) else dict.fromkeys(labels, "")
    labelled = {**kwargs, "labels": labels | planned.labels()}
    return _with_additions(labelled, mounts, planned.plan.environment)


def _resuming(kwargs: dict[str, Any], request: CreateRequest, planned: Planned) -> dict[str, Any]:
    """Return the SDK's keyword arguments for a container that resumes a snapshot, if one fits."""
    from warmcontainer.snapshot import service

    added = service.additions(request, planned, _say, "snapshot")
    if added is None:
        return kwargs
    mounts = [(mount, _mode(mount, planned)) for mount in added.mounts]
    kwargs = _with_additions(kwargs, mounts, added.variables)
    kwargs |= {_KEYWORDS[field]: value for field, value in added.host.items()}
    if added.health_check:
        kwargs["healthcheck"] = {
            **(request.body.get("Healthcheck") or {}),
            "Test": added.health_check,
        }
    return kwargs | {"labels": kwargs["labels"] | added.labels}


def _mode(mount: Mount, planned: Planned) -> str:
    """Return the options that `-v` takes for the mount."""
    return ("ro" if mount.read_only else "rw") + (",z" if planned.info.selinux else "")


def _with_additions(
    kwargs: Mapping[str, Any], added: Iterable[tuple[Mount, str]], environment: Mapping[str, str]
) -> dict[str, Any]:
    """Return the SDK's keyword arguments with more variables, and more mounts with their modes."""
    binds, mounts = sdk_arguments.binds_from(kwargs), list(kwargs.get("mounts") or ())
    tmpfs = {}
    for mount, mode in added:
        if not mount.source:
            tmpfs[mount.target] = mount.tmpfs.removeprefix(f"{mount.target}:")
        elif ":" in mount.source + mount.target:
            kind: Any = "bind" if mount.source.startswith("/") else "volume"
            mounts.append(docker.types.Mount(mount.target, mount.source, kind, mount.read_only))
        else:
            binds.append(f"{mount.source}:{mount.target}:{mode}")
    variables = {**sdk_arguments.environment_from(kwargs), **environment}
    result = {**kwargs, "environment": variables, "volumes": binds, "mounts": mounts}
    if tmpfs:
        result["tmpfs"] = sdk_arguments.tmpfs_from(kwargs) | tmpfs
    return result
