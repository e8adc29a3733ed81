"""`stats`."""

import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from warmcontainer.cli.tables import AsJson, print_json, print_table
from warmcontainer.errors import UsageError
from warmcontainer.helper.stored import Snapshot
from warmcontainer.housekeeping.measure import Meter
from warmcontainer.housekeeping.starts import starts_of
from warmcontainer.planner.warmth import CacheState
from warmcontainer.prepare.setup import Setup, find_cache
from warmcontainer.snapshot import fit
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.text.units import format_duration, format_size

_METRICS = (
    ("starts_total", "counter", "starts", "Containers started on the cache."),
    ("warm_starts_total", "counter", "warm_starts", "Those that found it warm."),
    ("misses_total", "counter", "misses", "Those that did not, by reason."),
    ("unknown_starts_total", "counter", "unknown_starts", "Those of which neither is known."),
    ("restores_total", "counter", "restores", "Those that resumed one of its present snapshots."),
    ("afresh_starts_total", "counter", "afresh_starts", "Those that asked for one in vain."),
    ("stale_snapshots", "gauge", "stale_snapshots", "Its snapshots that cannot be resumed now."),
    ("snapshot_size_bytes", "gauge", "snapshot_bytes", "What its snapshots hold."),
    ("cache_size_bytes", "gauge", "size_bytes", "What the cache holds."),
    (
        "saved_seconds",
        "gauge",
        "saved_seconds",
        "The savings that bench and snapshot measured, times the starts.",
    ),
)


def stats(
    image: Annotated[
        str, typer.Argument(metavar="[IMAGE]", help="Show only this cache.", show_default=False)
    ] = "",
    as_json: AsJson = False,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print Prometheus metrics.")
    ] = False,
) -> None:
    """Show how many starts were warm, why the others were not, and the time saved."""
    if as_json and prometheus:
        raise UsageError("--json and --prometheus are two formats", fix="give one of them")
    setup = Setup.load(image)
    caches = [find_cache(setup, image)] if image else list(CacheFolder.all_in(setup.store))
    meter = Meter(setup)
    problems = fit.problems(setup)
    records = [_record(cache, meter, problems) for cache in caches]
    if as_json:
        print_json({"caches": records})
    elif prometheus:
        sys.stdout.buffer.write("".join(_metrics(records)).encode(errors="replace"))
    else:
        print_table(
            ("CACHE", "STARTS", "WARM", "MISSES", "UNKNOWN", "SIZE", "TIME SAVED"),
            map(_row, records),
        )


def _record(
    cache: CacheFolder, meter: Meter, problems: list[tuple[Snapshot, str]]
) -> dict[str, Any]:
    """Return a cache's counts as JSON."""
    own = [(snapshot, why) for snapshot, why in problems if snapshot.record.cache == cache.name]
    starts, kept = starts_of(cache), [snapshot for snapshot, _ in own]
    saved_s, method = starts.saved_s, starts.method
    if any(snapshot.restores for snapshot in kept):
        by_snapshots = "each restore, what `snapshot` measured against a start from the caches"
        method = by_snapshots if saved_s is None else f"{method}; {by_snapshots}"
        saved_s = (saved_s or 0) + sum(snapshot.saved_s for snapshot in kept)
    reasons = [snapshot.last_afresh.reason for snapshot in kept]
    return {
        "name": cache.name,
        "starts": sum(starts.counts.values()),
        "warm_starts": starts.counts.get(CacheState.WARM.value, 0),
        "misses": starts.misses,
        "unknown_starts": starts.unknown,
        "size_bytes": meter.measure(cache).size_bytes,
        "restores": sum(snapshot.restores for snapshot in kept),
        "snapshot_bytes": sum(snapshot.size_bytes for snapshot in kept),
        "afresh_starts": sum(snapshot.afresh_starts for snapshot in kept),
        "last_afresh_reason": next(filter(None, reasons), None),
        "stale_snapshots": sum(bool(why) for _, why in own),
        "saved_seconds": saved_s,
        "saved_method": method,
    }


def _row(record: dict[str, Any]) -> list[str]:
    """Return a record's line of the table."""
    misses = ", ".join(f"{reason} {count}" for reason, count in record["misses"].items())
    saved_s, saved = record["saved_seconds"], record["saved_method"]
    if saved_s is not None:
        saved = f"{format_duration(saved_s) if saved_s > 0 else 'none'}: {saved}"
    if record["snapshot_bytes"]:
        saved += (
            f"; {record['restores']} restores, {format_size(record['snapshot_bytes'])} of snapshots"
        )
    if record["afresh_starts"]:
        saved += f", {record['afresh_starts']} started afresh"
    if record["last_afresh_reason"]:
        saved += f" ({record['last_afresh_reason']})"
    if record["stale_snapshots"]:
        saved += f", {record['stale_snapshots']} stale"
    counts = (str(record["starts"]), str(record["warm_starts"]))
    return [
        record["name"],
        *counts,
        misses or "-",
        str(record["unknown_starts"]),
        format_size(record["size_bytes"]),
        saved,
    ]


def _metrics(records: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yield the records in Prometheus's text format."""
    for name, kind, field, meaning in _METRICS:
        yield f"# HELP warmcontainer_{name} {meaning}\n# TYPE warmcontainer_{name} {kind}\n"
        for record in records:
            values = record[field] if field == "misses" else {"": record[field]}
            for reason, value in values.items():
                labels = f"cache={_quoted(record['name'])}"
                if reason:
                    labels += f",reason={_quoted(reason)}"
                if value is not None:
                    yield f"warmcontainer_{name}{{{labels}}} {value}\n"


def _quoted(text: str) -> str:
    """Quote a Prometheus label's value."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
