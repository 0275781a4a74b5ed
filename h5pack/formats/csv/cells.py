"""What one cell means as a number, a boolean, a time or a missing value, and the traits that it shows.

The faster paths must agree with this.
"""

from __future__ import annotations

import re
from datetime import date, datetime, timedelta
from functools import lru_cache
from math import isinf
from typing import NamedTuple

import numpy as np

from h5pack.formats.missing import missing_words
from h5pack.formats.rules import Trait
from h5pack.schema import Array


class Mark:
    """Evidence of how a column's cells are spelled. Like `Trait`, it is stored, and must not change."""

    #: A number that cannot be read with a decimal comma: ``1.5``, but not ``1.234``.
    POINT = 1 << 9
    ZONED = 1 << 10
    UNZONED = 1 << 11
    #: The column is text although it looks like numbers or dates, which deserves a warning.
    DEMOTED = 1 << 12

    # From here on, a new bit changes how earlier rows should have been read.
    #: An integer of 2**63 or more.
    UNSIGNED = 1 << 20
    #: A number that can only be read with a decimal comma: ``3,14``.
    COMMA = 1 << 21
    #: A number that reads both ways: ``1,234``.
    COMMA_UNSURE = 1 << 22
    #: `POINT`, seen after `COMMA_UNSURE`.
    POINT_SETTLES = 1 << 23
    DAY_FIRST = 1 << 24
    MONTH_FIRST = 1 << 25
    #: A date that reads both ways: ``01/02/2024``.
    SWAPPABLE = 1 << 26
    SECONDS = 1 << 27
    MICROSECONDS = 1 << 28
    NANOSECONDS = 1 << 29
    #: Cells such as ``[1, 2]`` are vectors of unequal length.
    UNEVEN = 1 << 30

    DECIMAL_MARK = POINT | COMMA | COMMA_UNSURE | POINT_SETTLES


_RIVALS = ((Mark.COMMA, Mark.POINT), (Mark.DAY_FIRST, Mark.MONTH_FIRST), (Mark.MONTH_FIRST, Mark.DAY_FIRST))


def decimal_unsure(traits: int) -> bool:
    """Whether a column has cells like ``1,234``, and none that settles the decimal mark."""
    return traits & (Mark.COMMA_UNSURE | Mark.COMMA | Mark.POINT) == Mark.COMMA_UNSURE


def order_unsure(traits: int) -> bool:
    """Whether a column has dates like ``01/02/2024``, and none that settles which is the day."""
    return traits & (Mark.SWAPPABLE | Mark.DAY_FIRST | Mark.MONTH_FIRST) == Mark.SWAPPABLE


def is_unsure(traits: int) -> bool:
    """Whether a column is held as text until some cell settles how to read it."""
    return not traits & Trait.TEXT and (decimal_unsure(traits) or order_unsure(traits))


def contradicted(traits: Array, wider: Array) -> Array:
    """Which columns were read with a decimal mark, or an order of day and month, that ``wider`` disputes."""
    disputed = np.zeros(len(traits), bool)
    for one, other in _RIVALS:
        disputed |= (traits & (one | other) == one) & (wider & (other | Trait.TEXT) == other)
    return disputed


def time_unit(traits: int) -> str:
    if traits & Mark.NANOSECONDS:
        return "ns"
    if traits & Mark.MICROSECONDS:
        return "us"
    return "s" if traits & Mark.SECONDS else "D"


BOOLEANS = {"true": 1.0, "false": 0.0}
EXACT_LIMIT = 2**53

_PLAIN = re.compile(r"[+-]?(?:(\d+)(\.\d*)?|(\.\d+))([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(
    "[+-]?[1-9]\\d{0,2}([,' \u2019\u00a0\u202f\u2009])\\d{3}(?:\\1\\d{3})*(?:\\.\\d*)?", re.ASCII
)
#: Accountants' negatives: ``(2.50)`` and ``2.50-``. Without a mark, ``2-`` may be a grade or an open range.
_NEGATIVE = re.compile(r"\((\d[^()]*)\)|(\d+[.,][\d.,]*\d)-", re.ASCII)
_FORTRAN = re.compile(r"[+-]?\d*\.\d*[dD][+-]?\d+", re.ASCII)
_INFINITY = re.compile(r"[+-]?inf(?:inity)?", re.ASCII | re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}", re.ASCII)
_SWAP_MARKS = str.maketrans(",.", ".,")


