"""Put the lines of a log on one clock, whichever formats wrote them."""

import datetime
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_DAY_SECONDS = 86400
_ZONE_STEP_SECONDS = 900
_JITTER_SECONDS = 5
_EPOCH_DAY = datetime.date(1970, 1, 1).toordinal()
_SEARCHED_CHARACTERS = 400

_TIME = r"(?P<h>[01]?\d|2[0-3]):(?P<m>[0-5]\d):(?P<s>(?:[0-5]\d|60)(?:[.,]\d+)?)"
_ISO = (
    rf"(?P<year>\d{{4}})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T ]{_TIME}"
    r"(?: ?(?P<zone>Z\b|UTC\b|[+-][01]\d:?[0-5]\d\b))?"
)
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_SYSLOG = rf"(?P<month>{'|'.join(_MONTHS)}) +(?P<day>\d\d?) {_TIME} "
# Any other date. Whether its day or its month comes first cannot be told, so only its time counts.
_NAME = r"[A-Z][a-z]{2,8}\.?"
_ANY_DATE = (
    rf"(?:{_NAME},? )?(?:(?:\d{{1,4}}|{_NAME})(?:[-/.]| {{1,2}})(?:\d\d?|{_NAME})"
    r"(?:(?:[-/.]|,? )\d{1,4})?|\d{6}|\d{8})(?:[-T_:@]|,? {1,2}| [-|] )"
)
_HALF_DAY = r"(?: ?(?P<half>[AP]M)\b)?"
# What Compose, Podman, kubectl, Ray, torchrun and logging libraries put before the time.
_PREFIX = (
    r"(?:\s*(?:[\w.-]{1,80}\s{0,40}\||\[[^\]]{0,200}\](?::|\s{0,40}\|)?|[->#]"
    r"|\([^\s]{0,200} pid=[^)]{0,60}\)|\([^)]{0,80}\)"
    r"|(?i:TRACE|DEBUG|INFO|NOTICE|WARNING|WARN|ERROR|CRITICAL)(?::[\w.]{1,80}:|[:,])?"
    r"|\d{1,7}(?::\w)? )){0,5}?\s*[\[(<]?(?:[DIWEC],? )?\[?"
)
_JSON_FILE_TIME = re.compile(rf'"time":"{_ISO}"\}}$')
# A date in the middle of a message is not the time of its line, so these must lead it...
_LEADING = tuple(
    re.compile(_PREFIX + pattern)
    for pattern in (
        _ISO + _HALF_DAY,
        _SYSLOG,
        rf"(?:(?P<month>\d\d)-(?P<day>\d\d) )?{_TIME}(?![\d:<]){_HALF_DAY}",
        rf"{_ANY_DATE}{_TIME}(?!\d){_HALF_DAY}",
        r"(?P<epoch>1\d{9}\.\d+)[] ]",
    )
)
# ...while these are unmistakable, and often follow a progress bar.
_ANYWHERE = tuple(
    re.compile(pattern)
    for pattern in (
        rf"{_ISO}: [IWEF] ",
        rf"(?:it/s|s/it)\]\[?{_ISO}",
        r"[IWEF]0000 00:00:(?P<epoch>\d{9,10}\.\d+) ",
        rf"[IWEF](?P<year>\d{{4}})?(?P<month>[01]\d)(?P<day>[0-3]\d) {_TIME} ",
        rf"\[{_TIME}\] \S+:\d+:",
        rf"""\b(?:time|ts|timestamp|asctime)"?[:=] ?"?{_ISO}""",
        r"""\b(?:time|ts|timestamp)"?[:=] ?(?P<epoch>1\d{9}(?:\.\d+)?)\b""",
    )
)
_AMOUNT = (
    r"(?:(?P<h>\d{1,3}) ?h(?:ours?)? ?)?(?:(?P<m>\d{1,3}) ?m(?:in(?:ute)?s?)? ?)?"
    r"(?P<number>\d{1,9}(?:\.\d+)?) ?(?P<unit>ms|min(?:ute)?s?|s(?:ecs?|econds)?)\b"
)
_DURATION = re.compile(rf"(?:\b(?:took|takes|in|after|costs?|elapsed) |[:=] ?|\[){_AMOUNT}")
_CLOCK_DURATION = re.compile(
    r"(?i)\b(?:total time.{0,100}?:|elapsed:?|took) (\d\d?):(\d\d):(\d\d)\b"
)
# GStreamer's time since the start. No clock gives nanoseconds after a one-digit hour.
_RUN_TIME = re.compile(r"\W{0,20}\d:\d\d:\d\d\.\d{9} ")
_HAS_TIME = re.compile(r":\d\d:\d\d|\b1\d{9}\b")
# The time since the program started, as Omniverse, the kernel, Blender and llama.cpp write it.
_ELAPSED = tuple(
    re.compile(pattern)
    for pattern in (
        rf"{_PREFIX}\+? *(?P<s>\d{{1,6}}\.\d+|\d{{1,6}}(?=s\])) ?s?\] *\S",
        rf"{_PREFIX}\+? *(?P<ms>\d[\d,]{{0,10}}) ?ms\] *\S",
        rf"{_PREFIX}\+?(?P<s>\d{{1,6}}\.\d+)s +\S",
        rf"{_PREFIX}(?P<m>\d{{1,3}})[:.](?P<s>[0-5]\d\.\d+)(?:\.\d{{3}})?\]? +\S",
        r".{0,200}?\d \[(?:(?P<h>\d{1,3}):)?(?P<m>\d\d):(?P<s>\d\d)<",  # A progress bar.
        r".{0,100}?\| ?(?:Time|Elapsed): ?(?:(?P<h>\d\d):)?(?P<m>\d\d):(?P<s>\d\d(?:\.\d+)?)",
    )
)
_UNITS_S = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}


