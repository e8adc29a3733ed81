"""Be `docker`: hand all but the commands that start containers to the real CLI, at once."""

import os

from warmcontainer.arguments import global_options
from warmcontainer.system import processes


def hand_over_unless_ours(words: list[str]) -> None:
    """Become the real CLI, unless the command is `run`, `create` or `compose`."""
    _, rest = global_options.split(words)
    command = rest[1:] if rest[:1] == ["container"] else rest
    if command[:1] not in (["run"], ["create"]) and rest[:1] != ["compose"]:
        become_docker(words)


def become_docker(words: list[str]) -> None:
    """Replace this process by the real `docker`, or by Podman."""
    if cli := processes.find_program("docker") or processes.find_program("podman"):
        processes.become([cli, *words])
    os.write(2, b"warmcontainer: error: there is no real docker on the PATH. Fix: install it\n")
    raise SystemExit(127)
