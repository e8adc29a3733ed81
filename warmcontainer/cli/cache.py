"""`cache ls`, `dir`, `rm` and `prune`."""

import textwrap
import time
from datetime import datetime, timezone
from typing import Annotated, Any

import typer

from warmcontainer.cli.messages import say
from warmcontainer.cli.tables import AsJson, print_json, print_table
from warmcontainer.config.settings import parsed
from warmcontainer.errors import StoreError
from warmcontainer.gpu import detect
from warmcontainer.helper.stored import Snapshot
from warmcontainer.housekeeping import prune_snapshots
from warmcontainer.housekeeping.measure import measure_store
from warmcontainer.housekeeping.outdated import RENEWAL, outdated
from warmcontainer.housekeeping.prune import prune as prune_store
from warmcontainer.housekeeping.prune import remove
from warmcontainer.housekeeping.usage import GROWING_RUNS, CacheUsage
from warmcontainer.prepare.setup import Setup, find_cache
from warmcontainer.snapshot import fit
from warmcontainer.store import snapshots
from warmcontainer.text.units import format_duration, format_size, parse_duration, parse_size

app = typer.Typer(help="List, remove and move caches.", no_args_is_help=True)


@app.command()
def ls(as_json: AsJson = False) -> None:
    """Show each cache: its size by kind, runs, last use, and whether it still compiles."""

    setup = Setup.load()
    # A cache with neither runs nor entries is only the mount points of a stopped container.
    caches = [cache for cache in measure_store(setup) if cache.runs or cache.size_bytes]
    kept = fit.problems(setup)
    driver = detect.machine(setup.store).driver if caches else ""
    if useless := outdated(setup.store, driver):
        say.warn(f"the driver is now {driver}, but {'; '.join(useless)}. {RENEWAL}")
    if as_json:
        records = [_snapshot_record(*pair) for pair in kept]
        print_json({"caches": list(map(_record, caches)), "snapshots": records})
        return
    print_table(("CACHE", "SIZE", "RUNS", "LAST USED", "LAST RUN", "KINDS"), map(_row, caches))
    if kept:
        print()
        columns = (
            "ID",
            "SNAPSHOT OF",
            "COMMAND",
            "SIZE",
            "RESTORES",
            "AFRESH",
            "LAST USED",
            "STATE",
        )
        print_table(columns, (_snapshot_row(*pair) for pair in kept))
    for cache in caches:
        if cache.grows_every_run:
            say.warn(
                f"{cache.name} grows on every run (the last {GROWING_RUNS}); look for a "
                "variable, path or input shape that differs between runs"
            )


def _row(cache: CacheUsage) -> list[str]:
    """Return a cache's line of the table."""
    last_run = "-"
    if cache.compiled:
        last_run = "compiled" if cache.compiled[-1] else "added nothing"
    return [
        cache.name,
        format_size(cache.size_bytes) + ("" if cache.complete else " or more"),
        str(cache.runs),
        "in use" if cache.in_use else f"{format_duration(time.time() - cache.last_used)} ago",
        "grows every run" if cache.grows_every_run else last_run,
        ", ".join(f"{kind} {format_size(size)}" for kind, size in cache.bytes_by_kind.items()),
    ]


def _record(cache: CacheUsage) -> dict[str, Any]:
    """Return a cache as JSON."""
    return {
        "name": cache.name,
        "size_bytes": cache.size_bytes,
        "kinds": cache.bytes_by_kind,
        "runs": cache.runs,
        "last_used": _timestamp(cache.last_used),
        "last_run_compiled": cache.compiled[-1] if cache.compiled else None,
        "grows_every_run": cache.grows_every_run,
        "in_use": cache.in_use,
        "parts": [
            {
                "scope": usage.part.scope if usage.part else None,
                "key": dict(usage.part.key) if usage.part else None,
                "size_bytes": usage.size_bytes,
                "last_used": _timestamp(usage.last_used),
            }
            for usage in cache.parts
        ],
    }


