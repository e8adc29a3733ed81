"""Plain aligned tables and JSON, for results on stdout."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from warmcontainer.text.printable import printable

JSON_VERSION = 1
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(result: Mapping[str, Any]) -> None:
    """Print a result, with the version of its format."""
    print(json.dumps({"version": JSON_VERSION, **result}, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print rows in aligned columns."""
    lines = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
