"""Find the files of a cache that hold a secret.

Each value costs a pass over the files that were written since it was given. So once its containers
are gone, a value is retired: the files that hold it are listed, and the value is forgotten.
"""

import contextlib
import os
from collections.abc import Sequence

from warmcontainer.binary import unpacked
from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.kinds import BYTECODE
from warmcontainer.store import fingerprints
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.fingerprints import Record
from warmcontainer.system import locks, tree
from warmcontainer.system.small_files import read_json, write_json

FORMAT_VERSION = 1


class SecretSearch:
    """Searches files for the values of some records, by default of all that the cache has."""

    def __init__(self, cache: CacheFolder, records: Sequence[Record] | None = None) -> None:
        self._cache = cache
        self._records = all_records(cache) if records is None else records
        self._holders: dict[Part, dict[str, str]] = {}

    def holders(self, part: Part) -> dict[str, str]:
        """Return the files that hold a retired value, each with the name that it was given by."""
        if part not in self._holders:
            path = _holders_path(self._cache, part)
            match read_json(path):
                case {"format": 1, "holders": dict(holders)}:
                    self._holders[part] = holders
                case _ if os.path.exists(path):
                    raise fingerprints.damaged(path)
        return self._holders.setdefault(part, {})

    def secret_in(self, part: Part, file: tree.File) -> str:
        """Return the name of a secret whose value is in the file or its path, or nothing."""
        if name := self.holders(part).get(file.path):
            return name
        records = (record for record in self._records if record.since <= file.status.st_ctime)
        searched = {known for record in records for known in record.fingerprints}
        if not searched:
            return ""
        with tree.open_file(file.folder_fd, file.name) as opened:
            in_path = fingerprints.find(self._cache, searched, [os.fsencode(file.path)])
            return in_path or fingerprints.find(self._cache, searched, unpacked.contents(opened))


def all_records(cache: CacheFolder) -> list[Record]:
    """Read the cache's records. One that is gone meanwhile may only have a new name."""
    while True:
        records = [fingerprints.read(cache, name) for name in fingerprints.names_in(cache)]
        if all(records):
            return list(filter(None, records))


def retire(cache: CacheFolder, records: Sequence[Record]) -> None:
    """List the files that hold these records' values, and remove the records.

    No container may have those values. Raises PermissionError if a file is shut to us.
    """
    if not records:
        return
    with locks.holding(os.path.join(cache.path, "holders.lock")):
        search = SecretSearch(cache, records)
        for part in filter(None, cache.parts().values()):
            if part.scope != Scope.DOWNLOADS and part.kind != BYTECODE.name:
                _list_holders(cache, part, search)
        for record in records:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(fingerprints.record_path(cache, record.name))


def _list_holders(cache: CacheFolder, part: Part, search: SecretSearch) -> None:
    holders = {}
    with contextlib.suppress(FileNotFoundError), tree.folder(cache.data_path(part)) as fd:
        for file in tree.walk(fd, tree.stop_if_shut_out):
            with contextlib.suppress(FileNotFoundError):
                if name := search.secret_in(part, file):
                    holders[file.path] = name
        if holders != search.holders(part):
            write_json(_holders_path(cache, part), {"format": FORMAT_VERSION, "holders": holders})


def _holders_path(cache: CacheFolder, part: Part) -> str:
    return os.path.join(cache.part_path(part), "holders.json")
