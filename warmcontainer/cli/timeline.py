"""`timeline`."""

import json
import os
import sys
from typing import Annotated

import typer

from warmcontainer.cli.docker_style import Ready, Requests, Timeout, WarmEnable, WarmName, run_args
from warmcontainer.cli.messages import say
from warmcontainer.cli.tables import AsJson, print_json
from warmcontainer.errors import UsageError
from warmcontainer.prepare.setup import Setup

_WORKLOAD_FAILED = 3


def timeline(
    ctx: typer.Context,
    warm_name: WarmName = None,
    warm_enable: WarmEnable = None,
    ready: Ready = None,
    request: Requests = None,
    timeout: Timeout = None,
    trace: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a trace that Perfetto opens.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a workload once, and show where the time to its first answer or its exit went.

    Exits with 3 if the workload fails or times out, after showing its timeline up to then.
    """
    from warmcontainer.timeline import report
    from warmcontainer.timeline.attribute import attribute
    from warmcontainer.timeline.observe import observe

    if trace is not None:
        _check_writable(trace)
    args = run_args(ctx)
    seen = observe(Setup.load(args.image, args.own), args, say)
    spans = attribute(seen.evidence)
    phases = report.totals(spans, seen)
    if as_json:
        print_json(report.as_json(phases, seen))
    else:
        block = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
        print("\n".join(report.as_text(phases, seen, block)), flush=True)
    if trace is not None:
        with open(trace, "w") as file:
            json.dump(report.as_trace(spans, seen), file)
    if seen.failure:
        say(f"the workload {seen.failure}")
        raise typer.Exit(_WORKLOAD_FAILED)


def _check_writable(path: str) -> None:
    """Refuse a trace's path before the long run, and without touching a file that is there."""
    target = path if os.path.exists(path) else os.path.dirname(path) or "."
    if not path or os.path.isdir(path) or not os.access(target, os.W_OK):
        raise UsageError(
            f"--trace: cannot write to {path!r}", fix="name a file in a folder of yours"
        )
