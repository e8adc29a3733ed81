"""Read a start-up log: where it fell silent, and which known messages it holds."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from warmcontainer.doctor import findings, log_phases
from warmcontainer.doctor.findings import Finding, Severity
from warmcontainer.doctor.log_heartbeats import without_heartbeats
from warmcontainer.doctor.log_marks import PhaseMarks
from warmcontainer.doctor.log_times import line_times, printed_seconds
from warmcontainer.text.printable import printable, strip_escapes
from warmcontainer.text.units import format_duration

MIN_STALL_SECONDS = 2
MAX_STALLS = 10
# Opening a GPU takes a few seconds with nothing to compile.
_MIN_BLAMED_SECONDS = 10
_NEW_RUN_SECONDS = 3600
_CONTEXT_LINES = 3
_QUOTED_CHARACTERS = 300
_QUOTED_MATCHES = 3
# Logs copied from a web page or a chat have no-break spaces.
_ODD_SPACE = re.compile("[\t\xa0\u2007\u202f]")

_STATES_DURATION = re.compile(
    r"(?i)\b(took|costs?|elapsed( time)?:?|total time.{0,100}?:"
    r"|time for [\w ]{1,40}:|(compile|compilation|build|load|loading|start-?up) time:"
    r"|(completed|finished|done|loaded|built|compiled) (in|after)) \d"
)
_PROMPTS_DURATION = re.compile(r"\s*\[\d+\.\d+s\]")


class _Message(NamedTuple):
    """A known message that gives a finding wherever it stands."""

    phrases: tuple[str, ...]
    """In lower case."""
    finding: Finding


_MESSAGES = (
    _Message(("jit-compiled from ptx",), log_phases.JIT_WARNING),
    _Message(("running performance tests to find the best",), log_phases.CONVOLUTION_SEARCH),
    _Message(
        (
            "no kernel image",
            "cuda_error_no_binary_for_gpu",
            "cudaerrornokernelimagefordevice",
            "is not compatible with the current pytorch installation",
        ),
        Finding(
            "no-kernel-image",
            Severity.ERROR,
            "A library has neither native code nor PTX for this GPU, so there is nothing to "
            "compile or to cache.",
            (),
            "`warmcontainer doctor IMAGE` names the library. Install a build of it for this GPU.",
            cache_helps=False,
        ),
    ),
    _Message(
        (
            "unsupported ptx version",
            "unsupported_ptx_version",
            "cudaerrorunsupportedptxversion",
            "compiled with an unsupported toolchain",
            "unsupported .version",
        ),
        Finding(
            "ptx-too-new",
            Severity.ERROR,
            "The PTX is newer than the driver, which cannot compile it. A cache cannot help.",
            (),
            "Upgrade the host's NVIDIA driver, or use an image built with an older CUDA.",
            cache_helps=False,
        ),
    ),
    _Message(("jit compilation during inference",), log_phases.REQUEST_JIT),
    _Message(
        ("samples/s", "images/s", "img/s", "imgs/s", "examples/s", "tokens/s"),
        findings.steady_state(),
    ),
)


class LogLine(NamedTuple):
    """One quoted line, numbered from 1."""

    number: int
    text: str


@dataclass(frozen=True)
class Stall:
    """A silence in a log, with the lines around it."""

    seconds: float
    before: tuple[LogLine, ...]
    """Ends with the last line that has a time."""
    after: tuple[LogLine, ...]
    """Starts with the next line that has one."""
    cause: Finding | None


@dataclass(frozen=True)
class LogReport:
    """What `doctor --log` has found."""

    lines: int
    timed_lines: int
    stalls: tuple[Stall, ...]
    findings: tuple[Finding, ...]


class _Silence(NamedTuple):
    """A gap between the lines at two indexes."""

    seconds: float
    start: int
    end: int


def read_log(text: str) -> LogReport:
    """Find a log's longest silences, their causes, and its known messages."""
    lines = _split(text)
    times = line_times(lines)
    marks = PhaseMarks(lines)
    # What ends a phase is news each time, and so is a sign of running work.
    milestones = {*marks.ends, *(i for i, phase in marks.begins.items() if not phase.finding)}
    progress = without_heartbeats(lines, times, milestones, MIN_STALL_SECONDS)
    silences = list(_silences(progress))
    silences += list(_printed_silences(lines, marks, times, silences))
    silences.sort(key=lambda silence: -silence.seconds)
    causes = {s: marks.cause(s.start, s.end) for s in silences if s.seconds >= _MIN_BLAMED_SECONDS}
    stalls = tuple(
        Stall(
            silence.seconds,
            before=_quote(lines, silence.start + 1 - _CONTEXT_LINES, silence.start + 1),
            after=_quote(lines, silence.end, silence.end + _CONTEXT_LINES),
            cause=causes.get(silence),
        )
        for silence in silences[:MAX_STALLS]
    )
    found = [
        *_known_messages(lines, marks, causes),
        *_gaps_in_knowledge(stalls, len(lines), len(times)),
    ]
    return LogReport(len(lines), len(times), stalls, findings.worst_first(found))


