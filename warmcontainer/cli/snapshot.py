"""`snapshot`."""

from typing import Annotated

import typer

from warmcontainer.cli.docker_style import (
    AfterRestore,
    BeforeSnapshot,
    Ready,
    Requests,
    Timeout,
    WarmEnable,
    WarmName,
    run_args,
)
from warmcontainer.cli.messages import say
from warmcontainer.cli.tables import AsJson, print_json
from warmcontainer.text.units import format_size


def snapshot(
    ctx: typer.Context,
    warm_name: WarmName = None,
    warm_enable: WarmEnable = None,
    ready: Ready = None,
    request: Requests = None,
    before_snapshot: BeforeSnapshot = None,
    after_restore: AfterRestore = None,
    timeout: Timeout = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Take none. Get this host ready for the line's snapshot."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Save a ready server, or a job at its point, for `run --warm-snapshot` to resume.

    The snapshot is kept only if it answers as before and is faster than a start from the caches.
    `warmcontainer compose snapshot [OPTIONS] SERVICE` takes a service's.
    """
    from warmcontainer.snapshot_commands import taking

    args = run_args(ctx)
    subject = taking.of_service(ctx.obj, args, say) if ctx.obj else taking.of_line(args, say)
    if check:
        name = taking.checked(subject, say)
        return print_json({"id": name}) if as_json else print(f"the snapshot {name} fits")
    taken = taking.taken(subject, say)
    image, cached_s, restored_s = taken.record.image, taken.record.cached_s, taken.record.restored_s
    if as_json:
        seconds = {"cached_seconds": cached_s, "restored_seconds": restored_s}
        print_json({"id": taken.id, "image": image, "size_bytes": taken.size_bytes, **seconds})
    else:
        print(
            f"kept a snapshot of {image} ({taken.id}, {format_size(taken.size_bytes)}): "
            f"it resumes in {restored_s:.1f} s, against {cached_s:.1f} s from the caches"
        )
    return say(
        "each copy gets new TLS keys and secrets from OpenSSL and the kernel. What the program has "
        "drawn already repeats, as do Python's, NumPy's and Torch's samples: see --after-restore"
    )
