"""Have Compose itself resolve a project's files, with its variables left as they are."""

import json
import os
import subprocess
from collections.abc import Sequence
from typing import Any

from warmcontainer.engine import endpoint

_TIMEOUT_S = 30
_OPTIONS = ("--no-interpolate", "--no-normalize", "--no-consistency", "--format", "json")


def resolved(paths: Sequence[str]) -> dict[str, Any] | None:
    """Return the project with every value as text, or None if Compose is missing or refuses.

    This needs no engine.
    """
    if not (cli := endpoint.find_cli("docker")) or not all(map(os.path.isfile, paths)):
        return None
    files = [word for path in paths for word in ("-f", path)]
    command = [*cli, "compose", *files, "--profile", "*", "config", *_OPTIONS]
    try:
        printed = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_TIMEOUT_S
        )
        return dict(_as_text(json.loads(printed)))
    except (OSError, ValueError, TypeError, subprocess.SubprocessError):
        return None


def _as_text(value: Any) -> Any:
    """Return JSON data with its numbers and switches as text."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return value if value is None or isinstance(value, str) else json.dumps(value)