def _split(text: str) -> list[str]:
    """Return a log's lines, without colour codes and odd spaces."""
    # Among line feeds, a lone carriage return is a progress bar redrawing its line.
    text = _ODD_SPACE.sub(" ", strip_escapes(text)).replace("\ufeff", "").rstrip()
    lines = text.split("\n" if "\n" in text else "\r") if text else []
    return [line.rstrip().replace("\r", " ") for line in lines]


def _silences(times: Sequence[tuple[int, float]]) -> Iterator[_Silence]:
    """Yield each gap of MIN_STALL_SECONDS or more between timed lines."""
    if not times:
        return
    start, latest = times[0]
    for index, time in times:
        if (seconds := round(time - latest, 3)) >= MIN_STALL_SECONDS:
            yield _Silence(seconds, start, index)
        # Buffered output arrives late with an old time. Only a long way back is another run.
        if time >= latest or latest - time > _NEW_RUN_SECONDS:
            start, latest = index, time


def _printed_silences(
    lines: Sequence[str],
    marks: PhaseMarks,
    timed: Sequence[tuple[int, float]],
    silences: Sequence[_Silence],
) -> Iterator[_Silence]:
    """Yield the durations that the program states, where the `silences` do not show them."""
    times = dict(timed)
    first, last = min(times, default=0), max(times, default=0)
    silent_starts = [silence.start for silence in silences]
    silent_ends_at = [times[silence.end] for silence in silences]
    silent_totals = [0, *itertools.accumulate(silence.seconds for silence in silences)]
    prompts = (i for i, line in enumerate(lines) if line.endswith("s]"))
    stated = (i for i, line in enumerate(lines) if _STATES_DURATION.search(line[:400]))
    for index in {
        *marks.ends,
        *stated,
        *(i for i in prompts if _PROMPTS_DURATION.fullmatch(lines[i])),
    }:
        seconds = printed_seconds(lines[index]) or 0
        if seconds < MIN_STALL_SECONDS or _is_echo(lines, marks, index):
            continue
        if first < index <= last:
            # It is left out if the silences that led up to it show half of it or more.
            ended_at = timed[bisect.bisect_left(timed, (index,))][1]
            upto = bisect.bisect_left(silent_starts, index)
            since = bisect.bisect_right(silent_ends_at, ended_at - seconds, hi=upto)
            if 2 * (silent_totals[upto] - silent_totals[since]) >= seconds:
                continue
        yield _Silence(round(seconds, 3), max(index - 1, 0), index)


def _is_echo(lines: Sequence[str], marks: PhaseMarks, index: int) -> bool:
    """Whether a line reports the same wait as the line before it.

    Every process of a job may report one wait, and a total may follow its part.
    """
    phase = marks.ends.get(index)
    if not phase or phase.is_repeated or marks.ends.get(index - 1) != phase:
        return False
    return bool(printed_seconds(lines[index - 1]))


