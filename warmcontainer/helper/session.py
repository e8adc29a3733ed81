"""Answer the requests that work on containers."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from warmcontainer.helper import protocol
from warmcontainer.helper.container import Container
from warmcontainer.helper.criu import Criu
from warmcontainer.helper.gpu import Gpu
from warmcontainer.helper.protocol import Done, Failure
from warmcontainer.helper.restore import Restore

if TYPE_CHECKING:
    from warmcontainer.helper.dump import WatchedStart


class Session:
    """What one helper remembers between requests."""

    def __init__(self, criu: Criu, gpu: Gpu | None, report: Callable[[str], None]) -> None:
        self._criu, self._gpu, self._report = criu, gpu, report
        self._uncommitted: Restore | None = None
        self._watched: WatchedStart | None = None

    def answer(self, request: protocol.Message) -> Done:
        match request:
            case protocol.Resume(target):
                self._uncommitted = Restore(target)
                self._uncommitted.resume(request, self._criu, self._gpu, self._report)
                return Done(proving_s=self._uncommitted.proving_s)
            case protocol.Commit(releases_job) if self._uncommitted:
                self._uncommitted.commit(releases_job)
                self._uncommitted = None
                return Done()
            case protocol.Undo(target):
                return Done(was_committed=Restore(target).undo())
        return self._answer_for_a_dump(request)

    def take_back(self) -> None:
        """Undo a restore that has not been committed. If that fails, the host sends `Undo`."""
        restore, self._uncommitted = self._uncommitted, None
        if restore:
            with contextlib.suppress(Exception):
                restore.undo()

    def _answer_for_a_dump(self, request: protocol.Message) -> Done:
        from warmcontainer.helper import dump  # A restore would wait for this to be compiled.

        match request:
            case protocol.Examine(target):
                dump.examine(Container(target))
            case protocol.ExamineInput(target):
                dump.examine_input(Container(target))
            case protocol.Watch(target):
                self._watched = dump.WatchedStart(Container(target))
            case protocol.Halt() if self._watched:
                return Done(watched=self._watched.halt())
            case protocol.Sleep(room_bytes) if self._watched:
                self._watched.sleep(room_bytes)
            case protocol.Dump(room_bytes) if self._watched:
                return Done(notes=self._watched.dump(self._criu, self._gpu, room_bytes))
            case _:
                raise Failure(f"the request {type(request).__name__} is out of turn")
        return Done()
