"""What one cell means as a date or time."""

from __future__ import annotations

import re
from datetime import date, datetime, timedelta
from typing import NamedTuple

from h5pack.formats.csv.marks import Mark

NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "us": 10**3, "ns": 1}

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: n for n, name in enumerate(_NAMES.split(), 1) for end in (3, None)} | {"sept": 9}
_CLOCK = (
    r"(?:(?:T|,? +)(?P<hour>\d\d|\d(?=:))"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?)?"
    r"(?: ?(?P<half>[AP])M)?"
    r"(?: ?(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<hours>[01]\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?))?)?"
)
_DATES = (
    r"(?P<year>\d{4})(?P<gap>[-/]|\.(?=\d\d\.\d\d))(?P<month>\d\d?)(?P=gap)(?P<day>\d\d?)",
    r"(?P<day>\d\d?)(?P<gap>[-/.])(?P<month>\d\d?)(?P=gap)(?P<year>\d{4})",
    r"(?:[a-z]{3,9}, )?(?P<day>\d\d?)[-/ ]?(?P<month>[a-z]{3,9})\.?[-/ ]?(?P<year>\d{4})",
    r"(?:[a-z]{3,9}, )?(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
)
_PATTERNS = [re.compile(pattern + _CLOCK, re.ASCII | re.IGNORECASE) for pattern in _DATES]
_EITHER_ORDER = _PATTERNS[1]
_HAS_YEAR = re.compile(r"\d{4}")
_EPOCH = date(1970, 1, 1).toordinal()


class Moment(NamedTuple):
    """Nanoseconds since 1970 in UTC. The two readings differ only for a `Mark.SWAPPABLE` cell."""

    day_first: int
    month_first: int
    traits: int


def read_time(cell: str, date_format: str | None = None) -> Moment | None:
    """A trimmed cell. With ``date_format``, no other guess is made at the order of day and month."""
    if date_format and (moment := read_formatted(cell, date_format)):
        return moment
    if len(cell) > 64 or not _HAS_YEAR.search(cell):
        return None
    for pattern in _PATTERNS:
        if match := pattern.fullmatch(cell):
            if pattern is _EITHER_ORDER and date_format:
                return None
            try:
                return _read_match(match)
            except (KeyError, ValueError):
                return None
    return None


def _read_match(match: re.Match[str]) -> Moment:
    year, day = int(match["year"]), int(match["day"])
    month = int(match["month"]) if match["month"].isdigit() else _MONTHS[match["month"].lower()]
    clock, traits = _read_clock(match)
    if match.re is _EITHER_ORDER and day != month:
        if month > 12:
            day, month = month, day
            traits |= Mark.MONTH_FIRST
        elif day > 12:
            traits |= Mark.DAY_FIRST
        else:
            one, other = _midnight(year, month, day), _midnight(year, day, month)
            return Moment(one + clock, other + clock, traits | Mark.SWAPPABLE)
    value = _midnight(year, month, day) + clock
    return Moment(value, value, traits)


def _midnight(year: int, month: int, day: int) -> int:
    return (date(year, month, day).toordinal() - _EPOCH) * NANOSECONDS["D"]


def _read_clock(match: re.Match[str]) -> tuple[int, int]:
    """Nanoseconds after midnight UTC, and traits."""
    if match["hour"] is None:
        return 0, Mark.UNZONED
    hour, minute, second = int(match["hour"]), int(match["minute"] or 0), int(match["second"] or 0)
    if hour > (12 if match["half"] else 23) or minute > 59 or second > 59:
        raise ValueError("no such time")
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] in "Pp")
    if match["sign"]:
        offset = int(match["hours"]) * 60 + int(match["minutes"] or 0)
        minute += offset if match["sign"] == "-" else -offset
    traits = Mark.SECONDS | (Mark.ZONED if match["zone"] else Mark.UNZONED)
    fraction = match["fraction"] or ""
    if fraction:
        traits |= Mark.NANOSECONDS if len(fraction) > 6 else Mark.MICROSECONDS
    return ((hour * 60 + minute) * 60 + second) * 10**9 + int(fraction.ljust(9, "0")), traits


def read_formatted(cell: str, date_format: str) -> Moment | None:
    try:
        parsed = datetime.strptime(cell, date_format)
    except (ValueError, re.error):
        return None
    if cell.isdigit() and len(cell) != len(parsed.strftime(date_format)):
        return None  # strptime would take the count 202411 for a %Y%m%d date
    since = parsed.replace(tzinfo=None) - datetime(1970, 1, 1) - (parsed.utcoffset() or timedelta())
    traits = Mark.ZONED if parsed.tzinfo else Mark.UNZONED
    traits |= Mark.SECONDS if re.search("%[HIMSXcz]", date_format) else 0
    traits |= Mark.MICROSECONDS if "%f" in date_format else 0
    value = since // timedelta(microseconds=1) * 1000
    return Moment(value, value, traits)
