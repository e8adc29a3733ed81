"""`doctor` for people: the verdict, then what is behind it, then what to do.

Plain lines with no markup language, and every one passes through `printable`.
"""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import typer

from warmcontainer.cuda.architectures import format_architecture
from warmcontainer.cuda.compatibility import Verdict, built_for
from warmcontainer.cuda.frameworks import describe
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.doctor.diagnosis import Diagnosis, Subject, all_ptx_bytes
from warmcontainer.doctor.findings import Finding, Severity, counted
from warmcontainer.text.printable import printable
from warmcontainer.text.units import format_duration, format_size

if TYPE_CHECKING:
    from warmcontainer.doctor.findings_host import Host
    from warmcontainer.doctor.logs import LogReport

_VERDICTS = {
    Verdict.NATIVE: ("green", "It has native code, so the driver has nothing to compile."),
    Verdict.JIT: (
        "yellow",
        "It starts slowly because the driver compiles its PTX. A cache fixes that.",
    ),
    Verdict.CANNOT_RUN: ("red", "It has code that cannot run there. A cache cannot fix that."),
    Verdict.NO_CUDA: ("cyan", "No compiled CUDA code was found."),
}
_SLIGHT_JIT = "The driver compiles some PTX, but too little to explain a slow start."
_SEVERITY_COLOURS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.INFO: "cyan"}
_CACHE_NOTES = {True: " (a cache fixes this)", False: " (no cache fixes this)", None: ""}
_MAX_WIDTH = 100
_SHOWN_LIBRARIES = 15
_SHOWN_EVIDENCE = 5
_SHOWN_STALLS = 3


def code(reports: Sequence[tuple[Diagnosis, Sequence[Finding]]]) -> Iterator[str]:
    """Yield the lines of the report on an image or a path."""
    subject = reports[0][0].subject
    for diagnosis, _ in reports:
        colour, meaning = _VERDICTS[diagnosis.verdict]
        title = f"{subject.name} on {format_architecture(diagnosis.target.arch)}"
        yield _styled(f"{title}: {diagnosis.verdict}", colour)
        yield (
            _SLIGHT_JIT
            if diagnosis.verdict == Verdict.JIT and diagnosis.estimate.is_slight
            else meaning
        )
    yield from _installed(subject.inventory)
    for diagnosis, findings in reports:
        if len(reports) > 1:
            yield from ("", _styled(f"== {format_architecture(diagnosis.target.arch)} =="))
        yield from _libraries(diagnosis)
        yield from _findings(findings)


def holdings(subject: Subject, findings: Sequence[Finding]) -> Iterator[str]:
    """Yield the lines of the report on an image or a path, with no GPU to judge it for."""
    libraries = subject.inventory.libraries
    yield _styled(f"{subject.name} holds {counted(len(libraries), 'file')} with CUDA code.")
    yield from _installed(subject.inventory)
    yield from (printable(f"  {x.path}: {built_for(x)}") for x in libraries[:_SHOWN_LIBRARIES])
    yield from _more(len(libraries) - _SHOWN_LIBRARIES)
    yield from _findings(findings)


def _installed(inventory: Inventory) -> Iterator[str]:
    """Yield the line that names the frameworks, CUDA and cuDNN, if any was found."""
    versions = {"CUDA": inventory.cuda_version, "cuDNN": inventory.cudnn_version}
    installed = [describe(*item) for item in inventory.frameworks.items()]
    installed += [f"{name} {version}" for name, version in versions.items() if version]
    if installed:
        yield printable(f"Found {', '.join(installed)}.")


def log(report: "LogReport") -> Iterator[str]:
    """Yield the lines of the report on a log."""
    if report.stalls:
        longest = report.stalls[0]
        note = _cache_note(longest.cause) if longest.cause else ""
        yield _styled(f"The longest silence is {_seconds(longest.seconds)}{note}.")
    else:
        timed = f"{report.timed_lines} of {counted(report.lines, 'line')}"
        yield _styled(f"No silence was found. There is a time on {timed}.")
        yield "`warmcontainer timeline` measures a start itself, and needs no log."
    for stall in report.stalls[:_SHOWN_STALLS]:
        yield ""
        yield from (printable(f"{number:>6}  {text}") for number, text in stall.before)
        cause = f": {stall.cause.code}" if stall.cause else ""
        yield _styled(f"{'':>6}  ... {_seconds(stall.seconds)}{cause} ...", "yellow")
        yield from (printable(f"{number:>6}  {text}") for number, text in stall.after[:1])
    yield from _findings(report.findings)


