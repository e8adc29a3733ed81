"""`warm`."""

from typing import Annotated, Any

import typer

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.cli.docker_style import (
    IncludePrivate,
    Ready,
    Requests,
    Sign,
    Timeout,
    WarmEnable,
    WarmName,
    WarmUp,
    run_args,
)
from warmcontainer.cli.messages import say
from warmcontainer.cli.progress import precompile_bar
from warmcontainer.cli.tables import AsJson, print_json
from warmcontainer.errors import UsageError, WarmcontainerError
from warmcontainer.prepare.setup import Setup
from warmcontainer.warming.warm import WarmOptions, recent
from warmcontainer.warming.warm import warm as warm_image


def warm(
    ctx: typer.Context,
    warm_up: WarmUp = None,
    warm_name: WarmName = None,
    warm_enable: WarmEnable = None,
    ready: Ready = None,
    request: Requests = None,
    timeout: Timeout = None,
    library: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Compile only libraries that match. Repeatable."),
    ] = None,
    all_libraries: Annotated[
        bool, typer.Option("--all-libraries", help="Compile every library in the image.")
    ] = False,
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", "-j", min=1, metavar="N", help="Compile on at most N cores."),
    ] = None,
    every_image: Annotated[
        bool, typer.Option("--all", help="Warm every image used in the last 30 days.")
    ] = False,
    push: Annotated[
        str | None, typer.Option(metavar="REPOSITORY", help="Then push the cache there.")
    ] = None,
    include_private: IncludePrivate = False,
    sign: Sign = None,
    as_json: AsJson = False,
) -> None:
    """Fill an image's cache ahead of time: compile on every core, then run COMMAND if given."""

    args = run_args(ctx)
    if jobs:
        args = args._replace(own=(*args.own, Flag("--warm-jobs", str(jobs))))
    options = WarmOptions(tuple(library or ()), all_libraries)
    if not every_image:
        records = [_warm_one(args, options, push)]
    elif args.image:
        raise UsageError("--all takes no image", fix="leave out one of the two")
    else:
        records, setup = [], Setup.load()
        for one, program in recent(setup.store, args):
            if setup.engine.image(one.image) is None:
                say(f"skipping {one.image}, which the engine no longer has")
                continue
            say(f"warming {one.image}")
            try:
                records.append(_warm_one(one, options._replace(program=program), push))
            except WarmcontainerError as error:
                say(f"error: {one.image}: {error}")
                records.append({"image": one.image, "error": error.problem})
        if not records:
            say("no image was used in the last 30 days, so nothing was warmed")
    if as_json:
        print_json({"images": records})
    if any(record.get("error") or record["failed"] for record in records):
        raise typer.Exit(1)


def _warm_one(args: RunArgs, options: WarmOptions, repository: str | None) -> dict[str, Any]:
    """Warm one image, push its cache if asked, and return its JSON record."""

    setup = Setup.load(args.image, args.own)
    result = warm_image(setup, args, options, say, precompile_bar())
    for library, offset, reason in result.failures:
        say.warn(f"the module at {offset:#x} of {library} failed: {reason}")
    did = []
    if result.compiled or result.cached or result.failures:
        did.append(f"compiled {result.compiled} modules, {result.cached} were cached already")
        if result.failures:
            did.append(f"{len(result.failures)} failed")
    elif not result.not_precompiled:
        did.append("no module of the chosen libraries needs compiling on this GPU")
    if result.ran_warm_up:
        did.append("ran the warm-up")
    say("; ".join(did) or "nothing was compiled, and the cache is as it was: give a COMMAND to run")
    if repository and not result.failures:
        from warmcontainer.transfer.push import push

        for reference in push(setup, args.image, repository, say):
            say(f"pushed {reference}")
    return {
        "image": args.image,
        "cache": result.planned.plan.name,
        "compiled": result.compiled,
        "cached": result.cached,
        "failed": [failure._asdict() for failure in result.failures],
        "not_precompiled": result.not_precompiled or None,
        "ran_warm_up": result.ran_warm_up,
    }
