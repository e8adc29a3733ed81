"""The first restore of a snapshot, which compares the program with the dumped one."""

import contextlib
import os
import signal
import stat
import time
from collections.abc import Iterator

from warmcontainer.helper import files, format, repairs, semaphores, state
from warmcontainer.helper.container import Container
from warmcontainer.helper.dump import VIEW
from warmcontainer.helper.file_plan import Plan
from warmcontainer.helper.format import Fact, FileSet
from warmcontainer.helper.gpu import Gpu
from warmcontainer.helper.protocol import SNAPSHOT, Failure, Obstacle
from warmcontainer.helper.restore import Restore


class FirstRestore(Restore):
    """It adds to the snapshot what later restores need. It never lets a job pass its point."""

    def __init__(self, container: Container, gpu: Gpu | None) -> None:
        state.await_first(container)
        super().__init__(container, gpu, keep_undo=lambda _: None, notes="")
        self.proving_s = 0.0
        """What no other restore takes."""

    def _plan(self) -> Plan:
        with self._proving(), open(f"{SNAPSHOT}/{format.ORIGINALS_DATA}", "wb", 0) as data:
            originals = self._container.inside(lambda: self._save_originals(data.fileno()))
        self._proof = self._proof._replace(originals=originals)
        return super()._plan()

    def _save_originals(self, data_fd: int) -> FileSet:
        """Save what a new container has where the snapshot's files go."""
        saved, own = self._contents.own_files, self._files
        paths = [*(file.path for file in saved.files), *saved.absent]
        # A hook may write anywhere in the folders in memory, so an undo empties those.
        in_memory = [path for path in self._container.own_folders if not own.is_lasting(path)]
        if self._container.is_in_a_pod:
            in_memory = []
        replaced = [file.path for file in saved.files if not stat.S_ISDIR(file.mode)]
        paths += own.with_all_below([*in_memory, *replaced])
        found = files.with_content(own.describe(paths, format.ORIGINALS_DATA), data_fd)
        return found._replace(absent=[*in_memory, *found.absent])

    def _repair(self) -> None:
        with self._proving():
            format.write(SNAPSHOT, format.PROOF, self._proof._replace(repairs=self._compare()))

    def _compare(self) -> list[Fact]:
        """Compare the restored program with the dumped one. Return what had to be repaired."""
        container, saved = self._container, self._contents.own_files
        dumped = format.read(SNAPSHOT, VIEW, list[Fact])
        os.unlink(f"{SNAPSHOT}/{VIEW}")
        paths = [*(file.path for file in saved.files), *saved.absent]
        now = container.inside(lambda: self._files.describe(paths))
        problems = list(files.differences(saved, now))[:3]
        if semaphores.read(container) != self._contents.semaphores:
            problems.append("its System V semaphores differ")
        found = [Obstacle(f"restored, {problem}") for problem in problems]
        try:
            made = repairs.find(container, dumped)
        except Failure as failure:
            found += failure.obstacles
        if found:
            raise Failure(found)
        return made

    def _let_go(self) -> None:
        self._container.signal_program(signal.SIGCONT, but=self._contents.stopped_pids)
        state.ring(self._container)

    @contextlib.contextmanager
    def _proving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.proving_s += time.monotonic() - began
