"""Note which mounted files a starting program uses, and decide what its snapshot depends on.

All of this runs in the container's mount namespace. Each use is noted before the call is made.
"""

import os
import stat
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from warmcontainer.helper import own_uses, survey
from warmcontainer.helper.format import Survey
from warmcontainer.helper.protocol import Failure, Obstacle
from warmcontainer.helper.system_calls import Use

MAX_FILES = 200_000
_MAX_LINKS = 40
_LARGE_BYTES = 64 << 10
_SHARED_FOLDERS = ("/dev/shm/", "/dev/mqueue/")


@dataclass
class _Touch:
    """What the program has done with one path."""

    before: list[int]
    """Its state at the first use."""
    as_read: list[int] | None = None
    digest: str = ""
    """Of the content that it read, if it went on to write the file."""
    names: list[str] | None = None
    """Those that it found when it listed the folder."""
    is_written: bool = False
    is_removed: bool = False


class Summary(NamedTuple):
    """What a start has done with its mounts."""

    survey: Survey
    """What its snapshot depends on."""
    conflict: str
    """Names something that changed after the program had seen it."""
    has_made_files: bool
    """Whether the next start will find other files than this one did, as after a download."""


class Touches:
    def __init__(
        self, is_mounted: Callable[[str], bool], is_own: Callable[[str], bool] = lambda _: False
    ) -> None:
        """The two tell whether a path without links is in a user's mount, or is a lasting one."""
        self._is_mounted, self._is_own, self.own = is_mounted, is_own, own_uses.Recorder()
        self._touched: dict[str, _Touch] = {}
        self._folders: dict[str, str] = {}
        """Where each folder's path has led."""
        self.looked_at: set[bytes] = set()
        """Paths, as they were spelled, that have been noted and still lead to the same file."""
        self.opened_both_ways: set[str] = set()
        """Files that are open for reading and writing, and have not been read."""
        self.shared_objects: set[str] = set()
        """What it has used or looked for in /dev/shm and /dev/mqueue."""

    def resolve(self, path: str, follows: bool, own_pid: Callable[[], str]) -> str:
        """Return the file that a path leads to, and note each folder and link on the way."""
        for _ in range(_MAX_LINKS):
            path = self._in_real_folder(path, own_pid)
            if not (follows and (target := self._target(path, own_pid))):
                break
            path = os.path.join(os.path.dirname(path), target)
        return path

    def _in_real_folder(self, path: str, own_pid: Callable[[], str]) -> str:
        folder, _, name = path.rstrip("/").rpartition("/")
        if (real := self._folders.get(folder)) is None:
            self._folders[folder] = "/proc"  # A loop of links ends here.
            real = self.resolve(folder, True, own_pid) if folder.strip("/") else "/"
            self.note(real, Use.LOOK)
            self._folders[folder] = real
            if folder.lstrip("/").startswith(("proc/", "dev/fd")):  # Each process has its own.
                del self._folders[folder]
        if name in ("", ".", ".."):
            return os.path.dirname(real) if name == ".." else real
        return f"{real.rstrip('/')}/{name}"

    def _target(self, path: str, own_pid: Callable[[], str]) -> str:
        """Return where a link leads, or nothing if the path is no link."""
        if path in ("/proc/self", "/proc/thread-self"):
            return own_pid()
        if path.endswith(survey.PRESENT_VERSION):
            return ""
        try:
            target = os.readlink(path)
        except OSError:
            return ""
        self.note(path, Use.READ)
        return target

    def note(self, path: str, use: Use, flags: int = 0) -> None:
        """Note a use of a path that has no links on its way. `flags` are those of an `open`."""
        if use in (Use.REPLACE, Use.REMOVE):
            self._folders.clear()
            self.looked_at.clear()
        if not self._is_mounted(path):
            if path.startswith(_SHARED_FOLDERS):
                self.shared_objects.add("/".join(path.split("/")[:4]))
            elif path.startswith("/") and self._is_own(path):
                self.own.note(path, use, flags)
            return
        path = survey.VERSION.sub(survey.PRESENT_VERSION, path)
        touch = self._touched.get(path) or self._add(path)
        for each in self._uses_of_open(path, flags) if use == Use.OPEN else [use]:
            if each == Use.READ and touch.as_read is None:
                self.opened_both_ways.discard(path)
                touch.as_read = survey.state(path)
            elif each == Use.LIST and touch.names is None:
                touch.names = survey.names(path)
            elif each in (Use.WRITE, Use.REPLACE):
                if touch.as_read and not touch.digest and touch.as_read == survey.state(path):
                    touch.digest = survey.digest(path)
                touch.is_written = True
            elif each == Use.REMOVE:
                touch.is_removed = True

    def _add(self, path: str) -> _Touch:
        if len(self._touched) >= MAX_FILES:
            problem = f"it uses more than {MAX_FILES:,} mounted files as it starts"
            cure = "have it read those after its snapshot point"
            raise Failure([Obstacle(problem, cure)])
        touch = self._touched[path] = _Touch(survey.state(path))
        return touch

    def _uses_of_open(self, path: str, flags: int) -> list[Use]:
        access = flags & os.O_ACCMODE
        if not flags & os.O_CREAT and not os.path.isfile(path):
            return [Use.LOOK]
        if access == os.O_RDONLY:
            return [Use.WRITE, Use.READ] if flags & os.O_CREAT else [Use.READ]
        if access == os.O_RDWR and self._touched[path].as_read is None:
            self.opened_both_ways.add(path)
        return [Use.WRITE]

    def summary(self) -> Summary:
        """Compare what the program has seen with what is there now."""
        states = {path: survey.state(path) for path in self._touched}
        outputs = [path for path, now in states.items() if _is_output(self._touched[path], now)]
        files = {path: states[path] for path in states.keys() - outputs}
        known = (p for p in files if self._touched[p].is_written or _is_a(stat.S_IFLNK, files[p]))
        digests = {path: digest for path in known if (digest := survey.digest(path))}
        conflicts = [
            survey.in_words(path, self._touched[path].before, now)
            for path, now in sorted(files.items())
            if not _is_as_seen(self._touched[path], now, digests.get(path, ""))
        ]
        own = {path for path, each in self._touched.items() if each.is_written or each.is_removed}
        listings = {}
        for folder, touch in self._touched.items():
            if touch.names is not None and (now := survey.names(folder)) is not None:
                conflicts.append(survey.change_in_names(folder, touch.names, now, own))
                listings[folder] = survey.shortened(folder, now, outputs)
        has_made = any(bool(self._touched[path].before) != bool(states[path]) for path in own)
        sockets = [path for path in outputs if _is_a(stat.S_IFSOCK, states[path])]
        files |= {p: now[:5] for p, now in files.items() if _is_only_seen(self._touched[p], now)}
        found = Survey(files, listings, digests, outputs=outputs, sockets=sockets)
        return Summary(found, next(filter(None, conflicts), ""), has_made)


def _is_output(touch: _Touch, now: list[int]) -> bool:
    """Tell a file that the program has only written, such as a log or a lock, or a temporary one.

    A folder or a link that it has made is none, since it will count on those.
    """
    if not touch.is_written or _is_a(stat.S_IFDIR, now) or _is_a(stat.S_IFLNK, now):
        return False
    return not touch.as_read or not (touch.before or now)


def _is_only_seen(touch: _Touch, now: list[int]) -> bool:
    """Tell a large file of which the program knows only the size and time. We do not read it."""
    is_large = _is_a(stat.S_IFREG, now) and now[3] > _LARGE_BYTES
    return is_large and not (touch.as_read or touch.is_written)


def _is_as_seen(touch: _Touch, now: list[int], digest: str) -> bool:
    """Return whether the program would see the same again, apart from its own products."""
    if touch.is_written and not touch.before:
        return True
    if touch.as_read and not _is_a(stat.S_IFDIR, touch.as_read):
        return touch.as_read == now or (bool(digest) and digest == touch.digest)
    return touch.is_written or touch.is_removed or touch.before == now


def _is_a(kind: int, state: Collection[int]) -> bool:
    return any(stat.S_IFMT(mode) == kind for mode in list(state)[:1])
