"""Snapshots for the container of a Compose service."""

from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.prepare.planned import Planned
from warmcontainer.snapshot import fit, health, start
from warmcontainer.snapshot.line import Line, Mode
from warmcontainer.snapshot.restore import LABEL
from warmcontainer.text.reporter import Reporter


def with_snapshots_caches(request: CreateRequest, planned: Planned) -> Planned:
    return fit.with_snapshots_caches(Line(request, planned)).planned


def restoring(request: CreateRequest, planned: Planned, say: Reporter) -> CreateRequest | None:
    """Begin a restore if a snapshot fits, and return the request of the container that waits."""
    line = Line(request, planned)
    with start.or_from_the_caches(say):
        if choice := start.choose(line, say, "compose snapshot SERVICE"):
            changed = line.under_init(Mode.RESTORE, choice.tools, choice.token)
            if check := health.held(
                request.health_check(planned.facts.image), choice.record.has_shell
            ):
                own = request.body.get("Healthcheck") or {}
                changed = changed.changed(Healthcheck={**own, "Test": check})
            return changed.with_labels({LABEL: choice.token})
    return None
