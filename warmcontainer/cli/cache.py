"""`cache ls`, `dir`, `rm` and `prune`."""

import time
from datetime import datetime, timezone
from typing import Annotated, Any

import typer

from warmcontainer.cli.messages import say
from warmcontainer.cli.tables import AsJson, print_json, print_table
from warmcontainer.config.settings import parsed
from warmcontainer.gpu import detect
from warmcontainer.housekeeping.measure import measure_store
from warmcontainer.housekeeping.outdated import RENEWAL, outdated
from warmcontainer.housekeeping.prune import prune as prune_store
from warmcontainer.housekeeping.prune import remove
from warmcontainer.housekeeping.usage import GROWING_RUNS, CacheUsage
from warmcontainer.prepare.setup import Setup, find_cache
from warmcontainer.store import snapshots
from warmcontainer.store.snapshots import Snapshot
from warmcontainer.text.units import format_duration, format_size, parse_duration, parse_size

app = typer.Typer(help="List, remove and move caches.", no_args_is_help=True)


@app.command()
def ls(as_json: AsJson = False) -> None:
    """Show each cache: its size by kind, runs, last use, and whether it still compiles."""

    setup = Setup.load()
    # A cache with neither runs nor entries is only the mount points of a stopped container.
    caches = [cache for cache in measure_store(setup) if cache.runs or cache.size_bytes]
    kept = snapshots.all_in(setup.store)
    driver = detect.machine(setup.store).driver if caches else ""
    if useless := outdated(setup.store, driver):
        say.warn(f"the driver is now {driver}, but {'; '.join(useless)}. {RENEWAL}")
    if as_json:
        print_json(
            {"caches": list(map(_record, caches)), "snapshots": list(map(_snapshot_record, kept))}
        )
        return
    print_table(("CACHE", "SIZE", "RUNS", "LAST USED", "LAST RUN", "KINDS"), map(_row, caches))
    if kept:
        print()
        print_table(
            ("SNAPSHOT OF", "SIZE", "RESTORES", "LAST USED", "STATE"), map(_snapshot_row, kept)
        )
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


def _snapshot_row(snapshot: Snapshot) -> list[str]:
    record = snapshot.record
    times = f"resumes in {record.restored_s:.1f} s, against {record.cached_s:.1f} s"
    return [
        record.image,
        format_size(snapshot.size_bytes),
        str(snapshot.restores),
        f"{format_duration(time.time() - snapshot.last_used)} ago",
        f"set aside: {snapshot.failures[-1]}" if snapshot.is_set_aside else times,
    ]


def _snapshot_record(snapshot: Snapshot) -> dict[str, Any]:
    return {
        "cache": snapshot.record.cache,
        "image": snapshot.record.image,
        "size_bytes": snapshot.size_bytes,
        "restores": snapshot.restores,
        "last_used": _timestamp(snapshot.last_used),
        "set_aside": snapshot.is_set_aside,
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
    names: Annotated[list[str], typer.Argument(metavar="IMAGE...", help="Name images or caches.")],
) -> None:
    """Remove the cache and snapshots of an image's repository, unless a container is using it."""

    for name in names:
        setup = Setup.load(name)
        cache = find_cache(setup, name)
        remove(setup, cache)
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
