"""Durations and dates, read as people type them."""

import re
from datetime import UTC, datetime, timedelta

from stepstore.errors import ConfigurationError

_UNITS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w wk week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"\d{1,9}(?:\.\d+)?"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)[\s,]*")
_ISO = re.compile(rf"p((?:{_NUMBER}[wd])*)(?:t((?:{_NUMBER}[hms])+))?")
_LONGEST = timedelta(days=365_000)


def parse_duration(value: str | timedelta) -> timedelta:
    """Read `0s`, `36h`, `1d 12h`, `90 days` or `P90D`."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else _seconds(str(value))
    if not 0 <= seconds <= _LONGEST.total_seconds():
        raise ConfigurationError(f"The duration {str(value)!r} is negative or too long.")
    return timedelta(seconds=seconds)


def _seconds(typed: str) -> float:
    typed = typed.strip()
    text = typed.lower()
    if re.fullmatch(_NUMBER, text):
        raise ConfigurationError(f"The duration {typed!r} has no unit. Write {typed}h or {typed}d.")
    if iso := _ISO.fullmatch(text):
        text = iso[1] + (iso[2] or "")
    elif re.fullmatch(rf"{_NUMBER}\s*M", typed):
        raise ConfigurationError(f"{typed!r} could mean minutes or months. Write min, or use days.")
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        raise ConfigurationError(
            f"Cannot read the duration {typed!r}. Write it like 0s, 36h, 90d or P90D; "
            "months and years vary in length, so give those in days."
        )
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def parse_time(typed: str) -> datetime:
    """Read a date, a time (UTC unless it has an offset), `yesterday`, or a duration ago."""
    text = typed.strip().lower()
    now = datetime.now(UTC)
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    named = {"now": now, "today": midnight, "yesterday": midnight - timedelta(days=1)}
    if text in named:
        return named[text]
    if year_first := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(.*?)(?:\s*utc)?", text):
        year, month, day, rest = year_first.groups()
        text = f"{year}-{month:0>2}-{day:0>2}{rest}"
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        try:
            return now - parse_duration(typed.strip().removesuffix("ago"))
        except ConfigurationError:
            raise ConfigurationError(
                f"Cannot read the time {typed!r}. Put the year first, since 01/02 is ambiguous: "
                "2026-03-01 or 2026-03-01 14:30. A duration such as 36h means that long ago."
            ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def human_duration(duration: timedelta) -> str:
    seconds = duration.total_seconds()
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{seconds * 1000:.0f} ms"
