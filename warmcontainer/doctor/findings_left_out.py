"""Findings about the code that a verdict leaves out."""

import re
from collections import defaultdict
from collections.abc import Iterator

from warmcontainer.cuda.compatibility import PTX_BYTES_PER_CORE_SECOND, Judgement, Verdict
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.doctor.diagnosis import Diagnosis, all_ptx_bytes
from warmcontainer.doctor.findings import Finding, Severity, counted
from warmcontainer.text.units import format_size

_PACKAGE = re.compile(r"-packages/([^/.]+)")


def packages(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report Python packages outside the verdict that would compile for long, or cannot run."""
    by_package: dict[str, list[Judgement]] = defaultdict(list)
    for judgement in diagnosis.others:
        if named := _PACKAGE.search(judgement.library.path):
            by_package[named[1]].append(judgement)
    judged = {m[1] for j in diagnosis.counted if (m := _PACKAGE.search(j.library.path))}
    evidence = []
    for name in sorted(set(by_package) - judged - {"nvidia"}):
        verdicts = set(map(diagnosis.verdict_of, by_package[name]))
        ptx_bytes = sum(map(all_ptx_bytes, by_package[name]))
        if verdicts == {Verdict.CANNOT_RUN}:
            evidence.append(f"{name}: cannot run")
        elif Verdict.JIT in verdicts and ptx_bytes >= PTX_BYTES_PER_CORE_SECOND:
            evidence.append(f"{name}: {format_size(ptx_bytes)} of PTX to compile")
    if evidence:
        yield Finding(
            "package-not-native",
            Severity.WARNING,
            "These Python packages have no native code for this GPU. They are left out of the "
            "verdict, since the workload may never import them.",
            tuple(evidence),
            "If it does, install builds of them for this GPU. `warmcontainer run` keeps what the "
            "driver compiles.",
        )


def alternative_builds(diagnosis: Diagnosis) -> Iterator[Finding]:
    if diagnosis.passed_over:
        yield Finding(
            "alternative-builds",
            Severity.INFO,
            "It has several builds of the same code. The verdict is for the newest that can run, "
            "which such programs pick, and leaves these out.",
            tuple(f"{j.library.path}: {diagnosis.verdict_of(j)}" for j in diagnosis.passed_over),
            "Nothing, unless a setting of the program's forces one of them.",
        )


def other_libraries(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report libraries that would compile or fail, but are not known to be loaded."""
    if others := [j for j in diagnosis.others if diagnosis.verdict_of(j) != Verdict.NATIVE]:
        yield Finding(
            "other-libraries",
            Severity.INFO,
            "These are left out of the verdict, because neither the command nor a framework is "
            "known to load them.",
            tuple(
                f"{j.library.path}: {format_size(all_ptx_bytes(j))} of PTX to compile"
                if diagnosis.verdict_of(j) == Verdict.JIT
                else f"{j.library.path}: cannot run"
                for j in others
            ),
            "Nothing, unless the workload opens one of them.",
        )


def unreadable(inventory: Inventory) -> Iterator[Finding]:
    """Report files that the scan had to leave out."""
    if files := inventory.unreadable:
        yield Finding(
            "could-not-read",
            Severity.WARNING,
            f"The verdict leaves out {counted(len(files), 'file')} that could not be read.",
            tuple(f"could not read {file.path}: {file.reason}" for file in files),
            "If the workload uses one of them, check its permissions or install it again.",
        )


def no_target(inventory: Inventory) -> tuple[Finding, ...]:
    """Return the findings of an examination that has no GPU to judge for."""
    fix = "--arch gives a verdict: add, say, --arch H100 or --arch sm_86."
    summary = "No NVIDIA GPU can be seen from here, so there is no verdict."
    return (*unreadable(inventory), Finding("no-target", Severity.INFO, summary, (), fix))
