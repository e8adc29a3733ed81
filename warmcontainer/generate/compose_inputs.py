"""The files that a compose project is made of. Compose follows them, but does not name them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from warmcontainer.engine import env_files
from warmcontainer.errors import InputError
from warmcontainer.generate.compose_values import interpolate, parse_env_file
from warmcontainer.text import yaml_files, yaml_nodes
from warmcontainer.text.text_files import read_text
from warmcontainer.text.yaml_nodes import expect

_MAX_VARIABLES_CHARS = 64 << 20


def documents_in(path: str) -> list[dict[str, Any]]:
    nodes = yaml_files.parse(read_text(path, yaml_files.MAX_BYTES), path)
    found = (yaml_nodes.data_of(yaml_nodes.expanded(node, path)) for node in nodes)
    return [expect(data, dict, f"{path}: the top level") for data in found]


def with_variables_of(path: str, stronger: Mapping[str, str]) -> dict[str, str]:
    """Adds those of an env file, if it is there."""
    variables, size = dict(stronger), 0
    text = read_text(path, env_files.MAX_BYTES) if os.path.isfile(path) else ""
    for name, value in parse_env_file(text, path).items():
        if value is not None:
            size += len(variables.setdefault(name, interpolate(value, variables)))
        if size > _MAX_VARIABLES_CHARS:
            raise InputError(
                f"{path} expands to more than the limit of {_MAX_VARIABLES_CHARS >> 20} MiB",
                fix="use fewer variables inside variables",
            )
    return variables


def files_of(paths: Sequence[str]) -> Iterator[str]:
    """Each is named before it is read, so an `InputError` leaves only those behind it unknown."""
    top = os.path.dirname(paths[0])
    yield (dot_env := os.path.join(top, ".env"))
    yield from paths
    variables = with_variables_of(dot_env, os.environ)
    todo, seen = [(path, top, variables) for path in paths], set()
    while todo:
        path, folder, variables = todo.pop()
        key = os.path.realpath(path), os.path.realpath(folder)
        if key in seen or not os.path.isfile(path):
            continue
        seen.add(key)
        for document in documents_in(path):
            for service in _mapping(document.get("services")).values():
                for name in ("env_file", "label_file"):
                    yield from _named(_mapping(service).get(name), folder, variables)
                extends = _mapping(_mapping(service).get("extends"))
                for base in _named(extends.get("file"), folder, variables):
                    yield base
                    todo.append((base, os.path.dirname(base), variables))
            for entry in expect(document.get("include"), list, f"{path}: include"):
                parts = _named(entry, folder, variables)
                given = _named(_mapping(entry).get("project_directory"), folder, variables)
                home = next(iter(given + list(map(os.path.dirname, parts))), folder)
                envs = _named(_mapping(entry).get("env_file"), folder, variables)
                yield from parts
                inner = variables
                for env in reversed(envs or [os.path.join(home, ".env")]):
                    yield env
                    inner = with_variables_of(env, inner)
                todo += [(part, home, inner) for part in parts]


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _named(value: Any, folder: str, variables: Mapping[str, str]) -> list[str]:
    """`value` is a path, a mapping with a `path`, or a list of either."""
    if isinstance(value, list):
        return [path for item in value for path in _named(item, folder, variables)]
    if isinstance(value, dict):
        return _named(value.get("path"), folder, variables)
    name = interpolate(value or "", variables)
    return [os.path.join(folder, os.path.expanduser(name))] if name and "\0" not in name else []
