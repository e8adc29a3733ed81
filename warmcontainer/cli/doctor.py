"""The `doctor` command line. Every other command imports this file, so it loads little."""

from typing import Annotated

import typer

from warmcontainer.cli.tables import AsJson


def doctor(
    image: Annotated[
        str | None,
        typer.Argument(metavar="IMAGE", help="Examine this local image. It is not started."),
    ] = None,
    path: Annotated[
        str | None,
        typer.Option(metavar="FILE_OR_FOLDER", help="Examine a library or an environment on disk."),
    ] = None,
    log: Annotated[
        str | None, typer.Option(metavar="FILE", help="Read a start-up log; - is standard input.")
    ] = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GPU",
            help="Judge for this GPU and not this host's: sm_86, 8.6, H100. Repeatable.",
        ),
    ] = None,
    driver: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Judge PTX against this driver, such as 535.104."),
    ] = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VERDICT",
            help="Exit with 3 on native, jit, cannot-run or no-cuda, or on a finding that is an "
            "error or a warning. Repeatable.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say why an image starts slowly on a GPU, and whether a cache can fix it.

    With no image, path or log, check this host.
    """
    from warmcontainer.cli.doctor_request import DoctorRequest, answer

    raise typer.Exit(
        answer(DoctorRequest(image, path, log, arch or [], driver, fail_on or [], as_json))
    )
