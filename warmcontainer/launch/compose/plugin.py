"""Find the words that start Compose.

The `docker` CLI starts a plug-in twice, first to ask for its name, and that takes as long as an
`up` that changes nothing. We need Compose twice ourselves, so we start the plug-in as the CLI
would, where it is certain which one the CLI would take.
"""

import contextlib
import os
from collections.abc import Sequence

from warmcontainer.errors import EngineError
from warmcontainer.system import processes

# In the order of the CLI's search, after the user's own folder.
_SYSTEM_FOLDERS = [
    f"{prefix}/docker/cli-plugins"
    for prefix in ("/usr/local/lib", "/usr/local/libexec", "/usr/lib", "/usr/libexec")
]


def compose_program(cli_options: Sequence[str]) -> list[str]:
    """Return the words that start Compose.

    `cli_options` are Docker's own, from before `compose`.
    """
    docker = processes.find_program("docker")
    if docker and (plugin := _plugin_of(docker)):
        # This tells the plug-in that it is one, and where the CLI is.
        os.environ["DOCKER_CLI_PLUGIN_ORIGINAL_CLI_COMMAND"] = docker
        return [plugin, *cli_options, "compose"]
    from warmcontainer.engine import endpoint

    if not (cli := endpoint.find_cli()):
        raise EngineError("`compose` needs the docker CLI", fix="install it, with Compose")
    return [*cli, *cli_options, "compose"]


def _plugin_of(docker: str) -> str:
    """Return the plug-in that this CLI would start, if that is certain.

    It is not for a wrapper, a snap or Podman, nor for a CLI with more plug-in folders.
    """
    config = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    if os.path.basename(os.path.realpath(docker)) != "docker" or not _is_binary(docker):
        return ""
    with contextlib.suppress(OSError), open(f"{config}/config.json", "rb") as file:
        if b"clipluginsextradirs" in file.read().lower():
            return ""
    paths = (f"{folder}/docker-compose" for folder in (f"{config}/cli-plugins", *_SYSTEM_FOLDERS))
    first = next(filter(os.path.lexists, paths), "")
    return first if _is_binary(first) and os.access(first, os.X_OK) else ""


def _is_binary(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"
    return False
