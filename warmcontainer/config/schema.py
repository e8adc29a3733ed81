"""Check a config file, and reduce it to plain data."""

import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any

import yaml

from warmcontainer.config.settings import REQUEST_LISTS, SETTINGS, nearest, read_switch
from warmcontainer.errors import InputError
from warmcontainer.planner import kinds
from warmcontainer.text import text_files, yaml_files

FORMAT_VERSION = 1
_NULL = "tag:yaml.org,2002:null"


def read_document(data: bytes, path: str) -> dict[str, Any]:
    """Return a config file as plain data. Raise InputError, with the line, for any fault."""
    nodes = yaml_files.parse(text_files.decode(data, path), path)
    documents = [node for node in nodes if node.tag != _NULL]
    reader = _ConfigReader(path)
    if len(documents) > 1:
        raise reader.error(documents[1], "a second YAML document starts here", "merge the two")
    return reader.top(documents[0]) if documents else {}


class _ConfigReader:
    """Reads the nodes of one config file."""

    def __init__(self, path: str) -> None:
        self.path = path

    def error(self, node: yaml.Node, problem: str, fix: str) -> InputError:
        """Return an error that names the node's line."""
        return InputError(f"{self.path}, line {node.start_mark.line + 1}: {problem}", fix=fix)

    def top(self, node: yaml.Node) -> dict[str, Any]:
        """Read the top level: the version, the settings and the per-image sections."""
        # The version comes first: a newer file's keys would only give misleading errors.
        for key, _, value in self.pairs(node):
            if key.lower() == "version" and self.text(value) not in (f"{FORMAT_VERSION}", ""):
                raise self.error(
                    value,
                    f"this warmcontainer reads config version {FORMAT_VERSION}, not {value.value}",
                    "upgrade warmcontainer, or correct the version",
                )
        document: dict[str, Any] = {}
        for key, value in self.fields(node, [*SETTINGS, "images", "version"]):
            if key == "images":
                per_image = [key for key, setting in SETTINGS.items() if setting.per_image]
                document[key] = {
                    pattern: {k: self.setting(k, v) for k, v in self.fields(section, per_image)}
                    for pattern, _, section in self.pairs(value)
                }
            elif key != "version":
                document[key] = self.setting(key, value)
        return document

    def pairs(self, node: yaml.Node) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
        """Yield a mapping's keys, each with its node and its value's, with merge keys applied."""
        if node.tag == _NULL:
            return
        if not isinstance(node, yaml.MappingNode):
            raise self.error(
                node, "expected `key: value` lines", "see `warmcontainer config --help`"
            )
        seen = set()
        for key, _ in node.value:
            if self.text(key) in seen:
                raise self.error(key, f"{key.value!r} is given twice", "remove one of them")
            seen.add(self.text(key))
        merged = yaml.MappingNode(node.tag, list(node.value), node.start_mark)
        try:
            yaml.constructor.SafeConstructor().flatten_mapping(merged)
        except yaml.YAMLError as error:
            raise yaml_files.syntax_error(error, self.path) from error
        yield from ((self.text(key).strip(), key, value) for key, value in merged.value)

    def fields(self, node: yaml.Node, known: Collection[str]) -> Iterator[tuple[str, yaml.Node]]:
        """Yield a mapping's keys in our spelling, with their values. An unknown key is an error."""
        for text, key_node, value in self.pairs(node):
            key = re.sub(r"[- ]", "_", text.lower())
            if key.startswith("x_"):  # A place for anchors, as in compose files.
                continue
            if key not in known:
                fix = f"did you mean {nearest(key, known)!r}?"
                if key in SETTINGS:
                    fix = "move it to the top level"
                raise self.error(key_node, f"unknown key {text!r}", fix)
            if value.tag != _NULL:
                yield key, value

    def text(self, node: yaml.Node) -> str:
        """Return a single value as text."""
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, "expected a single value", "put it in quotes")
        return "" if node.tag == _NULL else str(node.value)

    def setting(self, key: str, node: yaml.Node) -> Any:
        """Read the value of one setting."""
        read = SETTINGS[key].read
        if read is None:
            return dict(self.kind(*pair) for pair in self.pairs(node))
        if isinstance(node, yaml.SequenceNode) and key in REQUEST_LISTS:
            return [request for item in node.value for request in self.setting(key, item)]
        if isinstance(node, yaml.SequenceNode) and key in ("warm_up", "enable", "disable"):
            text = shlex.join(map(self.text, node.value))
        else:
            text = self.text(node)
        try:
            return read(text)
        except ValueError as error:
            raise self.error(node, f"{key}: {error}", "correct that value") from error

    def kind(self, name: str, key: yaml.Node, node: yaml.Node) -> tuple[str, dict[str, Any]]:
        """Read one row of the user's own `kinds`."""
        name = name.lower().replace("_", "-")
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", name):
            raise self.error(
                key, f"{name!r} cannot name a folder", "use letters, digits and dashes"
            )
        row = dict(self.fields(node, ["variable", "path", "self_keyed"]))
        variable = self.text(row["variable"]).strip() if "variable" in row else ""
        path = self.text(row["path"]).strip() if "path" in row else ""
        if path and variable:
            raise self.error(key, f"the kind {name!r} has a variable and a path", "give one")
        if path and not (path.startswith(("/", "~/")) and path.isprintable()):
            problem = f"the path {path!r} is not a folder of the container"
            raise self.error(row["path"], problem, "start it with / or ~/")
        if not path and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            fix = "add `variable: NAME` for the variable that names its folder, or `path: FOLDER`"
            raise self.error(key, f"the kind {name!r} has no valid variable", fix)
        if variable in kinds.NEVER_SET:
            problem = f"setting {variable} would move access tokens or hide the image's files"
            raise self.error(row["variable"], problem, "use the library's own cache variable")
        try:
            self_keyed = "self_keyed" in row and read_switch(self.text(row["self_keyed"]))
        except ValueError as error:
            raise self.error(row["self_keyed"], f"self_keyed: {error}", "correct it") from error
        place: dict[str, Any] = {"path": path} if path else {"variable": variable}
        return name, place | {"self_keyed": self_keyed}
