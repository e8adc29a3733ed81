"""Findings about the caches that an image has baked in."""

from collections.abc import Iterator, Mapping

from warmcontainer.doctor.findings import Finding, Severity
from warmcontainer.planner.bake_label import LABEL, Bake, read_label
from warmcontainer.planner.kind import ROOT


def findings(labels: Mapping[str, str], arch: int, driver: str) -> Iterator[Finding]:
    """Yield whether the image's baked caches fit a GPU and driver.

    `driver` may be only the first numbers of a version, and is empty if unknown.
    """
    try:
        bakes = read_label(labels)
    except ValueError as error:
        yield Finding(
            "bake-unreadable",
            Severity.INFO,
            "The image has a baked cache, but which hosts it is for cannot be told.",
            (f"the label {LABEL} cannot be read: {error}",),
            "Upgrade warmcontainer, or bake the base image again.",
        )
        return
    host = f"sm_{arch} with driver {driver}" if driver else f"sm_{arch}"
    if fitting := [bake for bake in bakes if _fits(bake, f"sm_{arch}", driver)]:
        yield Finding(
            "bake-fits",
            Severity.INFO,
            f"The baked cache fits {host}"
            + ("." if driver else ", where the driver is the one named here."),
            tuple(map(_describe, fitting)),
            f"Nothing. With --read-only, add -v {ROOT}, or the driver ignores the cache.",
            cache_helps=True,
        )
    elif bakes:
        yield Finding(
            "bake-does-not-fit",
            Severity.WARNING,
            f"The baked cache is not for {host}, so the image starts cold there.",
            tuple(map(_describe, bakes)),
            "Run `warmcontainer bake` on this image on such a host; it adds to what is there.",
            cache_helps=True,
        )


def _fits(bake: Bake, arch: str, driver: str) -> bool:
    """Return whether a bake was made for this architecture and driver."""
    return arch in bake.arch.split("+") and (
        not driver or f"{bake.driver}.".startswith(f"{driver}.")
    )


def _describe(bake: Bake) -> str:
    """Return a bake as one line of evidence."""
    host = f"{bake.arch}, driver {bake.driver}" if bake.arch else "a host with no GPU"
    only = f"; run it only on {bake.hardware}" if bake.hardware else ""
    return f"{', '.join(bake.kinds)} for {host}, baked onto {bake.base}{only}"
