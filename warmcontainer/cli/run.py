"""`run` as help and shell completion see it. `dispatch` starts the real one without Typer."""

from inspect import Parameter, Signature

import typer

from warmcontainer.cli.docker_style import run_args
from warmcontainer.cli.messages import line
from warmcontainer.config.settings import RUN_HELP
from warmcontainer.launch.run import run as run_container


def run(ctx: typer.Context, **_options: object) -> None:
    """Run a container exactly as `docker run` does, with its compile caches kept warm."""
    run_container(run_args(ctx), line)


# Typer reads a command's options from its signature.
_parameters = [Parameter("ctx", Parameter.KEYWORD_ONLY, annotation=typer.Context)] + [
    Parameter(
        flag[2:].replace("-", "_"),
        Parameter.KEYWORD_ONLY,
        default=typer.Option(None, flag, metavar=value or None, help=text),
        annotation=str if value else bool,
    )
    for flag, (value, text) in RUN_HELP.items()
]
vars(run)["__signature__"] = Signature(_parameters)
