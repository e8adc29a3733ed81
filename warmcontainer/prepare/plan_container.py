"""Gather the facts about one container, and make its plan. Every command starts here."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from warmcontainer.engine import docker_cli
from warmcontainer.engine.client import Engine, EngineInfo
from warmcontainer.engine.env_files import read_env_files
from warmcontainer.errors import EngineError, StoreError, UsageError
from warmcontainer.planner import container as containers
from warmcontainer.planner.container import Container, UserMount
from warmcontainer.planner.facts import DRIVER_ENTRIES, Account, Facts, Image, Machine, find_account
from warmcontainer.planner.keys import digest, volume_name
from warmcontainer.planner.kinds import CUDA, KINDS, Kind
from warmcontainer.planner.plan import FILE, CachePlan, Purpose, Wishes, make_plan, paths_to_probe
from warmcontainer.planner.run_args import RunArgs
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.ledger import Ledger
from warmcontainer.text.warm_up_command import AUTO

if TYPE_CHECKING:
    from warmcontainer.engine.image_files import ImageFiles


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
        facts = _with_scan(setup, _look_inside(setup, facts, wanted), scans)
    else:
        facts = _without_image(facts, is_file)
    if is_file:  # Its names must not change with a rebuild, or with the engine that made it.
        image_id = container.image.rpartition("@")[2] if purpose.pinned else ""
        facts = facts._replace(image=image._replace(id=image_id))
    else:
        asking.join()
    facts = facts._replace(machine=machines[0] if machines else setup.machine())
    enabled = [*settings.enable, *(kind.name for kind in wanted if kind not in KINDS)]
    wishes = Wishes(wanted, settings.name, enabled, settings.strict)
    return Planned(setup, info, facts, make_plan(facts, wishes, purpose))


def _with_scan(setup: Setup, facts: Facts, scans: bool) -> Facts:
    match setup.store.recall(f"summary-{facts.image.id}"):
        case [dict(frameworks), str(old_math)]:
            versions = {name: str(version) for name, version in frameworks.items()}
            return facts._replace(frameworks=versions, old_math=old_math)
    if not scans:
        return facts
    from warmcontainer.scan.image_scan import scan_image

    found = scan_image(setup.engine, setup.store, facts.image.id)
    return facts._replace(frameworks=found.frameworks, old_math=found.old_math)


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


def _without_image(facts: Facts, is_file: bool) -> Facts:
    """What to assume of an image that cannot be looked into."""
    account = find_account(facts.user, "")
    if not account.uid.isdigit():
        account = Account(facts.user, facts.user, f"/home/{facts.user}")
    facts = facts._replace(account=account)
    # Driver entries that it may have at the default place are then copied, not left behind.
    places = [p for p, own in paths_to_probe(facts, [CUDA]).items() if not own and p != CUDA.path]
    return facts._replace(shipped=dict.fromkeys(places if is_file else (), DRIVER_ENTRIES))


def _look_inside(setup: Setup, facts: Facts, wanted: Sequence[Kind]) -> Facts:
    """Add the container's account, and the caches that the image ships. Once an image and user."""
    store = setup.store
    key = f"inside-{digest([facts.image.id, facts.user])}"
    surveyed: dict[str, str] = {}
    with contextlib.suppress(TypeError, KeyError, ValueError):
        memo = store.recall(key)
        facts, surveyed = facts._replace(account=Account(*memo["account"])), dict(memo["paths"])
        if all(
            f"{path}:{whole}" in surveyed for path, whole in paths_to_probe(facts, wanted).items()
        ):
            return _with_shipped(facts, wanted, surveyed)
    from warmcontainer.scan import shipped

    with _probe(setup, facts.image.id) as files:
        passwd = "" if facts.user in ("0", "root") else shipped.passwd(files)
        facts = facts._replace(account=find_account(facts.user, passwd))
        paths = paths_to_probe(facts, wanted)
        found = shipped.survey(files, paths)
    surveyed |= {f"{path}:{whole}": found.get(path, "") for path, whole in paths.items()}
    store.remember(key, {"account": list(facts.account), "paths": surveyed})
    return _with_shipped(facts, wanted, surveyed)


@contextlib.contextmanager
def _probe(setup: Setup, image_id: str) -> Iterator["ImageFiles"]:
    """The container that this creates also shows that the engine can reach the store.

    A snap's confinement or NFS root squashing may hide it, and the real start would then fail.
    """
    from warmcontainer.engine.image_files import files_of

    store, engine, _ = setup
    mount = {"Type": "bind", "Source": store.memos_path, "Target": "/.warmcontainer"}
    mounts = [mount] if engine.info(store).local and not store.read_only else []
    try:
        with files_of(engine, store, image_id, {"Mounts": mounts}) as files:
            yield files
    except EngineError as error:
        if store.memos_path not in error.problem:
            raise
        raise StoreError(
            f"the container engine cannot reach the store at {store.root}",
            fix="set WARMCONTAINER_HOME to a local folder that it can mount",
        ) from error


def _with_shipped(facts: Facts, wanted: Sequence[Kind], surveyed: dict[str, str]) -> Facts:
    held = {p: surveyed[f"{p}:{whole}"] for p, whole in paths_to_probe(facts, wanted).items()}
    return facts._replace(shipped={path: holds for path, holds in held.items() if holds})
