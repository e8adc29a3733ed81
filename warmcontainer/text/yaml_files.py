"""The one reader of YAML that users bring, with limits that keep a hostile file quick to refuse."""

import yaml

from warmcontainer.errors import InputError

MAX_BYTES = 4 << 20
MAX_DEPTH = 100
MAX_NODES = 500_000
"""With every alias counted as a copy of what it names."""

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class NotYaml(InputError):
    """A file breaks YAML's syntax, and not a limit of ours."""


def parse(text: str, path: str) -> list[yaml.Node]:
    """Return the file's documents as nodes, which keep line numbers and each value's own text."""
    try:
        _check_limits(text, path)
        return list(yaml.compose_all(text, _Loader))
    except yaml.YAMLError as error:
        raise syntax_error(error, path) from error


def syntax_error(error: yaml.YAMLError, path: str) -> InputError:
    """Return the parser's error with the file, the line and a fix."""
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or getattr(error, "reason", None) or error
    if "nesting depth" in str(problem):  # Newer parsers stop before our own check does.
        return _too_deep(path)
    return NotYaml(
        f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}",
        fix="indent with spaces, quote values that hold `: ` or `#`, and remove colour codes",
    )


def _check_limits(text: str, path: str) -> None:
    """Refuse a file that is too deep, or too large with its aliases expanded.

    This reads the event stream, before anything is built.
    """
    nodes = 0
    anchors: dict[str, tuple[int, int]] = {}  # nodes and depth, by name
    open_collections: list[tuple[str | None, int]] = []
    deepest = [0]
    for event in yaml.parse(text, _Loader):
        level = len(open_collections)
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, nodes))
            deepest.append(level + 1)
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, nodes_before), reached = open_collections.pop(), deepest.pop()
            deepest[-1] = max(deepest[-1], reached)
            if anchor:
                anchors[anchor] = (nodes - nodes_before, reached - level + 1)
        elif isinstance(event, yaml.AliasEvent):
            inside_itself = any(anchor == event.anchor for anchor, _ in open_collections)
            size, depth = (
                (0, MAX_DEPTH) if inside_itself else anchors.get(str(event.anchor), (1, 0))
            )
            nodes += size
            deepest[-1] = max(deepest[-1], level + depth)
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100
            nodes += size
            if event.anchor:
                anchors[event.anchor] = (size, 0)
        if deepest[-1] > MAX_DEPTH:
            raise _too_deep(path)
        if nodes > MAX_NODES:
            raise InputError(
                f"{path} expands to more than the limit of {MAX_NODES:,} values",
                fix="split the file, or use fewer nested aliases",
            )


def _too_deep(path: str) -> InputError:
    return InputError(
        f"{path} is nested deeper than the limit of {MAX_DEPTH} levels",
        fix="flatten it, and check for an alias inside its own anchor",
    )
