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
_WHOLE_SENTENCE = 200


class ByPurpose(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for purpose, names in PURPOSES.items():
            with formatter.section(purpose):
                rows = [(n, self.commands[n].get_short_help_str(_WHOLE_SENTENCE)) for n in names]
                formatter.write_dl(rows)
