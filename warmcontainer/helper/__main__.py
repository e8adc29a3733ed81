"""Answer the host's requests, until it closes our input.

Usage: python3 -m warmcontainer.helper [--enters [--gpu]]

With `--enters`, the helper has the rights to enter containers. Without, it only installs.
"""

import os
import sys
from collections.abc import Callable

from warmcontainer.helper import protocol
from warmcontainer.helper.install import install
from warmcontainer.helper.protocol import SNAPSHOT, Done, Failure


def main() -> None:
    if "--enters" not in sys.argv:
        return _serve(lambda _: Done(versions=install()))
    from warmcontainer.helper.session import Session

    return _serve(Session("--gpu" in sys.argv).answer)


def _serve(answer: Callable[[protocol.Message], Done]) -> None:
    for line in sys.stdin:
        try:
            reply: protocol.Message = answer(protocol.from_line(line))
            _hand_over()
        except Exception as error:
            reply = protocol.Failed(Failure.of(error).obstacles)
        print(protocol.to_line(reply), end="", flush=True)
    os._exit(0)


def _hand_over() -> None:
    """Make the snapshot's files private to the owner of its folder."""
    if os.access(SNAPSHOT, os.W_OK):
        owner = os.stat(SNAPSHOT)
        for entry in os.scandir(SNAPSHOT):
            os.chmod(entry, 0o600)
            os.chown(entry, owner.st_uid, owner.st_gid)


if __name__ == "__main__":
    main()
