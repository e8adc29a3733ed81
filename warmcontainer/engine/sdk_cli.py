"""Stands in for `docker run` and `docker pull` where no CLI is installed."""

import contextlib
import os
import signal
import socket
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from typing import Any

import docker
from docker.models.containers import Container
from docker.utils.socket import frames_iter

from warmcontainer.arguments import run_args
from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.engine import endpoint, sdk
from warmcontainer.engine.sdk_arguments import create_arguments
from warmcontainer.errors import WarmcontainerError

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def main() -> None:
    """Run or pull through the SDK, and exit with the status that the CLI would give."""
    args = run_args.parse(sys.argv[2:], {})
    try:
        with sdk.explained():
            arguments = create_arguments(args)
            client = sdk.connect(endpoint.locate())
            if sys.argv[1] == "pull" or _must_pull(client, args):
                print(f"Pulling {args.image}", file=sys.stderr)
                client.images.pull(args.image, platform=args.last("--platform"))
            sys.exit(0 if sys.argv[1] == "pull" else _run(client, args, arguments))
    except WarmcontainerError as error:
        print(f"warmcontainer: error: {error}", file=sys.stderr)
        text = error.problem.lower()
        missing = "executable file not found" in text or "no such file or directory" in text
        in_exec = "exec" in text
        if in_exec and missing:
            sys.exit(127)
        sys.exit(126 if in_exec and "denied" in text else 125)


def _must_pull(client: docker.DockerClient, args: RunArgs) -> bool:
    policy = args.last("--pull") or "missing"
    missing = sdk.SdkEngine(client).image(args.image) is None
    return policy == "always" or (policy == "missing" and missing)


def _run(client: docker.DockerClient, args: RunArgs, arguments: dict[str, Any]) -> int:
    """Create and start the container, and return the exit status."""
    detach = args.is_on("--detach")
    container = client.containers.create(
        args.image, list(args.command), auto_remove=detach and args.is_on("--rm"), **arguments
    )
    if detach:
        container.start()
        print(container.id)
        return 0
    try:
        interactive = args.is_on("--interactive")
        with _attached(container, interactive) as stream:
            return _relay(container, stream, interactive, args.is_on("--tty"))
    finally:
        if args.is_on("--rm"):
            container.remove(v=True, force=True)


@contextlib.contextmanager
def _attached(container: Container, interactive: bool) -> Iterator[Any]:
    """Yield the container's streams, before it starts."""
    stream = container.attach_socket(
        params={"stdin": int(interactive), "stdout": 1, "stderr": 1, "stream": 1}
    )
    # The SDK ties the socket and its response in a cycle. The garbage collector would close them
    # in the wrong order, for which newer Pythons print a traceback.
    with contextlib.closing(getattr(stream, "_response", stream)):
        yield stream


def _relay(container: Container, stream: Any, interactive: bool, terminal: bool) -> int:
    """Start the container, and pass on its streams, signals and size until it exits."""

    def forward(number: int, _frame: object) -> None:
        with contextlib.suppress(*sdk.FAILURES):
            container.kill(number)

    def resize(*_: object) -> None:
        with contextlib.suppress(OSError, *sdk.FAILURES):
            size = os.get_terminal_size()
            container.resize(size.lines, size.columns)

    container.start()
    for number in _FORWARDED:
        signal.signal(number, forward)
    connection: Any = getattr(stream, "_sock", stream)
    connection.settimeout(None)
    if terminal:
        signal.signal(signal.SIGWINCH, resize)
        resize()
    if interactive:
        threading.Thread(target=_send_input, args=[connection], daemon=True).start()
    with _raw_terminal() if terminal and interactive and os.isatty(0) else contextlib.nullcontext():
        for channel, data in frames_iter(stream, terminal):  # type: ignore[no-untyped-call]
            output = sys.stderr.buffer if channel == 2 else sys.stdout.buffer
            output.write(data)
            output.flush()
    return int(container.wait()["StatusCode"])


def _send_input(connection: socket.socket) -> None:
    """Copy our stdin to the container, and then close the container's."""
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 16):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
