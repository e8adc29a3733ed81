"""Which engine the user's CLI would talk to, and which CLI that is."""

import hashlib
import os
from typing import NamedTuple

from warmcontainer.errors import EngineError
from warmcontainer.host import processes
from warmcontainer.host.store import read_json

_DEFAULT = "unix:///var/run/docker.sock"


class Endpoint(NamedTuple):
    url: str
    cli: tuple[str, ...]
    """The words before `run` or `pull`. Empty if no CLI is installed."""

    @property
    def socket_path(self) -> str | None:
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else None

    def command(self, *words: str) -> list[str]:
        """A CLI command. With no CLI, a stand-in takes `run` and `pull` through the SDK."""
        return [
            *(self.cli or processes.python_command("warmcontainer.host.sdk_cli", "main")),
            *words,
        ]


def find_cli(engine: str = "auto") -> tuple[str, ...]:
    names = ("docker", "podman") if engine == "auto" else (engine,)
    return tuple(filter(None, map(processes.find_program, names)))[:1]


def locate(engine: str = "auto") -> Endpoint:
    """`engine` is the setting of that name."""
    return Endpoint(os.environ.get("DOCKER_HOST") or _context_url(), find_cli(engine))


def _context_url() -> str:
    folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    config = read_json(os.path.join(folder, "config.json"))
    current = config.get("currentContext") if isinstance(config, dict) else None
    name = os.environ.get("DOCKER_CONTEXT") or current or "default"
    if name == "default":
        return _DEFAULT
    hashed = hashlib.sha256(os.fsencode(str(name))).hexdigest()
    try:
        meta = read_json(os.path.join(folder, "contexts", "meta", hashed, "meta.json"))
        return str(meta["Endpoints"]["docker"]["Host"])
    except (TypeError, KeyError) as error:
        raise EngineError(
            f"the Docker context {name!r} does not exist",
            fix="choose one from `docker context ls`",
        ) from error
