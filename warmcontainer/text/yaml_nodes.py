"""Read parsed YAML as text, lists and mappings, and add to it without rewriting the rest."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from warmcontainer.errors import InputError

_TAG = "tag:yaml.org,2002:"
_KINDS: dict[type, str] = {str: "a single value", list: "a list", dict: "a mapping"}


class Tagged(dict[str, Any]):
    """A mapping that knows which of its values carry a tag of the file's own, like `!reset`."""

    tags: dict[str, str]


class Addition(NamedTuple):
    """Items to add to one list of a document."""

    path: tuple[str | int, ...]
    """Leads to a mapping."""
    key: str
    items: list[yaml.Node]
    """For the end of the list under `key`, which is made if need be."""


def expanded(node: yaml.Node, source: str) -> yaml.Node:
    """Return a copy in block style in which nothing is shared, and merge keys have been applied."""
    if isinstance(node, yaml.ScalarNode):
        return yaml.ScalarNode(node.tag, node.value, style=node.style or None)
    if isinstance(node, yaml.SequenceNode):
        items = [expanded(item, source) for item in node.value]
        return yaml.SequenceNode(node.tag, items, flow_style=False)
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        where = f"{source}, line {key.start_mark.line + 1}"
        if key.tag == f"{_TAG}merge":
            for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(other, yaml.MappingNode):
                    raise InputError(f"{where}: `<<` needs a mapping", fix="correct its alias")
                merged = {k.value: (k, v) for k, v in expanded(other, source).value} | merged
        elif not isinstance(key, yaml.ScalarNode):
            raise InputError(
                f"{where}: a key is not plain text", fix="if this is a template, render it first"
            )
        elif key.value in own:
            raise InputError(f"{where}: {key.value!r} is given twice", fix="remove one")
        else:
            own[key.value] = expanded(key, source), expanded(value, source)
    return yaml.MappingNode(node.tag, list((merged | own).values()), flow_style=False)


def data_of(node: yaml.Node) -> Any:
    """Return an expanded node as data.

    Scalars stay text, so that `no` and `22:22` keep their meaning.
    """
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == f"{_TAG}null" else node.value
    if isinstance(node, yaml.SequenceNode):
        return [data_of(item) for item in node.value]
    mapping = Tagged((key.value, data_of(value)) for key, value in node.value)
    mapping.tags = {key.value: value.tag for key, value in node.value if value.tag[:1] == "!"}
    return mapping


def expect(value: Any, kind: type, where: str) -> Any:
    """Return `value`, or an empty one in place of null.

    Raise InputError if it is of another kind.
    """
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{where} must be {_KINDS[kind]}", fix="correct its form and indentation")
    return kind() if value is None else value


def joined(additions: Sequence[Addition]) -> list[Addition]:
    """Return the additions merged into one for each list."""
    items: dict[tuple[tuple[str | int, ...], str], list[yaml.Node]] = {}
    for addition in additions:
        items.setdefault((addition.path, addition.key), []).extend(addition.items)
    return [Addition(path, key, found) for (path, key), found in items.items()]


def add_to_nodes(document: yaml.Node, additions: Sequence[Addition]) -> None:
    """Make the additions to an expanded document, in place."""
    for path, key, items in additions:
        mapping = follow(document, path)
        assert mapping
        existing = follow(mapping, [key])
        before = existing.value if isinstance(existing, yaml.SequenceNode) else []
        longer = yaml.SequenceNode(f"{_TAG}seq", [*before, *items], flow_style=False)
        pairs = {name.value: (name, value) for name, value in mapping.value}
        mapping.value = list((pairs | {key: (yaml.ScalarNode(f"{_TAG}str", key), longer)}).values())


def add_to_text(text: str, document: yaml.Node, additions: Sequence[Addition]) -> str | None:
    """Insert lines into the text that `document` was parsed from. None if there is no place.

    An alias or an odd layout can still mislead this, so the caller must check the result.
    """
    insertions = []
    for order, (path, key, items) in enumerate(additions):
        mapping = follow(document, path)
        if not isinstance(mapping, yaml.MappingNode) or mapping.flow_style:
            return None
        lines = serialize(yaml.SequenceNode(f"{_TAG}seq", items, flow_style=False))
        existing = follow(mapping, [key])
        parent: yaml.Node
        if existing is None:
            parent, column = mapping, mapping.value[0][0].start_mark.column
            lines = f"{key}:\n{textwrap.indent(lines, '  ')}"
        elif isinstance(existing, yaml.SequenceNode) and not existing.flow_style:
            dash = text.rfind("-", 0, existing.value[0].start_mark.index)
            parent, column = existing, dash - text.rfind("\n", 0, dash) - 1
        else:
            return None
        # Where several collections end together, the innermost must be continued first.
        place = (_end_of(parent, text), -len(path), parent is mapping, order)
        insertions.append((place, textwrap.indent(lines, " " * column)))
    for (index, *_), lines in sorted(insertions, reverse=True):
        text = text[:index] + lines + text[index:]
    return text


def node_of(data: Any) -> yaml.Node:
    """Return data as an expanded node. A node is returned as it is."""
    if isinstance(data, yaml.Node):
        return data
    if isinstance(data, list):
        return yaml.SequenceNode(f"{_TAG}seq", list(map(node_of, data)), flow_style=False)
    if isinstance(data, dict):
        pairs = [(yaml.ScalarNode(f"{_TAG}str", key), node_of(data[key])) for key in data]
        return yaml.MappingNode(f"{_TAG}map", pairs, flow_style=False)
    # Other parsers take more words for numbers or switches than ours does.
    style = '"' if isinstance(data, str) else None
    return yaml.representer.SafeRepresenter(default_style=style).represent_data(data)


def put(node: yaml.Node, path: Sequence[str | int], value: Any) -> None:
    """Set a key below an expanded node, and make the mappings on its way. None removes it."""
    parent = follow(node, path[:-1])
    if not isinstance(parent, yaml.MappingNode):
        put(node, path[:-1], parent := node_of({}))
    pairs = {key.value: (key, item) for key, item in parent.value}
    pairs[path[-1]] = (yaml.ScalarNode(f"{_TAG}str", path[-1]), node_of(value))
    parent.value = [pair for key, pair in pairs.items() if key != path[-1] or value is not None]


def append(node: yaml.Node, path: Sequence[str | int], item: Any) -> None:
    """Add an item to a list below an expanded node, which is made if need be."""
    add_to_nodes(node, [Addition(tuple(path[:-1]), str(path[-1]), [node_of(item)])])


def serialize(node: yaml.Node) -> str:
    return str(yaml.serialize(node, allow_unicode=True, width=1 << 30))


def follow(node: yaml.Node | None, path: Sequence[str | int]) -> yaml.Node | None:
    """Return the node at a path of keys and indexes, or None."""
    for step in path:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
        elif isinstance(node, yaml.MappingNode):
            node = next((value for key, value in node.value if key.value == step), None)
        else:
            return None
    return node


def _end_of(collection: yaml.Node, text: str) -> int:
    """Return the position after a collection's last line.

    Its end mark lies further on, past comments.
    """
    end: int = text.rfind("\n", 0, collection.end_mark.index) + 1
    while end and re.fullmatch(
        r"\s*(#.*)?\n", text[(start := text.rfind("\n", 0, end - 1) + 1) : end]
    ):
        end = start
    return end
