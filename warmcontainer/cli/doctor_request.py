"""Check `doctor`'s options, run the chosen examination and print it."""

import contextlib
import math
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import typer

from warmcontainer.cli.messages import say
from warmcontainer.cli.progress import bar, redraw
from warmcontainer.cli.tables import print_json
from warmcontainer.cuda.architectures import parse_architecture
from warmcontainer.cuda.compatibility import VERDICTS
from warmcontainer.doctor import report_json, report_text
from warmcontainer.doctor.diagnosis import diagnose
from warmcontainer.doctor.examine_code import (
    OnProgress,
    choose_targets,
    examine_image,
    examine_path,
)
from warmcontainer.doctor.examine_host import check_host
from warmcontainer.doctor.examine_log import examine_log
from warmcontainer.doctor.findings import Finding, Severity
from warmcontainer.doctor.findings_host import host_findings
from warmcontainer.doctor.findings_image import image_findings
from warmcontainer.doctor.findings_left_out import no_target
from warmcontainer.errors import UsageError
from warmcontainer.text.printable import printable
from warmcontainer.text.units import format_size

FAILED_CHECK_STATUS = 3
_PROGRESS_AFTER_S = 1.0


class DoctorRequest(NamedTuple):
    """The options of `doctor`."""

    image: str | None
    path: str | None
    log: str | None
    archs: Sequence[str]
    driver: str | None
    fail_on: Sequence[str]
    as_json: bool


class _Answer(NamedTuple):
    """One examination's result, as JSON and as text."""

    document: dict[str, Any]
    lines: Iterator[str]
    findings: Sequence[Finding]
    verdicts: Sequence[str] = ()


def answer(request: DoctorRequest) -> int:
    """Examine what the request names, print the result, and return the exit status."""
    fail_on = {word.lower() for word in _split(request.fail_on)}
    _check(request, fail_on)
    if request.log:
        log = examine_log(request.log)
        result = _Answer(report_json.log(request.log, log), report_text.log(log), log.findings)
    elif request.image or request.path:
        result = _code(request)
    else:
        found = host_findings(host := check_host())
        result = _Answer(report_json.host(host, found), report_text.host(host, found), found)
    if request.as_json:
        print_json(result.document)
    else:
        typer.echo("\n".join(result.lines))
    if Severity.WARNING in fail_on:
        fail_on.add(Severity.ERROR)
    outcomes = {*result.verdicts, *(finding.severity for finding in result.findings)}
    return FAILED_CHECK_STATUS if outcomes & fail_on else 0


def _split(values: Sequence[str]) -> list[str]:
    """Return the words of a repeatable option whose values may hold commas."""
    return [word.strip() for value in values for word in value.split(",")]


def _check(request: DoctorRequest, fail_on: set[str]) -> None:
    """Raise UsageError for options that do not go together."""
    given = [value for value in (request.image, request.path, request.log) if value is not None]
    if len(given) > 1:
        raise UsageError("doctor examines one thing at a time", fix="give IMAGE, --path or --log")
    if "" in given:
        raise UsageError("the image, path or log is empty", fix="check the variable that names it")
    if unknown := fail_on - {*VERDICTS, Severity.ERROR, Severity.WARNING}:
        raise UsageError(
            f"--fail-on does not know {min(unknown)!r}",
            fix=f"choose from {', '.join((*VERDICTS, Severity.ERROR, Severity.WARNING))}",
        )
    judges_code = request.archs or request.driver is not None or fail_on & set(VERDICTS)
    if judges_code and not (request.image or request.path):
        raise UsageError(
            "--arch, --driver and verdicts apply to an image or a path",
            fix="add IMAGE or --path, or leave them out",
        )
    if request.driver is not None and not re.fullmatch(r"[3-9]\d\d(\.\d+){0,2}", request.driver):
        raise UsageError(
            f"{request.driver!r} is not a driver version",
            fix="give it as nvidia-smi shows it, such as 535.104.05",
        )


def _code(request: DoctorRequest) -> _Answer:
    """Examine an image or a path, for each GPU architecture."""
    try:
        archs = [parse_architecture(text) for text in _split(request.archs)]
    except ValueError as error:
        raise UsageError(
            str(error), fix="give its compute capability, such as --arch 8.6 or --arch sm_86"
        ) from error
    driver = request.driver or ""
    with _progress(request.image or request.path or "") as on_progress:
        if request.image:
            subject, targets = examine_image(request.image, archs, driver, on_progress)
        else:
            subject = examine_path(request.path or "", on_progress)
            targets = choose_targets(archs, driver)
    if not targets:
        if request.fail_on:  # It could only pass, which would mean nothing.
            fix = "name one, such as --arch sm_86 or --arch H100"
            raise UsageError("--fail-on needs a GPU to judge for, and none can be seen", fix=fix)
        found = no_target(subject.inventory)
        return _Answer(
            report_json.holdings(subject, found), report_text.holdings(subject, found), found
        )
    diagnoses = [diagnose(subject, target) for target in targets]
    reports = [(diagnosis, image_findings(diagnosis)) for diagnosis in diagnoses]
    return _Answer(
        report_json.code(reports),
        report_text.code(reports),
        [finding for _, found in reports for finding in found],
        [diagnosis.verdict for diagnosis in diagnoses],
    )


@contextlib.contextmanager
def _progress(name: str) -> Iterator[OnProgress]:
    """Yield a callback that shows a slow scan: as a bar on a terminal, and else as one line."""
    title, due_at = f"scanning {printable(name)}", time.monotonic() + _PROGRESS_AFTER_S

    def show(done_bytes: int, total_bytes: int | None) -> None:
        nonlocal due_at
        if time.monotonic() > due_at:
            due_at = time.monotonic() + 0.1 if sys.stderr.isatty() else math.inf
            drawn = f"[{bar(min(1, done_bytes / total_bytes))}] " if total_bytes else ""
            if not redraw(f"{title} {drawn}{format_size(done_bytes)}"):
                say(f"{title}...")

    yield show
    redraw("")
