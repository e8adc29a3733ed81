"""The interface to where a cache's parts are: folders of the store, or an engine's volumes."""

from abc import ABC, abstractmethod
from typing import ClassVar

from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import Part
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder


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

    @abstractmethod
    def may_hold_entries(self, cache: CacheFolder, part: Part) -> bool:
        """Return False only for a part that is known to be empty."""