class Number(NamedTuple):
    """A cell that was read as a number."""

    value: float
    traits: int
    #: The cell as Python spells numbers, from which an integer can be had exactly.
    digits: str
    leading_zero: bool = False
    #: A finite spelling, such as ``12E400``, that is beyond float64.
    overflows: bool = False


class Missing(NamedTuple):
    """The spellings of a missing value. A number given to ``--na`` matches by value, however written."""

    words: frozenset[str]
    numbers: tuple[float, ...]


@lru_cache(maxsize=8)
def missing_values(na: tuple[str, ...] = ()) -> Missing:
    numbers = (read_number(word) or read_number(word, comma=True) for word in map(str.strip, na))
    return Missing(missing_words(na), tuple(n.value for n in numbers if n and not n.traits & Trait.BIG))


def read_number(cell: str, *, comma: bool = False) -> Number | None:
    """A trimmed cell, read with a decimal point or a decimal comma."""
    if comma:
        cell = cell.translate(_SWAP_MARKS)
    match = _PLAIN.fullmatch(cell)
    if match is None:
        if cell.startswith("\u2212"):
            cell = "-" + cell[1:]
        elif negative := _NEGATIVE.fullmatch(cell):
            cell = "-" + (negative[1] or negative[2])
        elif _FORTRAN.fullmatch(cell):
            cell = cell.lower().replace("d", "e")
        if _INFINITY.fullmatch(cell):
            return Number(float(cell), Trait.FLOAT, cell)
        if grouped := _GROUPED.fullmatch(cell):
            cell = cell.replace(grouped[1], "")
        if (match := _PLAIN.fullmatch(cell)) is None:
            return None

    whole, value = match[1] or "", float(cell)
    if match.lastindex == 1:
        # 2**53 + 1 rounds to 2**53, so the limit itself is told by its digits.
        big = abs(value) >= EXACT_LIMIT and whole.lstrip("0") != str(EXACT_LIMIT)
        traits = Trait.INT | Trait.BIG if big else Trait.INT
    elif comma or "." not in cell or _MAYBE_THOUSANDS.fullmatch(cell):
        traits = Trait.FLOAT
    else:
        traits = Trait.FLOAT | Mark.POINT
    return Number(
        value, traits, cell, len(whole) > 1 and whole[0] == "0", isinf(value) and match.lastindex != 1
    )


NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "us": 10**3, "ns": 1}

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: n for n, name in enumerate(_NAMES.split(), 1) for end in (3, None)} | {"sept": 9}
_CLOCK = (
    r"(?:(?:T|,? +)(?P<hour>\d\d|\d(?=:))"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?)?"
    r"(?: ?(?P<half>[AP]M))?"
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
        hour = hour % 12 + 12 * (match["half"][0] in "Pp")
    if match["sign"]:
        offset = int(match["hours"]) * 60 + int(match["minutes"] or 0)
        minute += offset if match["sign"] == "-" else -offset
    traits = Mark.SECONDS | (Mark.ZONED if match["zone"] else Mark.UNZONED)
    fraction = match["fraction"] or ""
    if fraction:
        traits |= Mark.NANOSECONDS if len(fraction) > 6 else Mark.MICROSECONDS
    return ((hour * 60 + minute) * 60 + second) * 10**9 + int(fraction.ljust(9, "0")), traits


def suggest_format(cell: str) -> str:
    """The ``strptime`` format of a date like ``01/02/2024 10:30``, with the day first."""
    match = _EITHER_ORDER.fullmatch(cell)
    if match is None:
        return "%d/%m/%Y"
    codes = {"day": "%d", "month": "%m", "year": "%Y", "hour": "%I" if match["half"] else "%H"}
    codes |= {"minute": "%M", "second": "%S", "fraction": "%f", "half": "%p"}
    codes["zone"] = "%z" if match["sign"] else match["zone"]
    for part, code in reversed(codes.items()):
        if match[part]:
            cell = cell[: match.start(part)] + code + cell[match.end(part) :]
    return cell


def read_formatted(cell: str, date_format: str) -> Moment | None:
    """A cell as ``strptime`` reads it, or None if it is not spelled that way."""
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
