"""Know files by their content, and read each only once on a host."""

import contextlib
import hashlib
import os
from collections.abc import Mapping, Sequence

from warmcontainer.helper import format

_PIECE_BYTES = 64 << 20
_KNOWN = "known.json"
_MOST_KNOWN = 500_000


def identity(status: os.stat_result) -> list[int]:
    """Return what changes with any write to a file. No program can set a change time."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def of(paths: Mapping[str, str]) -> dict[str, str]:
    """Return the checksum of each of these files, by its name.

    That is the SHA-256 of the SHA-256 of each 64 MiB, so that every core can help.
    """
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        pieces = {
            name: [
                pool.submit(_hash_piece, path, offset)
                for offset in range(0, os.path.getsize(path), _PIECE_BYTES)
            ]
            for name, path in paths.items()
        }
    joined = {name: b"".join(piece.result() for piece in pieces[name]) for name in paths}
    return {name: hashlib.sha256(joined[name]).hexdigest() for name in paths}


def _hash_piece(path: str, offset: int) -> bytes:
    digest, step = hashlib.sha256(), 1 << 20
    with open(path, "rb", 0) as file:
        for at in range(offset, offset + _PIECE_BYTES, step):
            if not (data := os.pread(file.fileno(), step, at)):
                break
            digest.update(data)
    return digest.digest()


class Known:
    """The checksums that this host has taken for one snapshot, by each file's `identity`."""

    def __init__(self, notes: str) -> None:
        """They are kept in the folder `notes`. Without one, nothing is kept."""
        self._notes, self._has_grown = notes, False
        self._checksums: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            self._checksums = format.read(notes, _KNOWN, dict[str, str]) if notes else {}

    def get(self, file: Sequence[int]) -> str:
        return self._checksums.get(_name_of(file), "")

    def read(self, paths: Mapping[str, str]) -> dict[str, str]:
        """Return what `of` does. A file that changes meanwhile has no checksum."""
        before = {name: identity(os.stat(path)) for name, path in paths.items()}
        unknown = {name: path for name, path in paths.items() if not self.get(before[name])}
        for name, checksum in (of(unknown) if unknown else {}).items():
            if identity(os.stat(paths[name])) == before[name]:
                self._checksums[_name_of(before[name])] = checksum
                self._has_grown = True
        return {name: self.get(before[name]) for name in paths}

    def keep(self) -> None:
        if self._has_grown and self._notes:
            with contextlib.suppress(OSError):
                format.make_private_folder(self._notes)
                format.write(self._notes, _KNOWN, dict([*self._checksums.items()][-_MOST_KNOWN:]))


def forget(notes: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(notes, _KNOWN))


def _name_of(file: Sequence[int]) -> str:
    return " ".join(map(str, file))
