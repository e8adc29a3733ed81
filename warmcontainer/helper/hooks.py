"""Send a restored program its `--after-restore` requests."""

import base64
import contextlib
import shlex
import socket
import time

from warmcontainer.helper import state, web
from warmcontainer.helper.container import Container
from warmcontainer.helper.protocol import Failure, Needs, Obstacle, Step

_SHOWN_BYTES = 2000


def send(container: Container, needs: Needs) -> None:
    for number, step in enumerate(needs.hooks, 1):
        try:
            problem = (_run if step.command else _ask)(container, step, needs.timeout_s)
        except OSError as error:
            problem = f"failed: {error}"
        if problem:
            raise Failure([Obstacle(f"--after-restore {number} {problem}", "correct that request")])


def _ask(container: Container, step: Step, timeout_s: float) -> str:
    status, said = ask(container, step, timeout_s)
    return f"got status {status}: {said.strip()[:300]}" if status >= 400 else ""


def ask(container: Container, step: Step, timeout_s: float) -> tuple[int, str]:
    """Send a request of HTTP, and return the status and the answer. Raises OSError."""

    def new_socket(family: socket.AddressFamily) -> socket.socket | None:
        with contextlib.suppress(OSError), container.joined("net"):
            return socket.socket(family)
        return None

    link = web.connect(new_socket, step.port, timeout_s)
    return web.ask(link, step.method, step.path, base64.b64decode(step.body), step.key)


def _run(container: Container, step: Step, timeout_s: float) -> str:
    """The container's first process runs it, so it has the container's own user and sandbox."""

    def hand_over() -> None:
        (state.FOLDER / "hook-status").unlink(missing_ok=True)
        state.write("hook", f"set -- {shlex.join(step.command)}")

    container.inside(hand_over)
    state.ring(container, "hook")
    deadline, status = time.monotonic() + timeout_s, ""
    while not status:
        if time.monotonic() > deadline or container.has_ended:
            return "did not end in time"
        time.sleep(0.005)
        with contextlib.suppress(FileNotFoundError):
            status = state.text_of(container, "hook-status")
    said = state.text_of(container, "hook-said", _SHOWN_BYTES)
    return "" if status == "0" else f"exited with status {status}: {said}"
