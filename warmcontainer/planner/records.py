"""What a plan is made for, and what it says."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import ROOT, Kind
from warmcontainer.planner.kinds import CUDA

HOOK_PYCACHE = f"{ROOT}/.hook"
"""Where Python puts the hook's own .pyc files, which other containers must not share."""
BYTECODE_MISSES = f"{ROOT}/.misses"
"""Where the hook lists the modules that the bytecode cache lacked."""
THROWAWAY_OPTIONS = "rw,exec,mode=777"


class Use(Enum):
    """Where a plan ends up."""

    START = "start"
    """In a container that this host starts."""
    FILE = "file"
    """In a generated file, for hosts that we never see."""
    BAKE = "bake"
    """In an image."""


class Purpose(NamedTuple):
    """What a plan is for: a container here, a file for hosts that we never see, or an image."""

    use: Use = Use.START
    pinned: bool = False
    """Whether a file can only ever start this very image. If not, nothing notices a rebuild."""
    framework: str = ""
    """The one that a file is for, if the user named it. `cuda` stands for any."""
    same_hardware: bool = False
    can_mount: bool = True
    """False for a Dockerfile, whose image may get one volume over all of its caches."""
    outlives_build: bool = False
    """Whether Compose's watch may replace the image or its files, and keep the mounts."""
    overlaps_builds: bool = False
    """Whether two builds may use the folders at the same time, as in a rolling update."""
    seeds_bytecode: bool = False
    """Whether a file's steps copy bytecode, and its hook, from a cache image."""
    nonce: str = ""
    """Set by `warmcontainer.plan`, which cannot return a tmpfs. Throwaways become unique parts."""
    is_handed_out: bool = False
    """Whether the caller starts containers from the plan, at times that we cannot see."""


class PlanOptions(NamedTuple):
    """The settings that a plan depends on."""

    kinds: Sequence[Kind]
    name: str = ""
    """The cache that the user chose. By default the image's repository names it."""
    enabled: Collection[str] = ()
    """The kinds that the user asked for by name."""
    strict: bool = False


class LeftOut(NamedTuple):
    """A kind that the plan does not keep."""

    kind: str
    reason: str
    """With the way to keep it."""
    matters: bool = True
    """False if nothing is lost by it, or a warning says so already."""
    is_hint: bool = False
    """Whether it only suggests a flag. Such a line is never shown unless it matters."""


class Slot(NamedTuple):
    """Where one kind of cache lives."""

    kind: Kind
    part: Part
    path: str
    """In the container."""
    seed: str = ""
    """A folder of the image that is copied in first, so that the mount hides nothing."""
    former: tuple[Part, ...] = ()
    """Where format 1 kept it at first. What those hold of this kind is moved here."""
    hook: str = ""
    """For bytecode: where the package that reads it is mounted."""

    @property
    def subfolder(self) -> str:
        """Its place below the part's data."""
        return "" if self.part.kind else self.kind.name

    @property
    def mount_target(self) -> str:
        """Where its part is mounted: at its own path, or at the folder of its scope."""
        return self.path if self.part.kind else self.path.rpartition("/")[0]


class CachePlan(NamedTuple):
    """The mounts and variables to add to a container, and what to tell the user."""

    name: str
    slots: tuple[Slot, ...]
    environment: Mapping[str, str]
    """Only what must be added: the user's own values are not repeated."""
    warnings: tuple[str, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    strict_environment: Mapping[str, str] = {}
    """For the user's own container, and not for a warm-up."""
    throwaway: tuple[str, ...] = ()
    """Folders that must start empty, and end with the container."""

    def notes(self, *, every: bool) -> list[str]:
        """Return one line for each reason why caches are left out.

        `every` adds those that cost nothing.
        """
        found: dict[str, list[str]] = {}
        for kind, reason, matters, is_hint in self.left_out:
            if matters or (every and not is_hint):
                found.setdefault(reason, []).append(kind)
        return [f"left out {', '.join(names)}: {reason}" for reason, names in found.items()]

    @property
    def hook_slot(self) -> Slot | None:
        """The slot of the bytecode cache, if it is kept."""
        return next((slot for slot in self.slots if slot.hook), None)

    @property
    def mounts(self) -> dict[str, Part]:
        """The part to mount, by its path in the container."""
        return {slot.mount_target: slot.part for slot in self.slots}

    @property
    def driver_slot(self) -> Slot | None:
        return next((slot for slot in self.slots if slot.kind == CUDA), None)
