"""Before a container starts, record what must not leave the host of all that it writes."""

import os

from warmcontainer.engine import cache_users
from warmcontainer.planner import kinds, secrets
from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import Scope
from warmcontainer.prepare.planned import Planned
from warmcontainer.store import fingerprints, origins
from warmcontainer.system import locks


def tracked_parts(planned: Planned) -> list[Part]:
    """Return the parts that can hold private entries.

    The driver's cache and bytecode always travel, and downloads never do.
    """
    return [
        part
        for part in planned.plan.mounts.values()
        if part.scope not in (Scope.DRIVER, Scope.DOWNLOADS) and part.kind != kinds.BYTECODE.name
    ]


def close_periods(planned: Planned) -> list[Part]:
    """For a container without private input, end each private period that can end.

    Call it before the parts are held. Returns the parts that do not exist yet, but that a
    stopped container of a deleted cache would write to.
    """
    cache, parts = planned.cache, tracked_parts(planned)
    new = [part for part in parts if not os.path.isdir(cache.data_path(part))]
    is_private = secrets.has_private_input(planned.facts)
    for part in parts:
        if not is_private and origins.can_be_closed(cache, part):
            with locks.holding(cache.part_lock_path(part), wait=False) as is_free:
                if is_free and not _is_mounted(planned, part):
                    origins.close_period(cache, part)
    stopped = cache_users.of_engine(planned.setup.engine).stopped if new else None
    return [part for part in new if cache.data_path(part) in (stopped or ())]


def record_inputs(planned: Planned, inherited: list[Part]) -> None:
    """Record the container's secrets, and open a private period if it has private input.

    Call it with the parts held. `inherited` is what `close_periods` returned.
    """
    fingerprints.remember(planned.cache, secrets.secret_values(planned.facts))
    for part in inherited:
        origins.open_period(planned.cache, part)
    if secrets.has_private_input(planned.facts):
        for part in tracked_parts(planned):
            origins.open_period(planned.cache, part, endless=planned.purpose.is_handed_out)


def _is_mounted(planned: Planned, part: Part) -> bool:
    """Return whether any container, even a stopped one, may have the part."""
    users = cache_users.find(planned.setup.engine, planned.setup.store)
    return users.stopped is None or planned.cache.data_path(part) in users.running | users.stopped
