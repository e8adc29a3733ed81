"""The list of commands in `--help`, by what they are for."""

from typing import Any

from typer.core import TyperGroup

PURPOSES = {
    "Start containers with their caches, in place of docker": (
        "run",
        "create",
        "compose",
        "docker",
    ),
    "Make even the first start fast": ("warm", "bake", "generate"),
    "Resume a ready process": ("snapshot", "agent"),
    "See why a start is slow, or prove that it is not": (
        *("doctor", "timeline", "verify", "bench", "stats"),
    ),
    "Look after this host, and move caches to others": ("cache", "config", "uninstall"),
}
_NAME_WIDTH = 16


class ByPurpose(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        limit = formatter.width - _NAME_WIDTH
        for purpose, names in PURPOSES.items():
            with formatter.section(purpose):
                formatter.write_dl([(n, self.commands[n].get_short_help_str(limit)) for n in names])