def host(facts: "Host", findings: Sequence[Finding]) -> Iterator[str]:
    """Yield the lines of the report on this host."""
    problems = sum(finding.severity != Severity.INFO for finding in findings)
    if problems:
        colour = _SEVERITY_COLOURS[findings[0].severity]
        yield _styled(f"This host has {counted(problems, 'problem')}.", colour)
    else:
        yield _styled("This host is ready.", "green")
    engine, store, lacks = facts.engine, facts.store, facts.lacks_for_snapshots
    persistence = {True: ", persistence on", False: ", persistence off", None: ""}
    free = f"{format_size(store.free_bytes)} free" if store.free_bytes is not None else ""
    rows = [
        ("Engine", ", ".join(filter(None, (engine.state, engine.version, engine.url)))),
        ("Toolkit", facts.toolkit),
        ("Driver", facts.machine.driver),
        *(
            (f"GPU {n}", f"{g.name}, {format_architecture(g.arch)}{persistence[g.persistence]}")
            for n, g in enumerate(facts.machine.gpus)
        ),
        *(("AMD GPU", target) for target in facts.machine.amd_targets),
        ("Store", ", ".join(filter(None, (store.path, store.filesystem, free)))),
        ("Snapshot", f"needs {'; '.join(lacks)}" if lacks else "can be taken"),
    ]
    yield ""
    yield from (printable(f"  {name:<8} {value or 'none'}") for name, value in rows)
    yield from _findings(findings)


def _libraries(diagnosis: Diagnosis) -> Iterator[str]:
    """Yield the table of the libraries behind the verdict."""
    if not diagnosis.counted:
        return
    row = "  {:<10} {:>6} {:>6} {:>8} {:>10}  {}".format
    yield from ("", _styled(row("verdict", "native", "jit", "unusable", "PTX", "library")))
    for judgement in diagnosis.counted[:_SHOWN_LIBRARIES]:
        ptx = format_size(size) if (size := all_ptx_bytes(judgement)) else "-"
        verdict, path = diagnosis.verdict_of(judgement), judgement.library.path
        yield printable(row(verdict, *judgement.modules[:3], ptx, path))
    yield from _more(len(diagnosis.counted) - _SHOWN_LIBRARIES)
    if any(j.modules.unusable and j.verdict != Verdict.CANNOT_RUN for j in diagnosis.counted):
        yield "  Unusable modules are normal: libraries hold some for other GPUs only."


def _findings(findings: Sequence[Finding]) -> Iterator[str]:
    """Yield each finding's title, summary, evidence and fix."""
    for finding in findings:
        title = f"{finding.severity}: {finding.code}{_cache_note(finding)}"
        yield from ("", _styled(title, _SEVERITY_COLOURS[finding.severity]))
        yield from _wrapped(finding.summary)
        shown = len(finding.evidence) if finding.code == "could-not-read" else _SHOWN_EVIDENCE
        yield from (printable(f"  - {line}") for line in finding.evidence[:shown])
        yield from _more(len(finding.evidence) - shown)
        yield from _wrapped(f"Fix: {finding.fix}")


def _cache_note(finding: Finding) -> str:
    """Return the words that say whether a cache fixes a finding."""
    if finding.is_guess:
        return " (a cache fixes the likely cause)"
    return _CACHE_NOTES[finding.cache_helps]


def _more(hidden: int) -> list[str]:
    """Return the line that counts what is not shown, if anything."""
    return [f"  ... and {hidden} more, which --json lists"] if hidden > 0 else []


def _wrapped(text: str) -> list[str]:
    """Return text as indented lines that fit the terminal."""
    width = max(40, min(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MAX_WIDTH)) - 2
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    return [f"  {line}" for line in lines]


def _seconds(seconds: float) -> str:
    exact = f"{seconds:.0f} s"
    return f"{exact}, about {format_duration(seconds)}" if seconds >= 120 else exact


def _styled(text: str, colour: str | None = None) -> str:
    """Return a heading in bold, and in a colour if one is given."""
    return typer.style(printable(text), fg=colour, bold=True)
