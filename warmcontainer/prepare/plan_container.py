"""Gather the facts about one container, and make its plan. Every command starts here."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from warmcontainer.engine import docker_cli
from warmcontainer.engine.client import Engine, EngineInfo
from warmcontainer.engine.env_files import read_env_files
from warmcontainer.errors import EngineError, UsageError
from warmcontainer.planner import container as containers
from warmcontainer.planner import safety
from warmcontainer.planner.container import Container, UserMount
from warmcontainer.planner.facts import Facts, Image, Machine
from warmcontainer.planner.keys import digest, split_reference, volume_name
from warmcontainer.planner.plan import make_plan
from warmcontainer.planner.records import FILE, CachePlan, PlanOptions, Purpose
from warmcontainer.planner.run_args import RunArgs
from warmcontainer.prepare import container_mounts, explain, image_facts, mounted_files, store_facts
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.ledger import Ledger
from warmcontainer.system import trace
from warmcontainer.text.warm_up_command import AUTO


class Planned(NamedTuple):
    setup: Setup
    info: EngineInfo
    facts: Facts
    plan: CachePlan
    purpose: Purpose = Purpose()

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

    @property
    def has_toolkit_gpu(self) -> bool:
        facts = self.facts
        return containers.has_toolkit_gpu(facts.container, facts.env, self.info.default_runtime)

    def replan(self) -> "Planned":
        """Plan anew, after the cache has gained bytecode."""
        named = bool(self.setup.settings.name)
        facts = image_facts.with_scan(self.setup, self.facts, scans=False)
        if self.info.local:
            facts = store_facts.with_store(facts, self.cache, named)
        return self.with_facts(facts)

    def with_facts(self, facts: Facts) -> "Planned":
        return self._replace(facts=facts, plan=_traced_plan(self.setup, facts, self.purpose))

    def decisions(self) -> list[str]:
        """Return one line for each kind, which says where it is kept or why it is not."""
        found = explain.decisions(self.plan, _options(self.setup))
        return [f"{name}: {decision}" for name, decision in found]

    def strictly(self) -> "Planned":
        """As the user's own container gets it."""
        environment = {**self.plan.environment, **self.plan.strict_environment}
        return self._replace(plan=self.plan._replace(environment=environment))

    def sources(self) -> dict[str, str]:
        """The host folder or engine volume for each path in the container."""
        return {
            target: self.cache.data_path(part)
            if self.info.local
            else volume_name(self.plan.name, part)
            for target, part in self.plan.mounts.items()
        }

    @property
    def mounts_through_links(self) -> bool:
        """See `container_mounts`. Only Docker's usual runtimes are known to follow the links."""
        container = self.facts.container
        runtime = container.runtime or self.info.default_runtime
        uid = self.facts.account.uid
        needs_them = uid.isdigit() and uid != "0" and not container.is_removed_at_exit
        is_usual = runtime in ("runc", "nvidia") and not self.info.rootless
        return needs_them and is_usual and self.info.local and not self.purpose.nonce

    def direct_mounts(self) -> list[Mount]:
        return container_mounts.direct(self.plan, self.sources())

    def mounts(self) -> list[Mount]:
        if self.mounts_through_links:
            return container_mounts.through_links(
                self.direct_mounts(), self.cache, self.facts.account.uid
            )
        return self.direct_mounts()

    def docker_flags(self) -> list[str]:
        mounts = (mount.docker_flags(selinux=self.info.selinux) for mount in self.mounts())
        return [*(word for words in mounts for word in words), *self.environment_flags()]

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
    """`setup` must be open."""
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
    """Without `scans`, it waits for a first scan of the image only if a warm-up needs that.

    A scan of a large image takes a minute, and only TensorFlow's XLA caches depend on it.
    """
    store, engine, settings = setup
    trace.hide([*container.env.values(), *container.secrets])
    is_file, wanted = purpose.use == FILE, settings.selected_kinds()
    info = EngineInfo(local=False) if is_file else engine.info(store)
    # On a first run, asking NVML takes as long as looking into the image.
    machines = [Machine()] if is_file else []
    asking = threading.Thread(target=lambda: machines.extend(_quietly(setup.machine)), daemon=True)
    if not machines:
        asking.start()
    borrowed = [mount for name in container.volumes_from for mount in _mounts_of(engine, name)]
    facts = Facts(container._replace(mounts=(*borrowed, *container.mounts)), image)
    if image.id:
        is_auto = settings.warm_up.partition(":")[0] == AUTO
        is_named = (
            settings.warm_up and "tensorflow" in f"{container.image} {settings.warm_up}".lower()
        )
        scans = is_auto or bool((scans or is_named) and (info.local or is_file))
        facts = image_facts.with_scan(setup, image_facts.look_inside(setup, facts, wanted), scans)
    else:
        facts = image_facts.without_image(facts, is_file)
    if is_file:  # Its names must not change with a rebuild, or with the engine that made it.
        image_id = container.image.rpartition("@")[2] if purpose.pinned else ""
        facts = facts._replace(image=image._replace(id=image_id))
    else:
        asking.join()
    facts = facts._replace(machine=machines[0] if machines else setup.machine())
    if info.local:
        places = image_facts.places_on_host(facts, wanted).items()
        filled = [place for place, path in places if image_facts.may_be_filled(path)]
        facts = facts._replace(
            filled_by_user=filled, holds_library=mounted_files.holds_library(facts)
        )
        name = settings.name or split_reference(container.image, image)[0]
        facts = store_facts.with_store(facts, CacheFolder(store, name), bool(settings.name))
        if depends_on_sources(setup, facts):
            facts = facts._replace(sources=mounted_files.sources_digest(setup, facts))
    else:
        facts = facts.with_first_keys() if is_file else _with_volume_keys(setup, facts)
    return Planned(setup, info, facts, _traced_plan(setup, facts, purpose), purpose)


def depends_on_sources(setup: Setup, facts: Facts) -> bool:
    """Whether a kind that the user has enabled is kept per content of the mounted sources."""
    settings = setup.settings
    enabled = (kind for kind in settings.selected_kinds() if kind.name in settings.enabled_kinds)
    return bool(facts.container.input_mounts) and any(safety.why_off(k, facts) for k in enabled)


def _with_volume_keys(setup: Setup, facts: Facts) -> Facts:
    """Volumes are named by tag. A tag that is rebuilt with another Python gets new ones."""
    key = f"python-{digest([facts.machine.remote, facts.container.image])}"
    first_python = setup.store.recall(key)
    if first_python is None and facts.image.id:
        setup.store.remember(key, facts.python)
    by_tag = facts.with_first_keys()
    return by_tag if first_python in (None, facts.python) else by_tag._replace(python=facts.python)


def _traced_plan(setup: Setup, facts: Facts, purpose: Purpose) -> CachePlan:
    plan = make_plan(facts, _options(setup), purpose)
    explain.trace_plan(facts, _options(setup), plan)
    return plan


def _options(setup: Setup) -> PlanOptions:
    settings = setup.settings
    return PlanOptions(
        settings.selected_kinds(), settings.name, settings.enabled_kinds, settings.strict
    )


def _quietly(ask: Callable[[], Machine]) -> list[Machine]:
    """A failure is left for the main thread to meet again and report."""
    try:
        return [ask()]
    except Exception:
        return []


def _mounts_of(engine: Engine, spec: str) -> list[UserMount]:
    name, _, mode = spec.partition(":")
    details = engine.container(name)
    return [
        UserMount(mount["Destination"], mount["Source"], mode == "ro" or not mount["RW"])
        for mount in details.get("Mounts") or ()
    ]
