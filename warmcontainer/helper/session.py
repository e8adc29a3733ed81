"""Answer the requests of `snapshot` that work on containers."""

from warmcontainer.helper import dump, protocol
from warmcontainer.helper.container import Container
from warmcontainer.helper.criu import Criu
from warmcontainer.helper.gpu import Gpu
from warmcontainer.helper.proof import FirstRestore
from warmcontainer.helper.protocol import Done, Failure


class Session:
    """What one helper remembers between requests."""

    def __init__(self, has_gpu: bool) -> None:
        self._criu, self._gpu = Criu(), Gpu() if has_gpu else None
        self._watched: dump.WatchedStart | None = None

    def answer(self, request: protocol.Message) -> Done:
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
            case protocol.Dump(room_bytes, gpu_bytes) if self._watched:
                gpu, self._gpu = self._gpu, self._gpu and Gpu()  # Each answers once.
                return Done(notes=self._watched.dump(self._criu, gpu, room_bytes, gpu_bytes))
            case protocol.Prove(target, needs):
                restore = FirstRestore(Container(target), self._gpu)
                restore.resume(needs, self._criu)
                return Done(proving_s=restore.proving_s)
            case _:
                raise Failure(f"the request {type(request).__name__} is out of turn")
        return Done()
