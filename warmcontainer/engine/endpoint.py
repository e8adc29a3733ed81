"""Which engine the user's CLI would talk to, and which CLI that is."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from warmcontainer.engine import podman
from warmcontainer.errors import EngineError
from warmcontainer.system import processes
from warmcontainer.system.small_files import read_json

_DEFAULT = "unix:///var/run/docker.sock"


class Endpoint(NamedTuple):
    """An engine's address, and the CLI that talks to it."""

    url: str
    cli: tuple[str, ...]
    """The words before `run` or `pull`. Empty if no CLI is installed."""

    @property
    def socket_path(self) -> str | None:
        """The engine's Unix socket, or None if it is reached another way."""
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else None

    def with_options(self, cli_options: Sequence[str]) -> "Endpoint":
        """Return an endpoint whose commands get these options of Docker's own."""
        return self._replace(cli=(*self.cli, *cli_options)) if self.cli else self

    def command(self, *words: str) -> list[str]:
        """Return a CLI command. With no CLI, a stand-in takes `run` and `pull` through the SDK."""
        program = self.cli or processes.python_command("warmcontainer.engine.sdk_cli", "main")
        return [*program, *words]


def find_cli(engine: str = "auto") -> tuple[str, ...]:
    """Return the path of `docker` or `podman`, as a tuple of one or none."""
    names = ("docker", "podman") if engine == "auto" else (engine,)
    return tuple(filter(None, map(processes.find_program, names)))[:1]


def locate(engine: str = "auto") -> Endpoint:
    """Return the engine that the user's CLI would use. `engine` is the setting of that name."""
    cli = find_cli(engine)
    if engine == "podman" and not cli:
        raise EngineError("Podman is not installed", fix="install it, or set `engine` to auto")
    if cli and podman.is_podman(cli[0]):
        return Endpoint(podman.api_url(), cli)
    return Endpoint(os.environ.get("DOCKER_HOST") or _context_url(), cli)


def context_files() -> tuple[str, str]:
    """Return the CLI's config file, and the description of the context in use."""
    import hashlib

    hashed = hashlib.sha256(os.fsencode(context_name())).hexdigest()
    return in_config("config.json"), in_config("contexts", "meta", hashed, "meta.json")


def in_config(*names: str) -> str:
    """Return a path in the CLI's config folder."""
    return os.path.join(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), *names)


def context_name() -> str:
    config = read_json(in_config("config.json"))
    current = config.get("currentContext") if isinstance(config, dict) else None
    return str(os.environ.get("DOCKER_CONTEXT") or current or "default")


def _context_url() -> str:
    """Return the address of the Docker context in use."""
    if (name := context_name()) == "default":
        return _DEFAULT
    try:
        return str(read_json(context_files()[1])["Endpoints"]["docker"]["Host"])
    except (TypeError, KeyError) as error:
        raise EngineError(
            f"the Docker context {name!r} does not exist", fix="choose one from `docker context ls`"
        ) from error


def unreachable(endpoint: Endpoint, error: BaseException) -> EngineError:
    """Return the error for an engine that is not installed, not running, forbidden or silent."""
    url = endpoint.url
    if isinstance(error, PermissionError):
        return EngineError(
            f"no permission to use the container engine at {url}",
            fix="add yourself to the docker group and log in again",
        )
    if isinstance(error, TimeoutError):
        return EngineError(
            f"the container engine at {url} is not answering", fix="check its log, or restart it"
        )
    if isinstance(error, FileNotFoundError) and not endpoint.cli:
        return EngineError(
            f"Docker is not installed: there is no docker command and no engine at {url}",
            fix="install Docker or Podman, or set DOCKER_HOST",
        )
    return EngineError(
        f"the container engine at {url} is not running",
        fix="start it (`sudo systemctl start docker`), or set DOCKER_HOST",
    )