def _snapshot_row(snapshot: Snapshot, problem: str) -> list[str]:
    record = snapshot.record
    times = f"resumes in {record.restored_s:.1f} s, against {record.cached_s:.1f} s"
    if snapshot.failures:
        times = f"its last restore failed: {[*snapshot.failures.values()][-1]}"
    return [
        snapshot.id,
        record.image,
        textwrap.shorten(record.command, 50, placeholder="...") or "-",
        format_size(snapshot.size_bytes),
        str(snapshot.restores),
        str(snapshot.afresh_starts),
        f"{format_duration(time.time() - snapshot.last_used)} ago",
        problem or times,
    ]


def _snapshot_record(snapshot: Snapshot, problem: str) -> dict[str, Any]:
    return {
        "id": snapshot.id,
        "path": snapshot.path,
        "cache": snapshot.record.cache,
        "image": snapshot.record.image,
        "command": snapshot.record.command,
        "size_bytes": snapshot.size_bytes,
        "restores": snapshot.restores,
        "afresh_starts": snapshot.afresh_starts,
        "last_afresh_reason": snapshot.last_afresh.reason or None,
        "last_used": _timestamp(snapshot.last_used),
        "set_aside": snapshot.is_set_aside,
        "stale": bool(problem),
        "problem": problem or None,
        "made_by": snapshot.record.made_by._asdict(),
    }


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


@app.command("dir")
def dir_(
    name: Annotated[str, typer.Argument(metavar="IMAGE", help="Name an image or a cache.")],
) -> None:
    """Print the folder of the store that holds a cache."""
    print(find_cache(Setup.load(name), name).path)


@app.command()
def rm(
    names: Annotated[
        list[str], typer.Argument(metavar="IMAGE...", help="Name images, caches or snapshots' IDs.")
    ],
) -> None:
    """Remove one snapshot, or the cache and snapshots of an image's repository, unless in use."""

    for name in names:
        setup = Setup.load(name)
        found = snapshots.with_shared(setup.store, setup.settings.snapshot_dir)
        if snapshot := next((each for each in found if each.id == name), None):
            if not snapshots.remove(snapshot):
                raise StoreError(f"the snapshot {name} is being restored", fix="try again")
            prune_snapshots.clear_leftovers(setup)
            print(f"removed the snapshot {name}")
            continue
        cache = find_cache(setup, name)
        remove(setup, cache)
        prune_snapshots.clear_leftovers(setup)
        print(f"removed {cache.name}")


@app.command()
def prune(
    older_than: Annotated[
        str | None, typer.Option(metavar="30d", help="Drop what was not used for this long.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="20G", help="Drop the least recently used until the rest fits."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Drop caches and snapshots of replaced drivers, and old ones. Never one that is in use."""

    older_than_s = (
        None if older_than is None else parsed("--older-than", older_than, parse_duration)
    )
    max_bytes = None if max_size is None else parsed("--max-size", max_size, parse_size)
    setup = Setup.load(dry=dry_run)
    dropped, evictions = prune_store(setup, older_than_s, max_bytes, dry_run=dry_run)
    verb = "would remove" if dry_run else "removed"
    for snapshot, reason in dropped:
        size = format_size(snapshot.size_bytes)
        print(f"{verb} a snapshot of {snapshot.record.image} ({size}): {reason}")
    for eviction in (e for e in evictions if e.size_bytes or e.parts == e.cache.parts):
        share = "" if len(eviction.parts) == len(eviction.cache.parts) else "part of "
        print(
            f"{verb} {share}{eviction.cache.name} "
            f"({format_size(eviction.size_bytes)}): {eviction.reason}"
        )
    sizes = [*(e.size_bytes for e in evictions), *(e.snapshot.size_bytes for e in dropped)]
    freed = format_size(sum(sizes))
    print(f"{'would free' if dry_run else 'freed'} {freed}")
