"""A plan, with what it was made from and the mounts and flags that apply it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from warmcontainer.engine.calls import EngineInfo
from warmcontainer.engine.reservation import Lifetime
from warmcontainer.planner import container as containers
from warmcontainer.planner import secrets
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.plan import make_plan
from warmcontainer.planner.records import CachePlan, PlanOptions, Purpose
from warmcontainer.prepare import container_mounts, explain, image_facts
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.setup import Setup
from warmcontainer.prepare.storage import Storage
from warmcontainer.store import fingerprints
from warmcontainer.store.bytecode_part import BuildView
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.ledger import Ledger

if TYPE_CHECKING:
    from warmcontainer.planner.create_request import CreateRequest


class Planned(NamedTuple):
    """One container's plan, with its setup and facts."""

    setup: Setup
    info: EngineInfo
    storage: Storage
    facts: Facts
    plan: CachePlan
    purpose: Purpose = Purpose()
    own_folders: Mapping[str, str] = {}
    """Host folders that this container gets in place of the cache's, by a slot's path."""

    @property
    def cache(self) -> CacheFolder:
        return CacheFolder(self.setup.store, self.plan.name)

    @property
    def image_record_path(self) -> str:
        """The file that says with which image and user this cache was last used."""
        return self.cache.image_record_path(self.facts.container.image)

    @property
    def ledger(self) -> Ledger | None:
        """The precompiling record of the plan's driver cache, if it keeps one."""
        slot = self.plan.driver_slot
        return Ledger(self.cache, slot.part, self.facts.image.id) if slot else None

    @property
    def bytecode_view(self) -> BuildView | None:
        """What this build's containers get of the bytecode cache, if the plan keeps that."""
        slot = self.plan.hook_slot
        return BuildView(self.cache.part_path(slot.part), self.facts.image.build) if slot else None

    @property
    def lifetime(self) -> Lifetime:
        if self.purpose.is_handed_out:
            return Lifetime.UNKNOWN
        is_removed = self.facts.container.is_removed_at_exit
        return Lifetime.UNTIL_EXIT if is_removed else Lifetime.UNTIL_REMOVED

    @property
    def engine_in_sight(self) -> str:
        """The address at which we can list this plan's containers. Empty if we cannot tell them."""
        return "" if self.purpose.is_handed_out else self.setup.engine.endpoint.url

    @property
    def secrets_record(self) -> str:
        """The name of the record of the container's secrets. Empty if it needs none."""
        values = secrets.secret_values(self.facts) if self.storage.is_on_host else {}
        return fingerprints.record_name(self.cache, values, self.engine_in_sight) if values else ""

    def labels(self) -> dict[str, str]:
        """Return the labels that the container gets."""
        name = self.secrets_record
        return {fingerprints.LABEL: name} if name else {}

    @property
    def has_gpu(self) -> bool:
        return containers.has_gpu(self.facts.container, self.facts.env, self.info.default_runtime)

    @property
    def has_toolkit_gpu(self) -> bool:
        facts = self.facts
        return containers.has_toolkit_gpu(facts.container, facts.env, self.info.default_runtime)

    def replan(self) -> "Planned":
        """Plan anew, after the cache has gained entries."""
        scan = image_facts.scan_of(self.setup, self.facts.image, may_wait=False)
        return self.with_facts(self.storage.refresh(self.facts._replace(**scan._asdict())))

    def with_facts(self, facts: Facts) -> "Planned":
        """Return a new plan for the same container, from changed facts."""
        return self._replace(facts=facts, plan=traced_plan(self.setup, facts, self.purpose))

    def decisions(self) -> list[str]:
        """Return one line for each kind, which says where it is kept or why it is not."""
        found = explain.decisions(self.plan, plan_options(self.setup))
        return [f"{name}: {decision}" for name, decision in found]

    def strictly(self) -> "Planned":
        """Return the plan with the variables of `--warm-strict`, which a warm-up does not get."""
        environment = {**self.plan.environment, **self.plan.strict_environment}
        return self._replace(plan=self.plan._replace(environment=environment))

    def sources(self) -> dict[str, str]:
        """Return the host folder or engine volume for each path in the container."""
        parts = self.plan.mounts.items()
        return {target: self.storage.source_of(self.cache, part) for target, part in parts}

    @property
    def mounts_through_links(self) -> bool:
        """Whether the container must survive a deleted store; see `container_mounts`.

        Only Docker's usual runtimes are known to follow the links.
        """
        container = self.facts.container
        runtime = container.runtime or self.info.default_runtime
        uid = self.facts.account.uid
        needs_them = uid.isdigit() and uid != "0" and not container.is_removed_at_exit
        is_usual_engine = not self.info.rootless and not self.info.is_podman
        is_usual = is_usual_engine and runtime in ("runc", "nvidia")
        return needs_them and is_usual and self.storage.is_on_host and not self.purpose.nonce

    def direct_mounts(self) -> list[Mount]:
        """Return the mounts without the detour through links."""
        mounts = container_mounts.direct(self.plan, self.facts, self.sources())
        kept = [mount for mount in mounts if mount.target not in self.own_folders]
        return [*kept, *(Mount(path, folder) for path, folder in self.own_folders.items())]

    def mounts(self) -> list[Mount]:
        """Return the mounts that the container gets."""
        if self.mounts_through_links and not self.own_folders:
            return container_mounts.through_links(
                self.direct_mounts(), self.cache, self.facts.account.uid
            )
        return self.direct_mounts()

    def docker_flags(self) -> list[str]:
        """Return all that is added to the `docker run` line."""
        mounts = (mount.docker_flags(selinux=self.info.selinux) for mount in self.mounts())
        return [*(word for words in mounts for word in words), *self.other_flags()]

    def applied_to(self, request: "CreateRequest") -> "CreateRequest":
        """Return a create request with the mounts, variables and labels added."""
        for mount in self.mounts():
            request = mount.added_to(request, selinux=self.info.selinux)
        return request.with_variables(self.plan.environment).with_labels(self.labels())

    def other_flags(self) -> list[str]:
        """Return the flags for the variables and labels."""
        words = [word for pair in self.plan.environment.items() for word in ("-e", "=".join(pair))]
        return words + [f"--label={name}={value}" for name, value in self.labels().items()]


def traced_plan(setup: Setup, facts: Facts, purpose: Purpose) -> CachePlan:
    """Make the plan, and write its facts and decisions to the trace."""
    options = plan_options(setup)
    plan = make_plan(facts, options, purpose)
    explain.trace_plan(facts, options, plan)
    return plan


def plan_options(setup: Setup) -> PlanOptions:
    """Return the settings that a plan depends on."""
    settings = setup.settings
    return PlanOptions(
        settings.selected_kinds(), settings.name, settings.enabled_kinds, settings.strict
    )
