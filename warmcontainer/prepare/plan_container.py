"""Gather the facts about one container, and make its plan. Every command starts here."""

import contextlib
import os
import threading
from collections.abc import Callable

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.config.warm_up_command import AUTO
from warmcontainer.engine import docker_cli
from warmcontainer.engine.client import Engine
from warmcontainer.engine.env_files import read_env_files
from warmcontainer.errors import EngineError, UsageError
from warmcontainer.planner import container as containers
from warmcontainer.planner import legacy_keys
from warmcontainer.planner.container import Container, UserMount
from warmcontainer.planner.facts import Facts, Image, Machine
from warmcontainer.planner.records import CachePlan, Purpose, Use
from warmcontainer.prepare import image_facts
from warmcontainer.prepare.engine_volumes import EngineVolumes
from warmcontainer.prepare.host_folders import HostFolders
from warmcontainer.prepare.keeper import Keeper
from warmcontainer.prepare.planned import Planned, traced_plan
from warmcontainer.prepare.setup import Setup
from warmcontainer.system import trace


def require_image(args: RunArgs) -> None:
    """Raise UsageError unless the line clearly names an image."""
    if not args.understood:
        raise UsageError(
            f"cannot find the image: `docker run` does not know one of {list(args.options)}",
            fix="correct that flag, or write it as --flag=value",
        )
    if not args.image:
        raise UsageError("no image was given", fix="write it after the options")


def find_image(setup: Setup, args: RunArgs) -> Image:
    """Inspect the image, first pulling it if `docker run` would."""
    policy = args.last("--pull") or "missing"
    platform = args.last("--platform") or os.environ.get("DOCKER_DEFAULT_PLATFORM", "")
    image = setup.engine.image(args.image, platform)
    if setup.store.read_only:
        return image or Image()
    if policy == "always" or (policy == "missing" and image is None):
        pulled = docker_cli.pull(setup.engine, args)
        image = setup.engine.image(args.image, platform) if pulled else None
    if image is None:
        raise EngineError(
            f"the engine has no image {args.image}{platform and f' for {platform}'}",
            fix="check its name, or pull or build it",
        )
    return image


def plan_for_args(setup: Setup, args: RunArgs, *, scans: bool = True) -> Planned:
    """Plan the container of a `docker run` line, pulling its image if need be.

    `setup` must be open.
    """
    require_image(args)
    container = containers.from_args(args, read_env_files(args), os.environ)
    return plan_container(setup, container, find_image(setup, args), scans=scans)


def plan_container(
    setup: Setup,
    container: Container,
    image: Image,
    purpose: Purpose = Purpose(),  # noqa: B008
    *,
    scans: bool = True,
) -> Planned:
    """Gather the facts about a container that this host will start or bake, and plan it.

    Without `scans`, this waits for an image's first scan only if a warm-up needs it. A scan of a
    large image takes a minute, and only TensorFlow's XLA caches depend on it.
    """
    trace.hide([*container.env.values(), *container.secrets])
    info, storage = setup.engine.info(setup.store), storage_of(setup)
    # On a first run, asking NVML takes as long as looking into the image.
    await_machine = _in_background(setup.machine)
    borrowed = [m for name in container.volumes_from for m in _mounts_of(setup.engine, name)]
    container = container._replace(mounts=(*borrowed, *container.mounts))
    may_wait = _warm_up_needs_scan(setup, container) or (scans and storage.is_on_host)
    facts = storage.complete(_facts(setup, container, image, purpose, may_wait, await_machine))
    return Planned(setup, info, storage, facts, traced_plan(setup, facts, purpose), purpose)


def plan_file(
    setup: Setup, container: Container, image: Image, purpose: Purpose, *, scans: bool
) -> tuple[Facts, CachePlan]:
    """Plan a container of a generated file. Nothing of this host goes into that plan."""
    trace.hide([*container.env.values(), *container.secrets])
    may_wait = scans or _warm_up_needs_scan(setup, container)
    seen = _facts(setup, container, image, purpose, may_wait, Machine)
    # Its names must not change with a rebuild, or with the engine that made it.
    image_id = container.image.rpartition("@")[2] if purpose.pinned else ""
    facts = legacy_keys.with_first_keys(seen._replace(image=image._replace(id=image_id)))
    return facts, traced_plan(setup, facts, purpose)


def storage_of(setup: Setup) -> Keeper:
    """Return where this engine's containers keep their caches."""
    return HostFolders(setup) if setup.engine.info(setup.store).local else EngineVolumes(setup)


def _facts(
    setup: Setup,
    container: Container,
    image: Image,
    purpose: Purpose,
    may_wait_for_scan: bool,
    machine: Callable[[], Machine],
) -> Facts:
    """Build the facts of the image and the machine. Those of the storage depend on these."""
    if image.id:
        contents = image_facts.contents_of(setup, container, image, setup.settings.selected_kinds())
    else:
        contents = image_facts.assumed_contents(container, purpose.use == Use.FILE)
    scan = image_facts.scan_of(setup, image, may_wait=may_wait_for_scan)
    return Facts(container, image, machine(), **contents._asdict(), **scan._asdict())


def _warm_up_needs_scan(setup: Setup, container: Container) -> bool:
    """Return whether the warm-up is built in, or would fill TensorFlow's XLA caches."""
    warm_up = setup.settings.warm_up
    is_tensorflow = bool(warm_up) and "tensorflow" in f"{container.image} {warm_up}".lower()
    return is_tensorflow or warm_up.partition(":")[0] == AUTO


def _in_background(ask: Callable[[], Machine]) -> Callable[[], Machine]:
    """Start `ask` on a thread, and return a function that waits for its answer.

    `concurrent.futures` would do this, but imports `logging`, which costs every start 14 ms.
    """
    answer: Machine | None = None

    def run() -> None:
        nonlocal answer
        with contextlib.suppress(Exception):  # `wait` meets a failure again, and reports it.
            answer = ask()

    def wait() -> Machine:
        thread.join()
        return answer or ask()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return wait


def _mounts_of(engine: Engine, spec: str) -> list[UserMount]:
    """Return the mounts that a `--volumes-from` value brings in."""
    name, _, mode = spec.partition(":")
    details = engine.container(name)
    return [
        UserMount(mount["Destination"], mount["Source"], mode == "ro" or not mount["RW"])
        for mount in details.get("Mounts") or ()
    ]
