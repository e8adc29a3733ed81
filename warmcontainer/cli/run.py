"""`run` as help and shell completion see it. `__main__` starts the real one without Typer."""

from typing import Annotated

import typer

from warmcontainer.cli.docker_style import WarmName, WarmUp, run_args
from warmcontainer.cli.messages import line


def _switch(name: str, text: str) -> object:
    return typer.Option(name, help=text)


def run(
    ctx: typer.Context,
    warm_up: WarmUp = None,
    warm_name: WarmName = None,
    warm_from: Annotated[
        str | None,
        typer.Option(metavar="REPOSITORY", help="On a cold cache, pull one from here first."),
    ] = None,
    warm_jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Precompile with at most N workers.")
    ] = None,
    precompile: Annotated[
        bool,
        typer.Option(
            "--warm-precompile/--warm-no-precompile",
            help="On a cold cache, compile on every core beside the container.",
        ),
    ] = True,
    strict: Annotated[bool, _switch("--warm-strict", "Fail at once instead of compiling.")] = False,
    cold: Annotated[bool, _switch("--warm-cold", "Use an empty throwaway cache.")] = False,
    dry_run: Annotated[
        bool, _switch("--warm-dry-run", "Print the docker command and change nothing.")
    ] = False,
    quiet: Annotated[bool, _switch("--warm-quiet", "Print warnings only.")] = False,
) -> None:
    """Run a container exactly as `docker run` does, with its compile caches kept warm."""
    from warmcontainer.launch import run as command

    command.run(run_args(ctx), (), line)
