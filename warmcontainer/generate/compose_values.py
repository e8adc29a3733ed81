"""Compose's variables and env files, read as its specification describes them."""

import re
from collections.abc import Mapping

from warmcontainer.errors import InputError

MAX_DEPTH = 100
MAX_VALUE_CHARS = 1 << 20
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(rf"\$\$|\$({_NAME})|\$\{{({_NAME})(\}}|:?[-+?])|\}}|[^$}}]+|\$")
_ENTRY = re.compile(
    r"""[ \t]*(?:export[ \t]+)?(?P<name>[\w.\[\]-]+)[ \t]*(?:[=:][ \t]*(?:
        '(?P<single>(?:\\.|[^'\\])*)' | "(?P<double>(?:\\.|[^"\\])*)" | (?![ \t'"])(?P<bare>[^\n]*)
    ))?(?:[ \t]*(?:\#[^\n]*)?(?:\n|\Z) | (?<=['"])[ \t]+)""",
    re.VERBOSE | re.DOTALL,
)
_NO_ENTRY = re.compile(r"[ \t]*(?:#[^\n]*)?(?:\n|\Z)")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "$": "$$"}


def has_variables(text: str) -> bool:
    """Return whether Compose would fill anything into the text."""
    return bool(re.search(r"\$[A-Za-z_{]", text.replace("$$", "")))


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Fill variables into text as Compose does.

    A required variable that is missing reads as empty: it may be set only in production.
    """
    open_forms: list[tuple[str, str, list[str]]] = []
    pieces: list[str] = []
    size = 0
    for token in _TOKEN.finditer(text):
        name, operator = token[1] or token[2], token[3] or "}"
        if name and operator != "}":
            open_forms.append((name, operator, pieces))
            pieces = []
        elif name:
            pieces.append(variables.get(name, ""))
        elif token[0] == "}" and open_forms:
            word = "".join(pieces)
            name, operator, pieces = open_forms.pop()
            is_set = bool(variables.get(name)) if operator[0] == ":" else name in variables
            when_set = word if operator[-1] == "+" else variables.get(name, "")
            when_unset = word if operator[-1] == "-" else ""
            pieces.append(when_set if is_set else when_unset)
        else:
            pieces.append("$" if token[0] == "$$" else token[0])
        size += len(pieces[-1]) if pieces else 0
        if len(open_forms) > MAX_DEPTH or size > MAX_VALUE_CHARS:
            raise InputError(
                f"a value's variables nest deeper than {MAX_DEPTH} levels, or expand to more than "
                f"{MAX_VALUE_CHARS >> 20} MiB",
                fix="simplify the variables in the compose file and its env files",
            )
    return "".join(pieces)


def parse_env_file(text: str, path: str, raw: bool = False) -> dict[str, str | None]:
    """Return each value as a compose file would spell it, with its variables still in it."""
    found: dict[str, str | None] = {}
    if raw:
        for line in text.split("\n"):
            name, equals, value = line.lstrip().partition("=")
            if name and not name.startswith("#"):
                found[name] = value.replace("$", "$$") if equals else None
        return found
    position = 0
    while position < len(text):
        match = _NO_ENTRY.match(text, position) or _ENTRY.match(text, position)
        if not match:
            line_number = text.count("\n", 0, position) + 1
            # The line itself may hold a secret, so it is not shown.
            raise InputError(
                f"{path}, line {line_number}: this is not NAME=VALUE",
                fix="close its quotes, and remove spaces and colour codes from the name",
            )
        if match.re is _ENTRY:
            found[match["name"]] = _value_of(match)
        position = match.end()
    return found


def _value_of(entry: re.Match[str]) -> str | None:
    """Return an env file's value without its quotes, as a compose file would spell it."""
    if entry["single"] is not None:
        return entry["single"].replace("\\'", "'").replace("$", "$$")
    if entry["double"] is not None:
        return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), entry["double"])
    return None if entry["bare"] is None else entry["bare"].partition(" #")[0].strip()
