"""`verify` and `bench`."""

from typing import Annotated

import typer

from warmcontainer.cli.docker_style import (
    Ready,
    Requests,
    Timeout,
    WarmEnable,
    WarmName,
    WarmUp,
    run_args,
)
from warmcontainer.cli.messages import say
from warmcontainer.cli.progress import bar
from warmcontainer.cli.tables import AsJson, print_json
from warmcontainer.prepare.setup import Setup
from warmcontainer.text.printable import printable
from warmcontainer.verify.bench import bench as time_starts
from warmcontainer.verify.verify import VerifyVerdict
from warmcontainer.verify.verify import verify as prove


def verify(
    ctx: typer.Context,
    warm_name: WarmName = None,
    warm_enable: WarmEnable = None,
    ready: Ready = None,
    request: Requests = None,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Run a workload with the driver's JIT disabled, and check that it compiles nothing.

    Exits with 0 if it is warm, 1 for a miss, and 3 if the workload fails whatever the cache.
    """

    args = run_args(ctx)
    result = prove(Setup.load(args.image, args.own), args, say)
    if as_json:
        misses = [miss._asdict() for miss in result.misses]
        print_json({"verdict": result.verdict, "status": result.status, "misses": misses})
    elif result.verdict == VerifyVerdict.WARM:
        held = f"entries in {', '.join(result.filled)}" if result.filled else "no entries to use"
        print(f"warm: the workload compiled nothing ({held})")
    elif result.verdict == VerifyVerdict.WORKLOAD_FAILED:
        print(f"the workload fails anyway (status {result.status}), whatever the cache holds")
    else:
        for kind, reason in result.misses:
            print(printable(f"miss: the {kind} cache: {reason}"))
    raise typer.Exit(
        {VerifyVerdict.WARM: 0, VerifyVerdict.MISS: 1, VerifyVerdict.WORKLOAD_FAILED: 3}[
            result.verdict
        ]
    )


def bench(
    ctx: typer.Context,
    warm_up: WarmUp = None,
    warm_enable: WarmEnable = None,
    ready: Ready = None,
    request: Requests = None,
    timeout: Timeout = None,
    repeat: Annotated[
        int, typer.Option(min=1, metavar="N", help="Take the median of N starts.")
    ] = 3,
    as_json: AsJson = False,
) -> None:
    """Time plain `docker run`, mounts by hand, a first and a warm start. Your cache is not used."""

    args = run_args(ctx)
    timings = time_starts(Setup.load(args.image, args.own), args, repeat, say)
    if as_json:
        print_json(
            {
                "plain_seconds": timings.plain_s,
                "first_seconds": timings.first_s,
                "warm_seconds": timings.warm_s,
                "by_hand_seconds": timings.by_hand and timings.by_hand.seconds,
                "first_speedup": timings.plain_s / timings.first_s,
                "warm_speedup": timings.plain_s / timings.warm_s,
                "cache_helps": timings.helps,
                "ready_seconds": dict(
                    zip(("plain", "first", "warm"), timings.ready_s, strict=False)
                )
                or None,
            }
        )
        return
    labels = ("docker run", "first start", "warm start")
    times_s = (timings.plain_s, timings.first_s, timings.warm_s)
    rows = list(zip(labels, times_s, timings.ready_s or (None, None, None), strict=True))
    if timings.by_hand:
        rows.insert(1, ("-v by hand", timings.by_hand.seconds, timings.by_hand.ready_s))
    for label, seconds, ready_s in rows:
        drawn = bar(seconds / max(row[1] for row in rows), 40)
        was_ready = f"  (ready after {ready_s:.2f} s)" if ready_s else ""
        print(f"{label:<12} {drawn} {seconds:8.2f} s  {timings.plain_s / seconds:6.1f}x{was_ready}")
    if not timings.helps:
        print(
            "A warm start is no faster: the time goes somewhere that no cache reaches.\n"
            "`warmcontainer doctor --log` finds the pauses in a start-up log."
        )
