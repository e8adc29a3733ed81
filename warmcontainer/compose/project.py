"""Ask Compose for the little that no request shows: secrets, inline configs and `watch`."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from warmcontainer.compose.line import CREATING, ComposeLine
from warmcontainer.errors import InputError
from warmcontainer.system import nameless
from warmcontainer.text.reporter import Reporter

_MAX_SECRET_BYTES = 64 << 10
_FOLDERS = {"configs": "/", "secrets": "/run/secrets"}
_FROM_STDIN = ("-", "-f-", "-f=-", "--file=-")


class Service(NamedTuple):
    """What a service's definition adds to its create request."""

    secrets: tuple[str, ...]
    copied: dict[str, str]
    """The configs and secrets that have no file, and that Compose copies in, by their paths."""
    is_watched: bool
    has_terminal: bool
    has_stdin: bool


class Project:
    """The project of a line. Its methods raise InputError if Compose cannot read it."""

    def __init__(self, line: ComposeLine) -> None:
        """A project on stdin is read now, and Compose gets a copy."""
        self.line, self._input = line, b""
        self._prefixes = line.options_before(CREATING)
        if any(word in _FROM_STDIN for word in self._prefixes[0]):
            self._input = sys.stdin.buffer.read()
            os.dup2(nameless.file(self._input), 0)
            os.lseek(0, 0, os.SEEK_SET)
        self._document = functools.cache(self._read)

    def service_names(self, *named: str) -> list[str]:
        """Return the named services and those that they need, or the services of every profile."""
        return list(self._document(*named, options=("--profile=*",))["services"])

    def check_chosen_services(self, say: Reporter) -> None:
        """Warn of each `--warm-service` that names no service."""
        with contextlib.suppress(InputError):
            for name in self.line.chosen_services:
                if name not in (known := self.service_names()):
                    say.warn(f"there is no service {name!r}, only {', '.join(known)}")

    def service(self, name: str) -> Service:
        try:
            service = (document := self._document())["services"][name]
        except (InputError, KeyError):  # It may be on only because the line names it.
            service = (document := self._document(name))["services"][name]
        secrets, copied = [], {}
        for section, folder in _FOLDERS.items():
            for item in service.get(section) or ():
                definition = document[section][item["source"]]
                if section == "secrets":
                    secrets.append(self._secret(definition))
                if not definition.get("file"):
                    target = os.path.join(folder, item.get("target") or item["source"])
                    copied[target] = f"{section}:{item['source']}"
        switches = (bool(service.get(name)) for name in ("develop", "tty", "stdin_open"))
        return Service(tuple(secrets), copied, *switches)

    def _read(self, *named: str, options: Sequence[str] = ()) -> Any:
        return json.loads(self._config("--format=json", *named, options=options))

    def _secret(self, definition: dict[str, str]) -> str:
        """Return the text of a secret, from its variable or its file."""
        if variable := definition.get("environment"):
            rows = (row.partition("=") for row in self._config("--environment").splitlines())
            from_env_files = {name: value for name, _, value in rows}
            return self.line.environment.get(variable) or from_env_files.get(variable, "")
        path = definition.get("file", "").replace("$$", "$")
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return os.fsdecode(file.read(_MAX_SECRET_BYTES)).removeprefix("\ufeff")
        return ""

    def _config(self, *words: str, options: Sequence[str] = ()) -> str:
        """Run `compose config` with the line's own options, and return what it prints."""
        import subprocess
        from pathlib import Path

        if any(Path(word.rpartition("=")[2]).is_fifo() for word in self._prefixes[0]):
            raise InputError("the project is in a pipe, which cannot be read twice", fix="save it")
        for prefix in self._prefixes:
            command = self.line.command([*options, *prefix, "config", *words])
            env = self.line.environment
            done = subprocess.run(
                command, input=self._input, env=env, capture_output=True, close_fds=False
            )
            if done.returncode == 0:
                return done.stdout.decode(errors="replace")
        said = " ".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
        raise InputError(f"Compose cannot read the project: {said}", fix="correct that")
