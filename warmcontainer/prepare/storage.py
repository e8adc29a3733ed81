"""The interface to where a cache's parts are: folders of the store, or an engine's volumes."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import Part
from warmcontainer.planner.warmth import Warmth
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder

if TYPE_CHECKING:
    from warmcontainer.prepare.planned import Planned


class Storage(ABC):
    """`HostFolders` serves an engine on this host, and `EngineVolumes` a remote one."""

    is_on_host: ClassVar[bool]
    """Whether we can read and write entries ourselves, as precompiling and pushing need."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def complete(self, facts: Facts) -> Facts:
        """Add what this storage knows to the facts of an image and a machine."""

    def refresh(self, facts: Facts) -> Facts:
        """Bring the facts up to date after the cache has been filled."""
        return facts

    @abstractmethod
    def source_of(self, cache: CacheFolder, part: Part) -> str:
        """Return what a container mounts for the part: a path or a volume's name."""

    def repair(self, planned: "Planned") -> tuple["Planned", bool]:
        """Remove what killed containers left. Call it before the cache is held.

        Return the plan without the kinds that stay damaged, and whether any repair must wait.
        """
        return planned, False

    @abstractmethod
    def make_ready(self, planned: "Planned", lock_fds: list[int]) -> None:
        """Create the plan's parts, with the cache held. Append any more locks to `lock_fds`."""

    @abstractmethod
    def may_hold_entries(self, cache: CacheFolder, part: Part) -> bool:
        """Return False only for a part that is known to be empty."""

    @abstractmethod
    def warmth(self, planned: "Planned") -> Warmth:
        """Return the state that a container of this plan will find its cache in."""
