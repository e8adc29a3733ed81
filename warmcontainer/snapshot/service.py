"""Snapshots for a container that is made from a request, by Compose or the Python API."""

from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.prepare.planned import Planned
from warmcontainer.snapshot import start
from warmcontainer.snapshot.line import INIT_VARIABLE, Additions, Line
from warmcontainer.text.reporter import Reporter


def additions(
    request: CreateRequest, planned: Planned, say: Reporter, how_to_take: str
) -> Additions | None:
    """Return what has the container resume a snapshot, if one fits."""
    with start.or_from_the_caches(say):
        return start.choose(Line(request, planned), say, how_to_take)
    return None


def restoring(request: CreateRequest, planned: Planned, say: Reporter) -> CreateRequest | None:
    """Return the request of a service's container that resumes a snapshot, if one fits."""
    if request.env.get(INIT_VARIABLE):  # A generated file has seen to that.
        return None
    added = additions(request, planned, say, "compose snapshot SERVICE")
    return Line(request, planned).with_additions(added) if added else None
