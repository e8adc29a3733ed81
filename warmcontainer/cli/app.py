"""The command tree. Commands import the SDK, YAML and Jinja only when they run."""

from typing import Annotated

import typer

from warmcontainer import __version__
from warmcontainer.cli import (
    agent,
    bake,
    cache,
    config,
    doctor,
    generate,
    run,
    snapshot,
    stats,
    timeline,
    transfer,
    uninstall,
    verify_bench,
    warm,
)
from warmcontainer.cli.docker_style import DockerStyleCommand, ImageLastCommand
from warmcontainer.cli.examples import add_examples
from warmcontainer.cli.overview import ByPurpose

app = typer.Typer(
    cls=ByPurpose,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100},
)
app.command(cls=DockerStyleCommand)(run.run)
# `dispatch` takes these three before Typer does. They stand here for the help.
app.command("create", cls=DockerStyleCommand, help="Create a container, with caches.")(run.run)
app.command("compose", help="Run `docker compose`, with caches for GPU services.")(lambda: None)
app.command("docker", help="Stand in for `docker`, as does a link of that name.")(lambda: None)
app.command(cls=DockerStyleCommand)(warm.warm)
app.command(cls=DockerStyleCommand)(verify_bench.verify)
app.command(cls=DockerStyleCommand)(verify_bench.bench)
app.command(cls=DockerStyleCommand)(timeline.timeline)
app.command(cls=DockerStyleCommand)(snapshot.snapshot)
app.command(cls=ImageLastCommand)(bake.bake)
app.command()(doctor.doctor)
app.command()(stats.stats)
app.command()(uninstall.uninstall)
transfer.register(cache.app)
app.add_typer(cache.app, name="cache")
app.add_typer(agent.app, name="agent")
app.add_typer(generate.app, name="generate")
app.add_typer(config.app, name="config")
add_examples(app)


def _print_version(wanted: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if wanted:
        print(f"warmcontainer {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A drop-in `docker run` that keeps CUDA and framework compile caches warm."""
