"""The interface by which a plan's parts are got ready."""

from abc import abstractmethod

from warmcontainer.planner.warmth import Warmth
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.storage import Storage


class Keeper(Storage):
    """A storage, with the work that needs a whole plan."""

    def repair(self, planned: Planned) -> tuple[Planned, bool]:
        """Remove what killed containers left. Call it before the cache is held.

        Return the plan without the kinds that stay damaged, and whether any repair must wait.
        """
        return planned, False

    @abstractmethod
    def make_ready(self, planned: Planned, lock_fds: list[int]) -> None:
        """Create the plan's parts, with the cache held. Append any more locks to `lock_fds`."""

    @abstractmethod
    def warmth(self, planned: Planned) -> Warmth:
        """Return the state that a container of this plan will find its cache in."""
