"""What one cell means as a number, a boolean or a missing value. The faster paths must agree with this."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from h5pack.formats.csv.marks import Mark
from h5pack.formats.rules import Trait

BOOLEANS = {"true": 1.0, "false": 0.0}
EXACT_LIMIT = 2**53

_MISSING = ("", "na", "n/a", "nan", "-nan", "+nan", "null", "none", "#n/a", "<na>", "nat", "?")
_PLAIN = re.compile(r"[+-]?(?:(\d+)(\.\d*)?|(\.\d+))([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(
    "[+-]?[1-9]\\d{0,2}([,'\u2019\u00a0\u202f\u2009])\\d{3}(?:\\1\\d{3})*(?:\\.\\d*)?", re.ASCII
)
_INFINITY = re.compile(r"[+-]?inf(?:inity)?", re.ASCII | re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}", re.ASCII)
_SWAP_MARKS = str.maketrans(",.", ".,")


class Number(NamedTuple):
    value: float
    traits: int
    #: The cell as Python spells numbers, from which an integer can be had exactly.
    digits: str
    leading_zero: bool = False


class Missing(NamedTuple):
    """The spellings of a missing value. A number given to ``--na`` matches by value, however written."""

    words: frozenset[str]
    numbers: tuple[float, ...]


@lru_cache(maxsize=8)
def missing_values(extra: tuple[str, ...] = ()) -> Missing:
    given = [word.strip() for word in extra]
    numbers = (read_number(word) or read_number(word, comma=True) for word in given)
    words = frozenset((*_MISSING, *(word.lower() for word in given)))
    return Missing(words, tuple(n.value for n in numbers if n and not n.traits & Trait.BIG))


def read_number(cell: str, *, comma: bool = False) -> Number | None:
    """A trimmed cell, read with a decimal point or a decimal comma."""
    if comma:
        cell = cell.translate(_SWAP_MARKS)
    match = _PLAIN.fullmatch(cell)
    if match is None:
        if cell.startswith("\u2212"):
            cell = "-" + cell[1:]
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
    return Number(value, traits, cell, len(whole) > 1 and whole[0] == "0")
