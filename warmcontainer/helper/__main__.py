"""Answer the host's requests, until it closes our input.

Usage: python3 -m warmcontainer.helper [--enters [--gpu]]

With `--enters`, the helper has the rights to enter containers. Without, it only installs.
"""

import errno
import os
import sys
from collections.abc import Callable

from warmcontainer.helper import protocol
from warmcontainer.helper.gpu import Gpu
from warmcontainer.helper.protocol import SNAPSHOT, Done, Failure, Obstacle


def main() -> None:
    if "--enters" not in sys.argv:
        from warmcontainer.helper.install import install

        return _serve(lambda _: Done(versions=install()), take_back=lambda: None)
    # The driver and CRIU get ready while the rest is compiled, and the container starts.
    gpu = Gpu() if "--gpu" in sys.argv else None
    from warmcontainer.helper.criu import Criu

    criu = Criu()
    from warmcontainer.helper.session import Session

    session = Session(criu, gpu, lambda part: _send(protocol.Progress(part)))
    return _serve(session.answer, session.take_back)


def _serve(answer: Callable[[protocol.Message], Done], take_back: Callable[[], None]) -> None:
    try:
        for line in sys.stdin:
            try:
                done = answer(protocol.from_line(line))
                _hand_over()
            except Exception as error:
                take_back()
                _send(_as_failed(error))
            else:
                _send(done)
    finally:
        take_back()
    os._exit(0)


def _send(message: protocol.Message) -> None:
    print(protocol.to_line(message), end="", flush=True)


def _as_failed(error: Exception) -> protocol.Failed:
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        error = Failure([Obstacle("a disk is full", "free some space")])
    if not isinstance(error, Failure):
        error = Failure(
            f"the helper failed: {error if isinstance(error, OSError) else repr(error)}"
        )
    return protocol.Failed(error.obstacles, error.cause)


def _hand_over() -> None:
    """Make the snapshot's files private to the owner of its folder."""
    if os.access(SNAPSHOT, os.W_OK):
        owner = os.stat(SNAPSHOT)
        for entry in os.scandir(SNAPSHOT):
            os.chmod(entry, 0o600)
            os.chown(entry, owner.st_uid, owner.st_gid)


if __name__ == "__main__":
    main()
