"""The plan as a file can state it: for hosts that we never see, and images that get rebuilt."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from warmcontainer.config.settings import Settings
from warmcontainer.planner import kinds
from warmcontainer.planner.container import Container
from warmcontainer.planner.facts import DRIVER_ENTRIES, Account, Facts, Machine, find_account
from warmcontainer.planner.keys import digest
from warmcontainer.planner.kinds import CUDA, Kind
from warmcontainer.planner.plan import CachePlan, Slot, make_plan, paths_to_probe
from warmcontainer.transfer import cache_image
from warmcontainer.workload.profiles import SHELL, Profile

# Its programs are statically linked, so they also run inside an image that has none of its own.
TOOLS_IMAGE = "busybox:1.37-musl"
TOOLS = "/warmcontainer-tools"
WORKPLACE = "/warmcontainer"
"""Where templates/prepare.sh finds the volumes, clear of the image's own copy of each cache."""


class Volume(NamedTuple):
    name: str
    target: str


class Folder(NamedTuple):
    """Three arguments of templates/prepare.sh."""

    kind: str
    source: str
    """What to copy in, if the image has it."""
    target: str
    """Below `WORKPLACE`."""


class Step(NamedTuple):
    """A container that runs to its end before the user's starts."""

    role: str
    image: str
    """Empty for the user's own."""
    command: tuple[str, ...]
    folders: tuple[Folder, ...] = ()
    needs_tools: bool = True


class Deployment(NamedTuple):
    plan: CachePlan
    facts: Facts
    profile: Profile

    def volume_of(self, slot: Slot) -> str:
        return f"warm-{slot.part.scope}-{digest([self.plan.name, slot.part.folder_name])[:8]}"

    @property
    def volumes(self) -> list[Volume]:
        found = (Volume(self.volume_of(slot), slot.mount_target) for slot in self.plan.slots)
        return list(dict.fromkeys(found))

    def place_of(self, slot: Slot) -> str:
        return f"{self.volume_of(slot)}/{slot.subfolder}".rstrip("/")


def facts_without_image(container: Container) -> Facts:
    """What to assume of an image that cannot be looked into."""
    facts = Facts(container)
    account = find_account(facts.user, "")
    if not account.uid.isdigit():
        account = Account(facts.user, facts.user, f"/home/{facts.user}")
    facts = facts._replace(account=account)
    # Driver entries that it may have at the default place are then copied, not left behind.
    places = [p for p, own in paths_to_probe(facts, [CUDA]).items() if not own and p != CUDA.path]
    return facts._replace(shipped=dict.fromkeys(places, DRIVER_ENTRIES))


def is_pinned(reference: str) -> bool:
    return bool(re.search(r"@sha256:[0-9a-f]{64}$", reference))


def deploy(
    facts: Facts, settings: Settings, profiles: Sequence[Profile], pinned: bool
) -> Deployment:
    """`pinned` is whether the file can only ever start this very image.

    If not, nothing would notice a rebuild, so caches that are valid for one image are left out.
    """
    image_id = facts.container.image.rpartition("@")[2] if pinned else ""
    facts = facts._replace(machine=Machine(), image=facts.image._replace(id=image_id))
    wanted, notes = [], []
    for kind in settings.kinds():
        asked_for = kind not in kinds.KINDS or kind.name in settings.get("enable")
        if not asked_for and not _is_used(kind, facts, profiles):
            continue
        if kind.variable and kind.scope == kinds.IMAGE and not pinned:
            if asked_for or (not kind.flag and kind.variable in facts.container.env):
                notes.append(f"the {kind.name} cache is kept only for an image named by digest")
        elif facts.container.env.get(kind.variable, "") is None:
            notes.append(
                f"{kind.variable} gets its value from elsewhere, so the {kind.name} cache is kept "
                "only if that is a mount of your own"
            )
        # Adding a flag would mean writing out the user's others, and freezing them.
        elif not (kind.flag and kind.variable in facts.container.env):
            wanted.append(kind)
    plan = make_plan(facts, wanted, settings.get("name"))
    slots = tuple(slot for slot in plan.slots if pinned or slot.part.scope != kinds.IMAGE)
    plan = plan._replace(slots=slots, warnings=(*plan.warnings, *notes))
    return Deployment(plan, facts, profiles[0])


def _is_used(kind: Kind, facts: Facts, profiles: Sequence[Profile]) -> bool:
    listed = any(profile.kinds is None or kind.name in profile.kinds for profile in profiles)
    return listed or kind.variable in facts.image.env or kind.variable in facts.container.env


def own_folders(deployment: Deployment) -> list[Folder]:
    """Every cache, filled from what the image holds at its path, so that no mount hides that."""
    return [
        Folder(slot.kind.name, source, deployment.place_of(slot))
        for slot in deployment.plan.slots
        for source in dict.fromkeys(filter(None, (slot.path, slot.seed)))
    ]


def cache_image_folders(deployment: Deployment, root: str = kinds.ROOT) -> list[Folder]:
    """Only caches that check their own entries, since no step can tell what host it is on."""
    return [
        Folder(
            slot.kind.name,
            root + slot.kind.path.removeprefix(kinds.ROOT),
            deployment.place_of(slot),
        )
        for slot in deployment.plan.slots
        if slot.kind.scope in cache_image.SCOPES_HELD[kinds.TAG]
    ]


def steps(deployment: Deployment, script: str, tools_image: str, seed_image: str) -> list[Step]:
    """`tools_image` lends its programs to the other steps; if empty, the user's image has them."""
    if not deployment.plan.slots:
        return []
    shell = (f"{TOOLS}/env", f"PATH={TOOLS}", "sh") if tools_image else (SHELL,)
    command = (*shell, "-c", script, "prepare")
    found = [Step("prepare", "", command, tuple(own_folders(deployment)), bool(tools_image))]
    if seed_image and (folders := cache_image_folders(deployment)):
        found.append(Step("seed", seed_image, command, tuple(folders)))
    if tools_image:
        install = f"cp -f /bin/busybox {TOOLS} && {TOOLS}/busybox --install -s {TOOLS}"
        found.insert(0, Step("tools", tools_image, (SHELL, "-c", install)))
    return found
