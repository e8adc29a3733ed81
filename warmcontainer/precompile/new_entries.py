"""Watch a driver cache for the entries that a running workload adds."""

import time
from collections.abc import Collection

from warmcontainer.store import driver_cache

# An entry may be listed before it is written, and found before it is whole.
_SETTLE_S = 0.5


class NewEntries:
    """Lists the entries of one driver cache that are newer than `since`, each once."""

    def __init__(self, fd: int, since: float) -> None:
        self.fd, self.since = fd, since
        self._seen: set[str] = set()
        self._index_mtime = since

    def take(self, ours: Collection[str]) -> list[driver_cache.Source | None]:
        """Return the source of each new entry that is not among `ours`.

        None stands for an unknown layout.
        """
        status = driver_cache.index_status(self.fd)
        if not status or status.st_mtime <= self._index_mtime:
            return []
        if time.time() - status.st_mtime > 2 * _SETTLE_S:
            self._index_mtime = status.st_mtime
        found = []
        for entry in driver_cache.entries(self.fd):
            written_at = entry.status.st_mtime
            if written_at > self.since and entry.path not in self._seen and entry.path not in ours:
                source = driver_cache.read_source(entry)
                if source or time.time() - written_at > _SETTLE_S:
                    self._seen.add(entry.path)
                    found.append(source)
        return found
