"""Record a container's secrets before it starts, and retire those of containers that are gone."""

import contextlib
import os

from warmcontainer.engine import cache_users
from warmcontainer.errors import EngineError
from warmcontainer.planner import secrets
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import fingerprints
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.fingerprints import Record
from warmcontainer.system import locks

MAX_UNRETIRED = 4
"""With more records than this, a start has them looked at in the background."""
_LOCKS_AT_ONCE = 500


def record_secrets(planned: Planned) -> list[int]:
    """Store the fingerprints of the container's secrets. Return the lock that keeps them."""
    if not (name := planned.secrets_record):
        return []
    lock_path = fingerprints.lock_path(planned.cache, name)
    lock_fd = locks.wait_for(lock_path, shared=True, make_folder=True)
    try:
        values = secrets.secret_values(planned.facts)
        fingerprints.remember(planned.cache, values, planned.engine_in_sight)
    except BaseException:
        os.close(lock_fd)
        raise
    return [lock_fd]


def retire_secrets(setup: Setup, cache: CacheFolder) -> None:
    """Retire each record that no command holds and no container has, if the engine answers.

    Raises PermissionError if a file is shut to us.
    """
    from warmcontainer.store import secret_search

    url = setup.engine.endpoint.url
    records = [r for r in secret_search.all_records(cache) if r.engine in (url, None)]
    with contextlib.suppress(EngineError):
        for start in range(0, len(records), _LOCKS_AT_ONCE):
            batch = records[start : start + _LOCKS_AT_ONCE]
            secret_search.retire(cache, _set_aside_unused(setup, cache, batch))


def _set_aside_unused(setup: Setup, cache: CacheFolder, records: list[Record]) -> list[Record]:
    """Give each unused record a new name, so that no start with its values waits for the search."""
    with contextlib.ExitStack() as stack:
        free = [
            record
            for record in records
            if stack.enter_context(
                locks.holding(fingerprints.lock_path(cache, record.name), wait=False)
            )
        ]
        rows = setup.engine.containers(stopped_too=True)
        users = [row for row in rows if cache_users.has_mounted(row, cache)]
        labels = {(row.get("Labels") or {}).get(fingerprints.LABEL) for row in users}
        # A record of format 1 may belong to any container that has no label.
        unused = [r for r in free if (r.name if r.engine else None) not in labels]
        return [fingerprints.set_aside(cache, record) for record in unused]