class _Stamp(NamedTuple):
    """The time that one line states. What it leaves out is 0 or None."""

    line: int
    seconds: float
    """Since midnight."""
    year: int = 0
    month: int = 0
    day: int = 0
    zone_seconds: int | None = None


def line_times(lines: Sequence[str]) -> list[tuple[int, float]]:
    """Return the index and the time in seconds of each line that has one."""
    stamps = [stamp for index, line in enumerate(lines) if (stamp := _read_stamp(index, line))]
    if len(stamps) < max(2, len(lines) // 2) and len(elapsed := _elapsed(lines)) > len(stamps) + 1:
        return elapsed
    if stamps and stamps[0].line and _RUN_TIME.match(lines[stamps[0].line]):
        stamps.insert(0, _Stamp(0, 0))  # The lines before its first time came after the start.
    return _on_one_clock(stamps) if stamps else []


def _elapsed(lines: Sequence[str]) -> list[tuple[int, float]]:
    """Return the times of lines that count from the program's start, by the commonest format."""
    best: list[tuple[int, float]] = []
    for pattern in _ELAPSED:
        times = []
        for index, line in enumerate(lines):
            if match := pattern.match(line[:_SEARCHED_CHARACTERS]):
                fields = match.groupdict("0").items()
                times.append(
                    (index, sum(float(v.replace(",", "")) * _UNITS_S[k] for k, v in fields))
                )
        # Numbers that keep falling back are durations, or no times at all.
        steps_back = sum(now < before - 1 for (_, before), (_, now) in itertools.pairwise(times))
        if len(times) > len(best) and steps_back <= len(times) // 10:
            best = times
    return best


def _on_one_clock(stamps: Sequence[_Stamp]) -> list[tuple[int, float]]:
    """Fill in what each time leaves out, from the times around it."""
    zone = next((s.zone_seconds for s in stamps if s.zone_seconds is not None), 0)
    anchor = next((s for s in stamps if s.year), None) or next((s for s in stamps if s.month), None)
    # Lines with no year start in a leap year only if they need one.
    leap = any((stamp.month, stamp.day) == (2, 29) for stamp in stamps)
    previous = float(datetime.date(2020 if leap else 2022, 6, 15).toordinal() * _DAY_SECONDS)
    previous = _place(anchor or stamps[0], previous)
    for stamp in reversed([s for s in stamps if anchor and s.line < anchor.line]):
        previous = _place(stamp, previous)
    times = []
    for stamp in stamps:
        previous = _place(stamp, previous)
        if stamp.zone_seconds is not None:
            previous += zone - stamp.zone_seconds
        times.append(previous)
    shift = _zone_shift(zip(times, (s.zone_seconds is not None for s in stamps), strict=True))
    return [
        (stamp.line, time - (0 if stamp.zone_seconds is None else shift))
        for stamp, time in zip(stamps, times, strict=True)
    ]


def printed_seconds(line: str) -> float | None:
    """Return a duration that the line states, as in `took 3m11.4s`, or a prompt's `[83.2s]`."""
    if clock := _CLOCK_DURATION.search(line[:_SEARCHED_CHARACTERS]):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    if not (found := _DURATION.search(line[:_SEARCHED_CHARACTERS])):
        return None
    unit_s = 0.001 if found["unit"] == "ms" else 60 if found["unit"].startswith("m") else 1
    return 3600 * int(found["h"] or 0) + 60 * int(found["m"] or 0) + unit_s * float(found["number"])


def _read_stamp(index: int, line: str) -> _Stamp | None:
    """Return a line's time in the first format that fits, or None."""
    if not _HAS_TIME.search(line):
        return None
    start = line[:_SEARCHED_CHARACTERS]
    match = (
        (_JSON_FILE_TIME.search(line[-60:]) if line.startswith('{"log":') else None)
        or next(filter(None, (pattern.match(start) for pattern in _LEADING)), None)
        or next(filter(None, (pattern.search(start) for pattern in _ANYWHERE)), None)
    )
    if not match:
        return None
    fields = match.groupdict()
    if "epoch" in fields:
        days, seconds = divmod(float(fields["epoch"]), _DAY_SECONDS)
        date = datetime.date.fromordinal(_EPOCH_DAY + int(days))
        return _Stamp(index, seconds, date.year, date.month, date.day, 0)
    seconds = 3600 * int(fields["h"]) + 60 * int(fields["m"]) + float(fields["s"].replace(",", "."))
    if half := fields.get("half"):
        seconds = seconds % (_DAY_SECONDS / 2) + (_DAY_SECONDS / 2 if half == "PM" else 0)
    if fields.get("month") in _MONTHS:
        fields["month"] = _MONTHS.index(fields["month"]) + 1
    year, month, day = (int(fields.get(name) or 0) for name in ("year", "month", "day"))
    if fields.get("month") and (_day_number(year or 2020, month, day) is None or 0 < year < 1970):
        return None
    return _Stamp(index, seconds, year, month, day, _zone_seconds(fields.get("zone")))


def _zone_seconds(zone: str | None) -> int | None:
    """Return a time zone's offset from UTC, or None if the line names none."""
    if not zone:
        return None
    if zone.isalpha():
        return 0
    return (3600 * int(zone[1:3]) + 60 * int(zone[-2:])) * (-1 if zone[0] == "-" else 1)


def _day_number(year: int, month: int, day: int) -> int | None:
    """Return a date's ordinal, or None if there is no such date."""
    try:
        return datetime.date(year, month, day).toordinal()
    except ValueError:
        return None


def _place(stamp: _Stamp, near: float) -> float:
    """Fill in a missing year or date with the one nearest `near`, which also crosses midnight."""
    today = int(near // _DAY_SECONDS)
    days: list[int | None] = []
    if stamp.year:
        days = [_day_number(stamp.year, stamp.month, stamp.day)]
    elif stamp.month:
        year = datetime.date.fromordinal(min(max(today, 1), datetime.date.max.toordinal())).year
        days = [_day_number(year + step, stamp.month, stamp.day) for step in (-1, 0, 1)]
    candidates = [day for day in days if day] or [today - 1, today, today + 1]
    times = (day * _DAY_SECONDS + stamp.seconds for day in candidates)
    return min(times, key=lambda time: abs(time - near))


def _zone_shift(times: Iterable[tuple[float, bool]]) -> float:
    """Return how far the lines that name a zone run ahead of those in local time.

    TensorFlow mixes both. The answer is the smallest zone offset under which time never runs
    backwards from one kind of line to the other.
    """
    most, least = math.inf, -math.inf
    last: tuple[float, bool] | None = None
    for time, has_zone in times:
        if last and has_zone and not last[1]:
            most = min(most, time - last[0] + _JITTER_SECONDS)
        elif last and last[1] and not has_zone:
            least = max(least, last[0] - time - _JITTER_SECONDS)
        last = (time, has_zone)
    shift = 0
    if most < 0:
        shift = math.floor(most / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
    elif least > 0:
        shift = math.ceil(least / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
    return shift if least <= shift <= most else 0
