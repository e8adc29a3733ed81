"""Have a stopped program's processes move their GPU memory to a file, and back.

Each that can do so listens on a socket: see vllm_plugin.py. Only that process runs meanwhile, so
nothing gives it work for the GPU, and a client waits in the queue of the server's port.
"""

import os
import signal
import socket
import time
from functools import partial

from warmcontainer.helper import linux, state
from warmcontainer.helper.container import Child, Container
from warmcontainer.helper.protocol import SNAPSHOT, Failure, Obstacle

_PREFIX = "sleeper-"
_ANSWER_BYTES = 1000
_HEAD_START_S = 1


def put_to_sleep(container: Container, room_bytes: int) -> list[int]:
    """Return the processes that are asleep now, by their PIDs in the container."""
    names, pids = container.inside(lambda: os.listdir(state.FOLDER)), container.program_pids()
    sleepers = [inner for inner in pids if f"{_PREFIX}{inner}" in names]
    for inner in sleepers:
        with open(_path(inner), "wb") as file:
            Child(partial(_keep_writing_out, file.fileno()))
            _ask(container, inner, f"sleep {room_bytes}", file.fileno(), "moved off the GPU")
        room_bytes -= os.path.getsize(_path(inner))
    container.stop_program()
    return sleepers


def _keep_writing_out(fd: int) -> None:
    """Keep the disk busy while a file grows. By itself, the kernel begins only after many GB."""
    time.sleep(_HEAD_START_S)
    written_bytes = 0
    while (size_bytes := os.fstat(fd).st_size) > written_bytes:
        linux.start_writing_out(fd)
        written_bytes = size_bytes
        time.sleep(0.05)


def wake(container: Container, sleepers: list[int]) -> None:
    for inner in sleepers:
        with open(_path(inner), "rb") as file:
            _ask(container, inner, "wake", file.fileno(), "put back on the GPU")


def _ask(container: Container, inner: int, request: str, fd: int, goal: str) -> None:
    os.kill(container.program_pids()[inner], signal.SIGCONT)
    address_fd = container.open(f"{state.FOLDER}/{_PREFIX}{inner}", os.O_PATH)
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(f"/proc/self/fd/{address_fd}")
        os.close(address_fd)
        socket.send_fds(link, [request.encode()], [fd])
        answer = link.recv(_ANSWER_BYTES, socket.MSG_WAITALL).decode(errors="replace")
    if answer != "done":
        problem = f"the model could not be {goal}: {answer or 'its process has ended'}"
        raise Failure([Obstacle(problem, "free some space, or raise `snapshot_max_size`")])


def _path(inner: int) -> str:
    return f"{SNAPSHOT}/gpu-{inner}"
