"""Take a `docker run` line apart exactly as Docker does, and put it together again."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from warmcontainer.arguments.docker_flags import ALIASES, TAKES_VALUE
from warmcontainer.errors import UsageError

OWN_PREFIX = "--warm-"
_TRUE = ("1", "t", "true")

# What must stay unique to the user's container, or would tie up their terminal.
_IDENTITY = (
    *("--name", "--cidfile", "--label", "--label-file", "--restart", "--rm", "--pull"),
    *("--publish", "--publish-all", "--ip", "--ip6", "--link-local-ip", "--mac-address"),
    *("--network-alias", "--detach", "--detach-keys", "--attach", "--interactive", "--tty"),
    "--sig-proxy",
    *("--replace", "--rmi", "--pidfile", "--conmon-pidfile", "--sdnotify"),  # Podman's
)


class Flag(NamedTuple):
    """One option. A switch has no value."""

    name: str
    value: str | None = None

    def words(self) -> list[str]:
        """Return the flag as it stands on a command line."""
        return [self.name if self.value is None else f"{self.name}={self.value}"]


class RunArgs(NamedTuple):
    """A `docker run` line, taken apart."""

    options: tuple[str, ...]
    """Docker's options as the user typed them, less ours."""
    flags: tuple[Flag, ...]
    """The same options, one a flag, under their long names."""
    operands: tuple[str, ...]
    """The image and the command, with the `--` before them if there was one."""
    own: tuple[Flag, ...] = ()
    understood: bool = True
    """False if an unknown flag hides where the image is. Then nothing may be added."""

    @property
    def image(self) -> str:
        return next(iter(self._positional()), "")

    @property
    def command(self) -> tuple[str, ...]:
        return self._positional()[1:]

    def _positional(self) -> tuple[str, ...]:
        """Return the image and the command, without a leading `--`."""
        return self.operands[1:] if self.operands[:1] == ("--",) else self.operands

    def values(self, name: str) -> list[str]:
        """Return each value that the flag was given, in order."""
        return [flag.value or "" for flag in self.flags if flag.name == name]

    def last(self, name: str) -> str | None:
        """Return the flag's last value, which is the one that Docker takes, or None."""
        return next(reversed(self.values(name)), None)

    def is_on(self, name: str) -> bool:
        """Return whether a switch is given and not set to false."""
        return self.last(name) is not None and is_true(self.last(name) or None)

    def words(self, added: Iterable[str] = ()) -> list[str]:
        """Return the line after `run`. The `added` flags come last, where a repeated `-e` wins."""
        return [*self.options, *added, *self.operands]

    def with_flags(self, flags: Iterable[Flag]) -> "RunArgs":
        """Return the line with these options in place of the user's."""
        flags = tuple(flags)
        return self._replace(flags=flags, options=tuple(w for f in flags for w in f.words()))

    def with_command(self, command: Sequence[str], entrypoint: str | None = None) -> "RunArgs":
        """Return the line with another command, and with another entrypoint if one is given."""
        override = [] if entrypoint is None else [Flag("--entrypoint", entrypoint)]
        return self.with_flags([*self.flags, *override])._replace(operands=(self.image, *command))

    def anonymous(self) -> "RunArgs":
        """Return the line without its name, ports and terminal, so that it can run beside the real
        one.
        """
        kept = (flag for flag in self.flags if flag.name not in _IDENTITY)
        return self.with_flags(_without_addresses(flag) for flag in kept)


def is_true(switch_value: str | None) -> bool:
    """Read a switch's value as Docker does. No value means true."""
    return switch_value is None or switch_value.lower() in _TRUE


def parse(
    words: Sequence[str],
    own: Mapping[str, bool],
    installed_flags: Callable[[], Mapping[str, bool]] = dict,
) -> RunArgs:
    """Split the words after `run`.

    `own` says which options are ours and whether each takes a value. `installed_flags` is asked
    only about a flag that our table lacks.
    """
    options: list[str] = []
    flags: list[Flag] = []
    ours: list[Flag] = []
    understood = True
    rest = iter(words)
    operands: tuple[str, ...] = ()
    may_be_value = False
    for word in rest:
        name, equals, value = word.partition("=")
        if name in own:
            ours.append(_own_flag(name, value if equals else None, own[name], rest))
        elif name.startswith(OWN_PREFIX):
            raise _unknown_option(name, own)
        elif word.startswith("-") and word not in ("-", "--"):
            options.append(word)
            try:
                flags += _docker_flags(word, rest, options, installed_flags)
            except LookupError:
                understood, may_be_value = False, True
                continue
        elif may_be_value and word != "--":
            options.append(word)
        else:
            operands = (word, *rest)
        may_be_value = False
    return RunArgs(tuple(options), tuple(flags), operands, tuple(ours), understood)


def _own_flag(name: str, value: str | None, takes_value: bool, rest: Iterator[str]) -> Flag:
    """Read one of our options, taking the next word if that is its value."""
    if takes_value and value is None:
        value = next(rest, None)
        if value is None:
            raise UsageError(f"{name} needs a value", fix=f"write {name} VALUE before the image")
    return Flag(name, value)


def _unknown_option(name: str, own: Iterable[str]) -> UsageError:
    """Return the error for a misspelt option of ours, with the nearest right one."""
    from difflib import get_close_matches

    near = get_close_matches(name, list(own), n=1, cutoff=0.7)
    return UsageError(
        f"unknown option {name}", fix=f"did you mean {near[0]}?" if near else "see --help"
    )


def _docker_flags(
    word: str,
    rest: Iterator[str],
    options: list[str],
    installed_flags: Callable[[], Mapping[str, bool]],
) -> list[Flag]:
    """Read one word, and the next if it is the value. Raises LookupError for an unknown flag."""

    def takes_value(name: str) -> bool:
        return TAKES_VALUE[name] if name in TAKES_VALUE else installed_flags()[name]

    def next_word() -> str:
        value = next(rest, None)
        if value is None:
            raise LookupError(word)
        options.append(value)
        return value

    if word.startswith("--"):
        name, equals, value = word.partition("=")
        name = ALIASES.get(name, name)
        if equals:
            return [Flag(name, value)]
        return [Flag(name, next_word() if takes_value(name) else None)]

    found: list[Flag] = []
    for position, letter in enumerate(word[1:], start=2):
        name, tail = ALIASES.get(f"-{letter}", f"-{letter}"), word[position:]
        if len(tail) > 1 and tail[0] == "=":
            return [*found, Flag(name, tail[1:])]
        if takes_value(name):
            return [*found, Flag(name, tail or next_word())]
        found.append(Flag(name))
    return found


def _without_addresses(flag: Flag) -> Flag:
    """Return a `--network` flag without its fixed addresses, and any other flag as it is."""
    if flag.name != "--network" or not flag.value:
        return flag
    taken = ("ip=", "ip6=", "alias=", "mac-address=", "link-local-ip=")
    return Flag(flag.name, ",".join(f for f in flag.value.split(",") if not f.startswith(taken)))
