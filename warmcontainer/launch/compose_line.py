"""Take a `docker compose` line apart, and ask Compose what it means."""

import itertools
import json
import os
import subprocess
from collections.abc import Sequence
from typing import Any, NamedTuple

from warmcontainer.errors import InputError, UsageError

_VALUED = (
    *("-f", "--file", "-p", "--project-name", "--profile", "--env-file", "--project-directory"),
    *("--ansi", "--progress", "--parallel"),
)
_OWN = "--warm-service"
_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDES = [
    f"{stem}.override.{end}" for stem in ("compose", "docker-compose") for end in ("yml", "yaml")
]


class ComposeLine(NamedTuple):
    program: Sequence[str]
    options: list[str]
    rest: list[str]
    """From the subcommand on."""
    chosen: list[str]
    """The services of `--warm-service`."""

    def words(self, added: Sequence[str] = ()) -> list[str]:
        return [*self.program, *self.options, *added, *self.rest]

    def values(self, *names: str) -> list[str]:
        pairs = zip(["", *self.options], self.options, strict=False)
        return [value for name, value in pairs if name in names]

    def ask(self, *words: str) -> str:
        line = [*self.program, *self.options, *words]
        done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            said = " ".join(done.stderr.strip().splitlines()[-1:])
            raise InputError(f"Compose cannot read the project: {said}", fix="correct that")
        return done.stdout

    def project(self, *services: str, every_profile: bool = False) -> dict[str, Any]:
        profiles = ["--profile", "*"] * every_profile
        return dict(json.loads(self.ask(*profiles, "config", "--format=json", *services)))

    def implied_files(self) -> list[str]:
        """Those that Compose finds by itself, and would no longer once we name one."""
        if self.values("-f", "--file"):
            return []
        env = dict(
            row.partition("=")[::2] for row in self.ask("config", "--environment").splitlines()
        )
        if env.get("COMPOSE_FILE"):
            return env["COMPOSE_FILE"].split(env.get("COMPOSE_PATH_SEPARATOR") or ":")
        folder = os.path.abspath([".", *self.values("--project-directory")][-1])
        while not _first_in(folder, _FILE_NAMES) and folder != "/":
            folder = os.path.dirname(folder)
        return _first_in(folder, _FILE_NAMES) + _first_in(folder, _OVERRIDES)


def _first_in(folder: str, names: Sequence[str]) -> list[str]:
    return list(filter(os.path.exists, (os.path.join(folder, name) for name in names)))[:1]


def parse(program: Sequence[str], words: Sequence[str]) -> ComposeLine:
    """Our option may stand anywhere, except in the command of a `run` or `exec`."""
    line, remaining = ComposeLine(program, [], [], []), iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name[:2] in ("-f", "-p") and len(name) > 2:
            name, equals, value = name[:2], "=", word[2:]
        if name == _OWN and (line.rest[:1] not in (["run"], ["exec"]) or len(line.rest) == 1):
            line.chosen.append(value if equals else next(remaining, ""))
            if not line.chosen[-1]:
                raise UsageError(f"{_OWN} needs a value", fix="name a service")
        elif line.rest or not word.startswith("-"):
            line.rest.append(word)
        elif name in _VALUED:
            line.options.extend([name, *([value] if equals else itertools.islice(remaining, 1))])
        else:
            line.options.append(word)
    return line
