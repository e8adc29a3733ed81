"""The user's Compose line. We take our own flags out of it, and read little else."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warmcontainer.arguments import run_args
from warmcontainer.arguments.docker_flags import flags_in_help
from warmcontainer.arguments.global_options import ENGINE_VARIABLES
from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.engine import endpoint, podman, redirect
from warmcontainer.engine.endpoint import Endpoint
from warmcontainer.engine.proxy import Proxy
from warmcontainer.errors import EngineError, UsageError

OWN_FLAGS = {"--warm-service": True, "--warm-enable": True}
CREATING = ("up", "create", "run", "scale", "watch")
"""The subcommands that can create a container."""


class ComposeLine(NamedTuple):
    """A `docker compose` command, as the user gave it."""

    engine: Endpoint
    options: Sequence[tuple[str, str | None]]
    """Docker's own, from before `compose`."""
    environment: Mapping[str, str]
    words: Sequence[str]
    """Those after `compose`, without our flags."""
    own: Sequence[Flag] = ()

    @property
    def chosen_services(self) -> list[str]:
        return [flag.value or "" for flag in self.own if flag.name == "--warm-service"]

    def options_before(self, subcommands: Sequence[str]) -> list[Sequence[str]]:
        """Return the words before one of these subcommands. Empty if the line has another.

        A word that follows a flag may be that flag's value, so there can be several readings.
        """
        found = []
        for number, word in enumerate(self.words):
            if word in subcommands:
                found.append(self.words[:number])
            may_be_value = number > 0 and re.fullmatch("-[^=]+", self.words[number - 1])
            if not (word.startswith("-") or may_be_value):
                break
        return found

    def command(self, words: Sequence[str], proxy: Proxy | None = None) -> list[str]:
        """Return the command for other words after `compose`, through the proxy if there is one."""
        replaced = ENGINE_VARIABLES.keys() - {"--config"} if proxy else set()
        kept = [Flag(*option) for option in self.options if option[0] not in replaced]
        options = [word for option in kept for word in option.words()]
        ours = redirect.cli_options(proxy) if proxy else []
        if podman.is_podman(self.engine.cli[0]):  # It hands these words to Compose's own program.
            return self.engine.command(*options, "compose", *ours, *words)
        return self.engine.command(*options, *ours, "compose", *words)

    def proxied_environment(self) -> dict[str, str]:
        return {**self.environment, **redirect.builder_variables(self.engine.url)}

    def split(self, words: Sequence[str], *subcommand: str) -> RunArgs:
        """Split words at their first operand. Compose's help says which flags take a value."""

        def listed() -> dict[str, bool]:
            import subprocess

            done = subprocess.run(self.command([*subcommand, "--help"]), capture_output=True)
            return flags_in_help(done.stdout.decode(errors="replace"))

        return run_args.parse(words, OWN_FLAGS, listed)


def read(
    options: Sequence[tuple[str, str | None]], words: Sequence[str], environment: Mapping[str, str]
) -> ComposeLine:
    """Our flags may stand anywhere, except in the command of a `run` or `exec`."""
    engine = endpoint.locate()
    if not engine.cli:
        raise EngineError("`compose` needs the docker CLI", fix="install it, with Compose")
    # Compose obeys this variable under Podman too.
    engine = engine._replace(url=os.environ.get("DOCKER_HOST") or engine.url)
    line = ComposeLine(engine, options, environment, words)
    has_own = any(word.partition("=")[0] in OWN_FLAGS for word in words)
    if has_own and line.options_before(["run", "exec"]):
        outer = line.split(words)
        inner = line.split(outer.command, outer.image)
        kept, own = [*outer.options, *outer.operands[:1], *inner.words()], [*outer.own, *inner.own]
    else:
        kept, own, rest = [], [], iter(words)
        for word in rest:
            name, equals, value = word.partition("=")
            if name in OWN_FLAGS:
                own.append(Flag(name, value if equals else next(rest, "")))
            else:
                kept.append(word)
    if empty := [flag.name for flag in own if not flag.value]:
        raise UsageError(f"{empty[0]} needs a value", fix="name a service or a kind")
    return line._replace(words=kept, own=own)
