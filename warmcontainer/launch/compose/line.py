"""Take a `docker compose` line apart, and ask Compose what it means."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warmcontainer.arguments.docker_flags import flags_in_help
from warmcontainer.arguments.run_args import Flag, is_true
from warmcontainer.errors import InputError, UsageError
from warmcontainer.launch.compose import flags as known_flags
from warmcontainer.system import nameless

OWN_FLAGS = {"--warm-service": True, "--warm-enable": True}
# Go's garbage collector takes a good part of the time of a command that only reads the project.
_SELDOM_COLLECTING = {"GOMEMLIMIT": "512MiB", "GOGC": "off"}
_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDE_NAMES = [
    f"{stem}.override.{end}" for stem in ("compose", "docker-compose") for end in ("yml", "yaml")
]


class Invocation(NamedTuple):
    """A command to run."""

    words: list[str]
    environment: Mapping[str, str] = {}
    """What to add to ours."""


class Question:
    """A running subcommand. It starts without `subprocess`, whose import would delay it by 5 ms."""

    def __init__(self, invocation: Invocation, input_fd: int) -> None:
        self._outputs = [nameless.file(), nameless.file()]
        streams = [(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate([input_fd, *self._outputs])]
        words, environment = invocation
        environment = {**_SELDOM_COLLECTING, **os.environ, **environment}
        self._pid = os.posix_spawn(words[0], words, environment, file_actions=streams)

    def answer(self) -> str:
        """Wait for it, and return what it printed. Raises InputError if it failed."""
        _, status = os.waitpid(self._pid, 0)
        printed = []
        for fd in self._outputs:
            with open(fd, encoding="utf-8", errors="replace") as file:
                file.seek(0)
                printed.append(file.read())
        if status:
            said = " ".join(printed[1].strip().splitlines()[-1:])
            raise InputError(f"Compose cannot read the project: {said}", fix="correct that")
        return printed[0]


class ComposeLine(NamedTuple):
    """A `docker compose` line, taken apart."""

    program: Sequence[str]
    options: list[Flag]
    """Those before the subcommand."""
    own: list[Flag]
    subcommand: str = ""
    flags: Sequence[Flag] = ()
    """Those of a subcommand that can create containers."""
    operands: Sequence[str] = ()
    rest: Sequence[str] = ()
    """The words from the subcommand on, as they were typed but without our flags."""
    is_understood: bool = True

    def values(self, *names: str) -> list[str]:
        """Return the values of these flags of the subcommand."""
        return [flag.value or "" for flag in self.flags if flag.name in names]

    def option_values(self, *names: str) -> list[str]:
        """Return the values of these options from before the subcommand."""
        return [flag.value or "" for flag in self.options if flag.name in names]

    def is_on(self, *names: str) -> bool:
        """Return whether a switch is given, under any of its names, and not set to false."""
        given = [flag.value for flag in (*self.options, *self.flags) if flag.name in names]
        return bool(given) and is_true(given[-1])

    @property
    def creates_containers(self) -> bool:
        is_real = self.is_understood and not self.is_on("-h", "--help")
        return is_real and self.subcommand in known_flags.CREATING

    @property
    def named_services(self) -> list[str]:
        if self.subcommand == "run":
            return list(self.operands[:1])
        return [word.partition("=")[0] for word in self.operands]

    @property
    def chosen_services(self) -> list[str]:
        """The services that `--warm-service` names."""
        return [flag.value or "" for flag in self.own if flag.name == "--warm-service"]

    def without_flags(self, *names: str) -> "ComposeLine":
        """Return the line without these flags of the subcommand."""
        flags = [flag for flag in self.flags if flag.name not in names]
        words = [_word(flag) for flag in flags]
        return self._replace(flags=flags, rest=[self.subcommand, *words, *self.operands])

    def invocation(self, words: Sequence[str], added_file: str = "") -> Invocation:
        """Return the command for a subcommand's `words`, with one more file after the user's."""
        line = [*self.program, *map(_word, self.options)]
        if not added_file:
            return Invocation([*line, *words])
        if self.option_values("-f", "--file"):
            return Invocation([*line, f"--file={added_file}", *words])
        # With `-f`, Compose would no longer read the working folder's `.env`.
        files = [*self._implied_files(), added_file]
        separator = "\n" if any(":" in path for path in files) else ":"
        environment = {"COMPOSE_FILE": separator.join(files), "COMPOSE_PATH_SEPARATOR": separator}
        return Invocation([*line, *words], environment)

    def ask(self, *words: str, added_file: str = "") -> Question:
        """Start a subcommand on the same project, whose answer can be awaited later."""
        return Question(self.invocation(words, added_file), self.project_input())

    def project_input(self) -> int:
        """Return stdin for a subcommand of ours. A project on ours can be read again and again."""
        if "-" not in self.option_values("-f", "--file"):
            return os.open(os.devnull, os.O_RDONLY)
        if not os.path.isfile("/dev/stdin"):
            with open(0, "rb", closefd=False) as ours:
                copy = nameless.file(ours.read())
            os.dup2(copy, 0)
            os.close(copy)
        os.lseek(0, 0, os.SEEK_SET)
        return 0

    def variables(self) -> dict[str, str]:
        """Return the variables that Compose fills in, which include those of `.env`."""
        rows = self.ask("config", "--environment").answer().splitlines()
        return {name: value for name, _, value in (row.partition("=") for row in rows)}

    def _implied_files(self) -> list[str]:
        """Return the files that Compose finds by itself, and would not once we name one."""
        chosen = self.option_values("--workdir") + self.option_values("--project-directory")
        folder = os.path.abspath(chosen[-1] if chosen else ".")
        env_files = self.option_values("--env-file")
        env_files += [*os.environ.get("COMPOSE_ENV_FILES", "").split(","), f"{folder}/.env"]
        names_files = any(map(_has_file_settings, env_files))
        variables = self.variables() if names_files else dict(os.environ)
        if files := variables.get("COMPOSE_FILE"):
            return files.split(variables.get("COMPOSE_PATH_SEPARATOR") or ":")
        while not _first_in(folder, _FILE_NAMES) and folder != "/":
            folder = os.path.dirname(folder)
        return _first_in(folder, _FILE_NAMES) + _first_in(folder, _OVERRIDE_NAMES)


def parse(program: Sequence[str], words: Sequence[str]) -> ComposeLine:
    """Take the words after `compose` apart.

    Our flags may stand anywhere, except in the command of a `run` or `exec`.
    """
    reader = _WordReader(program, words)
    options = reader.take_flags(known_flags.GLOBAL)
    subcommand = reader.take_word() if reader.is_understood else ""
    reader.typed = [subcommand] if subcommand else []
    flags, operands = [], []
    if subcommand in known_flags.CREATING:
        table = known_flags.CREATING[subcommand]
        flags = reader.take_flags(table, subcommand)
        while reader.words and reader.is_understood:
            if subcommand == "run" or reader.words[0] == "--":
                operands += reader.take_rest()
            else:
                operands.append(reader.take_word())
                flags += reader.take_flags(table, subcommand)
    elif subcommand != "exec":
        while reader.words:
            if not reader.take_own_flag():
                reader.take_word()
    rest = [*reader.typed, *reader.words]
    return ComposeLine(
        program, options, reader.own, subcommand, flags, operands, rest, reader.is_understood
    )


class _WordReader:
    """Reads flags as Go's pflag does."""

    def __init__(self, program: Sequence[str], words: Sequence[str]) -> None:
        self._program, self.words = program, list(words)
        self.own: list[Flag] = []
        self.typed: list[str] = []
        self.is_understood = True

    def take_word(self) -> str:
        """Consume the next word, keeping it for Compose."""
        self.typed += self.words[:1]
        return self.words.pop(0) if self.words else ""

    def take_rest(self) -> list[str]:
        """Consume all the words that are left."""
        if self.words[0] == "--":
            self.take_word()
        return [self.take_word() for _ in list(self.words)]

    def take_own_flag(self) -> bool:
        """Consume the next flag if it is ours, and return whether it was."""
        name, equals, value = self.words[0].partition("=")
        if name not in OWN_FLAGS:
            return False
        del self.words[0]
        if not equals and self.words:
            value = self.words.pop(0)
        if not value:
            raise UsageError(f"{name} needs a value", fix="name a service or a kind")
        self.own.append(Flag(name, value))
        return True

    def take_flags(self, table: Mapping[str, bool], *subcommand: str) -> list[Flag]:
        """Consume and return flags, up to the first operand or one that Compose does not know
        either.
        """
        found: list[Flag] = []
        while self.words and self.words[0].startswith("-") and self.words[0] not in ("-", "--"):
            if self.take_own_flag():
                continue
            flags, count = _read_flags(self.words, table)
            if not count:
                flags, count = _read_flags(self.words, {**self._in_help(subcommand), **table})
            if not count:
                self.is_understood = False
                break
            found += flags
            for _ in range(count):
                self.take_word()
        return found

    def _in_help(self, subcommand: Sequence[str]) -> dict[str, bool]:
        """Return the flags that the installed Compose lists for a subcommand."""
        import subprocess

        command = [*self._program, *subcommand, "--help"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return flags_in_help(done.stdout)


def _read_flags(words: Sequence[str], table: Mapping[str, bool]) -> tuple[list[Flag], int]:
    """Return the flags of the first word, and how many words they take: none for a wrong one."""
    word = words[0]
    found: list[Flag] = []
    while True:
        if word.startswith("--"):
            name, equals, attached = word.partition("=")
        else:
            name, attached = word[:2], word[2:].removeprefix("=")
            equals = "=" if word[2:3] == "=" else ""
        if name not in table:
            return [], 0
        if equals or (attached and table[name]):
            return [*found, Flag(name, attached)], 1
        if table[name]:
            return ([*found, Flag(name, words[1])], 2) if words[1:] else ([], 0)
        found.append(Flag(name, None))
        if not attached:
            return found, 1
        word = f"-{attached}"


def _word(flag: Flag) -> str:
    return flag.name if flag.value is None else f"{flag.name}={flag.value}"


def _has_file_settings(env_file: str) -> bool:
    """Return whether an env file may change which files Compose reads."""
    with contextlib.suppress(OSError), open(env_file, "rb") as file:
        text = file.read()
        return b"COMPOSE_FILE" in text or b"COMPOSE_PATH_SEPARATOR" in text
    return False


def _first_in(folder: str, names: Sequence[str]) -> list[str]:
    """Return the first of these files that the folder has, as a list of one or none."""
    return list(filter(os.path.exists, (os.path.join(folder, name) for name in names)))[:1]