def _known_messages(
    lines: Sequence[str], marks: PhaseMarks, causes: dict[_Silence, Finding | None]
) -> Iterator[Finding]:
    """Yield a finding for each explained silence and known message, with its lines as evidence."""
    lower, evidence = marks.lower, defaultdict[Finding, list[str]](list)
    for silence, cause in causes.items():
        if cause and len(evidence[cause]) < _QUOTED_MATCHES:
            said = f"silent for {format_duration(silence.seconds)} after "
            evidence[cause].append(said + _cite(lines, silence.start))
    for index, phase in marks.ends.items():
        seconds = printed_seconds(lines[index]) or 0
        is_news = phase.finding in evidence and seconds >= _MIN_BLAMED_SECONDS
        if is_news and phase.finding and len(evidence[phase.finding]) <= _QUOTED_MATCHES:
            evidence[phase.finding].append(f"{seconds:.0f} s by its own count, at line {index + 1}")
    for phrases, finding in _MESSAGES:
        if cited := [_cite(lines, i) for i in _lines_with(lower, phrases)[:_QUOTED_MATCHES]]:
            evidence.setdefault(finding, cited)
    if (last := marks.begins.get(len(lines) - 1)) and last.finding not in (None, *evidence):
        assert last.finding
        evidence[last.finding].append(f"the log ends at {_cite(lines, len(lines) - 1)}")
    yield from (replace(finding, evidence=tuple(cited)) for finding, cited in evidence.items())
    if several := re.search(r"adding visible gpu devices: \d+, \d", lower):
        yield findings.expose_fewer_gpus(
            "TensorFlow sets up every GPU that it can see.",
            _cite(lines, lower.count("\n", 0, several.start())),
        )


def _lines_with(lower: str, phrases: Sequence[str]) -> list[int]:
    """Return the first line with each phrase."""
    positions = (lower.find(phrase) for phrase in phrases)
    return sorted({lower.count("\n", 0, position) for position in positions if position >= 0})


def _gaps_in_knowledge(stalls: Sequence[Stall], lines: int, timed_lines: int) -> Iterator[Finding]:
    """Report a log without times, and a long silence that nothing explains."""
    if timed_lines < 2 and not stalls:
        yield Finding(
            "no-timestamps",
            Severity.INFO,
            "The log has too few timestamps to show where the time went.",
            (f"{timed_lines} of {findings.counted(lines, 'line')} with a time",),
            "Use `docker logs -t CONTAINER 2>&1 | warmcontainer doctor --log -`, or "
            "`warmcontainer timeline`, which measures a start itself.",
        )
    if stalls and not stalls[0].cause and stalls[0].seconds >= _MIN_BLAMED_SECONDS:
        seconds, line = format_duration(stalls[0].seconds), stalls[0].before[-1]
        yield Finding(
            "unexplained-stall",
            Severity.INFO,
            "No known message explains the longest silence. The driver compiles without a word, "
            "but so do downloads and data loading.",
            (f"silent for {seconds} after line {line.number}: {line.text}",),
            "`warmcontainer timeline` shows what the container does meanwhile, and `warmcontainer "
            "doctor IMAGE` says whether the driver has anything to compile.",
        )


def _quote(lines: Sequence[str], start: int, end: int) -> tuple[LogLine, ...]:
    """Return a range of lines, shortened and safe to print."""
    return tuple(
        LogLine(index + 1, printable(lines[index][:_QUOTED_CHARACTERS]))
        for index in range(max(start, 0), min(end, len(lines)))
    )


def _cite(lines: Sequence[str], index: int) -> str:
    """Return one line with its number, as evidence."""
    return f"line {index + 1}: {printable(lines[index][:_QUOTED_CHARACTERS])}"
