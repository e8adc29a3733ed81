"""Read the YAML files and env files of a Compose project."""

import os
from collections.abc import Mapping
from typing import Any

from warmcontainer.engine import env_files
from warmcontainer.errors import InputError
from warmcontainer.generate.compose_values import interpolate, parse_env_file
from warmcontainer.text import yaml_files, yaml_nodes
from warmcontainer.text.text_files import read_text
from warmcontainer.text.yaml_nodes import expect

_MAX_VARIABLES_CHARS = 64 << 20


def documents_in(path: str) -> list[dict[str, Any]]:
    """Return each YAML document of a compose file, as data."""
    nodes = yaml_files.parse(read_text(path, yaml_files.MAX_BYTES), path)
    found = (yaml_nodes.data_of(yaml_nodes.expanded(node, path)) for node in nodes)
    return [expect(data, dict, f"{path}: the top level") for data in found]


def with_variables_of(path: str, stronger: Mapping[str, str]) -> dict[str, str]:
    """Return the `stronger` variables, and those of an env file if it is there."""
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
