"""The plan as a file can state it: for hosts that we never see, and images that get rebuilt."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import digest
from warmcontainer.planner.kind import ROOT, Scope
from warmcontainer.planner.records import CachePlan, Slot
from warmcontainer.text.enums import TextEnum
from warmcontainer.transfer import cache_image
from warmcontainer.workload.profiles import SHELL, Profile

# Its programs are statically linked, so they also run inside an image that has none of its own.
TOOLS_IMAGE = "busybox:1.37-musl"
TOOLS = "/warmcontainer-tools"
WORKPLACE = "/warmcontainer"
"""Where templates/prepare.sh finds the volumes, clear of the image's own copy of each cache."""
HOOK_VOLUME = "warm-hook"
"""Below `WORKPLACE`, a folder of the pod's own, since an entrypoint may change what is there."""
GPU_VARIABLE = re.compile(r"NVIDIA_\w+|CUDA_VISIBLE_DEVICES|LD_LIBRARY_PATH|PATH")
"""The user's variables that a step with the GPU needs too."""


class Volume(NamedTuple):
    """One part of the plan, as a volume and its path in the container."""

    name: str
    target: str
    read_only: bool = False


class Folder(NamedTuple):
    """Three arguments of templates/prepare.sh."""

    kind: str
    source: str
    """What to copy in, if the image has it."""
    target: str
    """Below `WORKPLACE`."""


class Role(TextEnum):
    """What a step is there for. The value ends the step's name."""

    TOOLS = "tools"
    PREPARE = "prepare"
    SEED = "seed"
    PRECOMPILE = "precompile"


class Step(NamedTuple):
    """A container that runs to its end before the user's starts."""

    role: Role
    image: str
    """Empty for the user's own."""
    command: tuple[str, ...]
    folders: tuple[Folder, ...] = ()
    needs_tools: bool = True
    number: int = 0
    """Tells apart the steps of one role."""

    @property
    def needs_gpu(self) -> bool:
        """Whether it gets the GPU, and with it the limits, of the user's container."""
        return self.role == Role.PRECOMPILE


class Deployment(NamedTuple):
    """The plan of one container of a generated file."""

    plan: CachePlan
    facts: Facts
    profile: Profile

    def volume_of(self, slot: Slot) -> str:
        """Return the name of the volume that holds the slot's part."""
        return f"warm-{slot.part.scope}-{digest([self.plan.name, slot.part.folder_name])[:8]}"

    @property
    def volumes(self) -> list[Volume]:
        slots = self.plan.slots
        found = [Volume(self.volume_of(slot), slot.mount_target, bool(slot.hook)) for slot in slots]
        return list(dict.fromkeys(found))

    def place_of(self, slot: Slot) -> str:
        """Return the slot's folder below `WORKPLACE`."""
        return f"{self.volume_of(slot)}/{slot.subfolder}".rstrip("/")


def is_pinned(reference: str) -> bool:
    """Return whether an image is named by its digest."""
    return bool(re.search(r"@sha256:[0-9a-f]{64}$", reference))


def own_folders(deployment: Deployment) -> list[Folder]:
    """Return each cache's folder, to fill from what the image holds there, so that no mount hides
    that.
    """
    return [
        Folder(slot.kind.name, source, deployment.place_of(slot))
        for slot in deployment.plan.slots
        for source in dict.fromkeys(filter(None, (slot.path, slot.seed)))
    ]


def cache_image_folders(deployment: Deployment, root: str = ROOT) -> list[Folder]:
    """Return the folders to fill from a cache image.

    These are only the caches that check their own entries, and fit any host.
    """
    return [
        Folder(
            slot.kind.name,
            root + slot.kind.path.removeprefix(ROOT),
            deployment.place_of(slot),
        )
        for slot in deployment.plan.slots
        if slot.kind.scope in cache_image.SCOPES_HELD[Scope.TAG]
    ]


def steps(deployment: Deployment, script: str, tools_image: str, seed_image: str) -> list[Step]:
    """Return the steps that open and fill the volumes.

    `tools_image` lends its programs to the other steps; if empty, the user's image has them.
    """
    if not deployment.plan.slots:
        return []
    shell = (f"{TOOLS}/env", f"PATH={TOOLS}", "sh") if tools_image else (SHELL,)
    command = (*shell, "-c", script, "prepare")
    found = [Step(Role.PREPARE, "", command, tuple(own_folders(deployment)), bool(tools_image))]
    if seed_image and (folders := cache_image_folders(deployment)):
        found.append(Step(Role.SEED, seed_image, command, tuple(folders)))
    if tools_image:
        install = f"cp -f /bin/busybox {TOOLS} && {TOOLS}/busybox --install -s {TOOLS}"
        found.insert(0, Step(Role.TOOLS, tools_image, (SHELL, "-c", install)))
    return found


def precompile_step(
    deployment: Deployment, script: str, libraries: Sequence[str], has_tools: bool
) -> list[Step]:
    """Return the step that precompiles, or none.

    It always succeeds, since a pod cannot go on after a step that fails.
    """
    if not (slot := deployment.plan.driver_slot) or not libraries:
        return []
    shell, place = f"{TOOLS}/sh" if has_tools else SHELL, f"{WORKPLACE}/{deployment.place_of(slot)}"
    either = '"$(command -v python3 || command -v python || echo python)" -c "$0" "$@"; exit 0'
    return [
        Step(Role.PRECOMPILE, "", (shell, "-c", either, script, place, *libraries), (), has_tools)
    ]
