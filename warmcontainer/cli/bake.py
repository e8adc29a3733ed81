"""The `bake` command line."""

from typing import Annotated

import typer

from warmcontainer.cli.docker_style import (
    IncludePrivate,
    Ready,
    Requests,
    Timeout,
    WarmEnable,
    WarmName,
    WarmUp,
    run_args,
)
from warmcontainer.cli.messages import say
from warmcontainer.cli.progress import precompile_bar
from warmcontainer.errors import UsageError
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.ready_cache import report
from warmcontainer.prepare.setup import Setup
from warmcontainer.warming.warm import WarmOptions, warm


def bake(
    ctx: typer.Context,
    tag: Annotated[str, typer.Option("--tag", metavar="NEW", help="Give the new image this name.")],
    warm_up: WarmUp = None,
    warm_name: WarmName = None,
    warm_enable: WarmEnable = None,
    ready: Ready = None,
    request: Requests = None,
    timeout: Timeout = None,
    from_store: Annotated[
        bool, typer.Option("--from-store", help="Bake what the store holds, and warm nothing.")
    ] = False,
    same_hardware: Annotated[
        bool,
        typer.Option(
            "--same-hardware",
            help="Also bake caches that can crash on another CPU or GPU model, such as Inductor's.",
        ),
    ] = False,
    include_private: IncludePrivate = False,
) -> None:
    """Warm an image's cache and add it as a layer, so that plain `docker run` starts warm."""
    from warmcontainer.transfer import bake as command

    if from_store and (warm_up or ready or request):
        raise UsageError("--from-store runs no --warm-up or server", fix="leave out one of the two")
    args = run_args(ctx)
    setup = Setup.load(args.image, args.own)
    reference = command.check_request(setup, args, tag)
    if from_store:
        planned = plan_for_args(setup, args)
        report(planned, say)
    else:
        result = warm(setup, args, WarmOptions(), say, precompile_bar())
        if result.failures:
            say.warn(f"{len(result.failures)} modules did not compile, and are not baked")
        planned = result.planned
    command.bake(planned, reference, say, same_hardware=same_hardware)
