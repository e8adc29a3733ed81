"""Commands that take `docker run` options beside their own."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from warmcontainer.arguments.run_args import OWN_PREFIX, Flag, RunArgs
from warmcontainer.config.settings import RUN_HELP, RUN_OPTIONS
from warmcontainer.engine import docker_cli, env_files
from warmcontainer.errors import UsageError

WarmName = Annotated[str | None, typer.Option(metavar="NAME", help=RUN_HELP["--warm-name"][1])]
WarmUp = Annotated[str | None, typer.Option(metavar="COMMAND", help=RUN_HELP["--warm-up"][1])]
WarmEnable = Annotated[
    list[str] | None,
    typer.Option("--warm-enable", metavar="KIND", help=RUN_HELP["--warm-enable"][1]),
]
IncludePrivate = Annotated[
    bool, typer.Option("--include-private", help=RUN_HELP["--warm-include-private"][1])
]
Sign = Annotated[str | None, typer.Option(metavar="KEY", help=RUN_HELP["--warm-sign"][1])]
Ready = Annotated[str | None, typer.Option(metavar="PROBE", help=RUN_HELP["--warm-ready"][1])]
Requests = Annotated[
    list[str] | None,
    typer.Option("--request", metavar="REQUEST", help=RUN_HELP["--warm-request"][1]),
]
Timeout = Annotated[
    str | None, typer.Option(metavar="DURATION", help=RUN_HELP["--warm-timeout"][1])
]
BeforeSnapshot = Annotated[
    list[str] | None, typer.Option(metavar="REQUEST", help=RUN_HELP["--warm-before-snapshot"][1])
]
AfterRestore = Annotated[
    list[str] | None, typer.Option(metavar="REQUEST", help=RUN_HELP["--warm-after-restore"][1])
]
_SETTINGS = (
    *RUN_OPTIONS,
    "--ready",
    "--request",
    "--timeout",
    "--include-private",
    "--sign",
    "--before-snapshot",
    "--after-restore",
)


class DockerStyleCommand(TyperCommand):
    """A command whose line is split as Docker splits it. Typer sees only the options it declares.

    Typer's parser would drop `--`, and take `-v` and the command's `--help` for itself.
    """

    takes_command = True
    """If false, our options may also follow the image."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Keep the `docker run` line for `run_args`, and hand Typer our own options."""
        if ctx.resilient_parsing:
            return super().parse_args(ctx, [word for word in args if word.startswith(OWN_PREFIX)])

        own = {
            name: not getattr(param, "is_flag", False)
            for param in self.get_params(ctx)
            for name in (*param.opts, *param.secondary_opts)
        }
        parsed = docker_cli.parse(args, own)
        if not self.takes_command and parsed.command[:1] and parsed.command[0].startswith("-"):
            after = docker_cli.parse(parsed.command, own)
            rest = after.operands[1:] if after.operands[:1] == ("--",) else after.operands
            parsed = RunArgs(
                parsed.options + after.options,
                parsed.flags + after.flags,
                (parsed.image, *rest),
                parsed.own + after.own,
                parsed.understood and after.understood,
            )
        late = "".join(parsed.command[:1]).partition("=")[0]
        if late in own and (late.startswith(OWN_PREFIX) or late == "--ready"):
            problem = f"{late} stands after the image, and so would be its command"
            raise UsageError(problem, fix="write it before the image")
        # Settings read their own flags, so that each value's source is known.
        settings = tuple(flag for flag in parsed.own if flag.name in _SETTINGS)
        ctx.meta["run_args"] = env_files.rereadable(parsed._replace(own=settings))
        return super().parse_args(ctx, _words(parsed.own))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        command = ["[COMMAND]..."] if self.takes_command else []
        return ["[OPTIONS]", "[DOCKER RUN OPTIONS]", "IMAGE", *command]


class ImageLastCommand(DockerStyleCommand):
    """A command that takes an image but no command after it."""

    takes_command = False


def run_args(ctx: typer.Context) -> RunArgs:
    """Return the `docker run` line that the command was given."""
    args: RunArgs = ctx.meta["run_args"]
    return args


def _words(flags: Sequence[Flag]) -> list[str]:
    return [word for name, value in flags for word in ([name] if value is None else [name, value])]
