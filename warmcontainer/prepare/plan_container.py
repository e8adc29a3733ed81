"""Gather the facts about one container, and make its plan. Every command starts here."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from warmcontainer.engine import docker_cli
from warmcontainer.engine.client import Engine, EngineInfo
from warmcontainer.engine.env_files import read_env_files
from warmcontainer.engine.scratch import idle_container
from warmcontainer.errors import EngineError, StoreError, UsageError
from warmcontainer.planner import container as containers
from warmcontainer.planner.container import Container, UserMount
from warmcontainer.planner.facts import Account, Facts, Image, Machine, find_account
from warmcontainer.planner.keys import digest, volume_name
from warmcontainer.planner.kinds import Kind
from warmcontainer.planner.plan import CachePlan, make_plan, paths_to_probe
from warmcontainer.planner.run_args import RunArgs
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.ledger import Ledger


class Planned(NamedTuple):
    setup: Setup
    info: EngineInfo
    facts: Facts
    plan: CachePlan

    @property
    def cache(self) -> CacheFolder:
        return CacheFolder(self.setup.store, self.plan.name)

    @property
    def ledger(self) -> Ledger | None:
        slot = self.plan.driver_slot
        return Ledger(self.cache, slot.part, self.facts.image.id) if slot else None

    @property
    def has_gpu(self) -> bool:
        return containers.has_gpu(self.facts.container, self.facts.env, self.info.default_runtime)

    def sources(self) -> dict[str, str]:
        """The host folder or engine volume for each path in the container."""
        return {
            target: self.cache.data_path(part)
            if self.info.local
            else volume_name(self.plan.name, part)
            for target, part in self.plan.mounts.items()
        }

    def docker_flags(self) -> list[str]:
        words = []
        for target, source in self.sources().items():
            # `-v` lets a container restart after its cache was deleted, but cannot say a colon.
            if ":" in source + target:
                fields = (f"source={source}", f"target={target}")
                quoted = ",".join('"' + field.replace('"', '""') + '"' for field in fields)
                words += ["--mount", f"type={'bind' if self.info.local else 'volume'},{quoted}"]
            else:
                words += ["-v", f"{source}:{target}{':z' if self.info.selinux else ''}"]
        return words + self.environment_flags()

    def environment_flags(self) -> list[str]:
        return [word for pair in self.plan.environment.items() for word in ("-e", "=".join(pair))]


def require_image(args: RunArgs) -> None:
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
    image = setup.engine.image(args.image)
    if setup.store.read_only:
        return image or Image()
    if policy == "always" or (policy == "missing" and image is None):
        image = setup.engine.image(args.image) if docker_cli.pull(setup.engine, args) else None
    if image is None:
        raise EngineError(
            f"the engine has no image {args.image}", fix="check its name, or pull or build it"
        )
    return image


def plan_for_args(setup: Setup, args: RunArgs) -> Planned:
    """`setup` must be open."""
    require_image(args)
    container = containers.from_args(args, read_env_files(args), os.environ)
    return plan_for(setup, container, find_image(setup, args))


def plan_for(setup: Setup, container: Container, image: Image) -> Planned:
    store, engine, settings = setup
    info = engine.info(store)
    # On a first run, asking NVML takes as long as looking into the image.
    machines: list[Machine] = []
    asking = threading.Thread(target=lambda: machines.extend(_quietly(setup.machine)), daemon=True)
    asking.start()
    borrowed = [mount for name in container.volumes_from for mount in _mounts_of(engine, name)]
    facts = Facts(container._replace(mounts=(*borrowed, *container.mounts)), image)
    wanted = settings.kinds()
    facts = _look_inside(setup, facts, wanted) if image.id else _without_image(facts)
    asking.join()
    facts = facts._replace(machine=machines[0] if machines else setup.machine())
    return replan(Planned(setup, info, facts, CachePlan("", (), {})))


def replan(planned: Planned) -> Planned:
    """Plan with what the image's scan found, if it has been scanned by now."""
    store, _, settings = planned.setup
    facts = planned.facts
    match store.recall(f"summary-{facts.image.id}"):
        case [dict(frameworks), str(old_math)]:
            versions = {name: str(version) for name, version in frameworks.items()}
            facts = facts._replace(frameworks=versions, old_math=old_math)
    plan = make_plan(facts, settings.kinds(), settings.get("name"))
    return planned._replace(facts=facts, plan=plan)


def _quietly(ask: Callable[[], Machine]) -> list[Machine]:
    """A failure is left for the main thread to meet again and report."""
    try:
        return [ask()]
    except Exception:
        return []


def _mounts_of(engine: Engine, spec: str) -> list[UserMount]:
    name, _, mode = spec.partition(":")
    details = engine.call("GET", f"/containers/{name}/json") or {}
    return [
        UserMount(mount["Destination"], mount["Source"], mode == "ro" or not mount["RW"])
        for mount in details.get("Mounts") or ()
    ]


def _without_image(facts: Facts) -> Facts:
    return facts._replace(account=find_account(facts.user, ""))


def _look_inside(setup: Setup, facts: Facts, wanted: Sequence[Kind]) -> Facts:
    """Add the container's account, and the caches that the image ships. Once an image and user."""
    store, engine, _ = setup
    key = f"inside-{digest([facts.image.id, facts.user])}"
    surveyed: dict[str, str] = {}
    with contextlib.suppress(TypeError, KeyError, ValueError):
        memo = store.recall(key)
        facts, surveyed = facts._replace(account=Account(*memo["account"])), dict(memo["paths"])
        if all(
            f"{path}:{whole}" in surveyed for path, whole in paths_to_probe(facts, wanted).items()
        ):
            return _with_shipped(facts, wanted, surveyed)
    from warmcontainer.scan.image_files import ImageFiles

    with _probe(setup, facts.image.id) as container:
        files = ImageFiles(engine, container)
        passwd = "" if facts.user in ("0", "root") else files.passwd()
        facts = facts._replace(account=find_account(facts.user, passwd))
        paths = paths_to_probe(facts, wanted)
        found = files.survey(paths)
    surveyed |= {f"{path}:{whole}": found.get(path, "") for path, whole in paths.items()}
    store.remember(key, {"account": list(facts.account), "paths": surveyed})
    return _with_shipped(facts, wanted, surveyed)


@contextlib.contextmanager
def _probe(setup: Setup, image_id: str) -> Iterator[str]:
    """A container to look into. Creating it also shows that the engine can reach the store.

    A snap's confinement or NFS root squashing may hide it, and the real start would then fail.
    """
    store, engine, _ = setup
    mount = {"Type": "bind", "Source": store.memos_path, "Target": "/.warmcontainer"}
    mounts = [mount] if engine.info(store).local and not store.read_only else []
    with contextlib.ExitStack() as stack:
        try:
            container = stack.enter_context(
                idle_container(engine, store, image_id, {"Mounts": mounts})
            )
        except EngineError as error:
            if store.memos_path not in error.problem:
                raise
            raise StoreError(
                f"the container engine cannot reach the store at {store.root}",
                fix="set WARMCONTAINER_HOME to a local folder that it can mount",
            ) from error
        yield container


def _with_shipped(facts: Facts, wanted: Sequence[Kind], surveyed: dict[str, str]) -> Facts:
    held = {p: surveyed[f"{p}:{whole}"] for p, whole in paths_to_probe(facts, wanted).items()}
    return facts._replace(shipped={path: holds for path, holds in held.items() if holds})
