"""Why `snapshot` has kept nothing."""

from warmcontainer.errors import WarmcontainerError
from warmcontainer.helper.protocol import Obstacle

_MOST_NAMED = 12


class NoSnapshot(WarmcontainerError):
    """A snapshot cannot be taken, or is not worth keeping. Several obstacles are numbered."""

    def __init__(self, *obstacles: Obstacle) -> None:
        named = obstacles[:_MOST_NAMED]
        marks = [f"({number}) " for number in range(1, len(named) + 1)] if named[1:] else [""]
        pairs = list(zip(marks, named, strict=True))
        problems = "; ".join(mark + obstacle.problem for mark, obstacle in pairs)
        cures = "; ".join(mark + obstacle.cure for mark, obstacle in pairs)
        super().__init__(f"no snapshot was kept: {problems}", fix=cures)


class NoFit(WarmcontainerError):
    """A command needs a line's snapshot, and none can be resumed here."""

    def __init__(self, problem: str, fix: str = "take one with `warmcontainer snapshot`") -> None:
        super().__init__(f"no snapshot can be resumed: {problem}", fix=fix)
