"""Have a container's health check wait until its restore has an outcome.

Partway through, the program's files are back and its ports answer on loopback. A check that passed
then would send clients to a program that is still asleep, or is about to be started afresh.
"""

import shlex
from collections.abc import Sequence

from warmcontainer.helper.protocol import TOOLS
from warmcontainer.planner.facts import Image
from warmcontainer.prepare.setup import Setup


def held(check: Sequence[str], has_shell: bool) -> list[str]:
    """Return a check, in the form of Docker's `Test`, that waits for the outcome. Empty if none.

    With a shell, it also works in an image that is committed from the container.
    """
    wait = [f"{TOOLS}/pid1", "check"]
    match check:
        case ["CMD", *words] if words and not has_shell:
            return ["CMD", *wait, *words]
        case ["CMD", *words] if words:
            return held(["CMD-SHELL", f"exec {shlex.join(words)}"], has_shell)
        case ["CMD-SHELL", text]:
            return ["CMD-SHELL", f"{shlex.join(wait)} 2>/dev/null; {text}"]
    return []


def has_shell(setup: Setup, image: Image) -> bool:
    """Return whether the image has /bin/sh."""
    from warmcontainer.engine.image_files import files_of  # `run` would wait for it.

    with files_of(setup.engine, setup.store, image.id) as files:
        return files.size_bytes("/bin/sh") > 0
