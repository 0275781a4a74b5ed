"""Telling a row of names from a row of data, by the rows below it, and naming the columns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise, zip_longest
from typing import NamedTuple

from h5pack.formats.csv.cells import BOOLEANS, read_number, read_time
from h5pack.formats.csv.grammar import Row
from h5pack.formats.missing import means_missing
from h5pack.schema import unique_names

GAP, WORD, NUMBER, BOOL, TIME = "gap", "word", "number", "bool", "time"

# Evidence beyond so many rows and columns would change no verdict, and only cost time.
_ROWS, _COLUMNS = 60, 100
_MAX_SUBHEADERS = 4
_BRACKETED = re.compile(rb"\(.+\)|\[.+\]")
_FOOTNOTE = re.compile(r"\(\d\d?\)|\(1000\)")
_DIGITS = re.compile(rb"\d+")
_CODE = re.compile(rb"(?![ckm]?m[23]$)[\w-]*\d[\w-]*")
_YEAR = re.compile(rb"(1[89]|2[01])\d\d")
_INTEGER = re.compile(rb"[+-]?\d{1,100}")


class Verdict(NamedTuple):
    """Whether a row is a header. If that is not sure, the user is warned."""

    header: bool
    sure: bool


SURE_HEADER = Verdict(True, True)


@lru_cache(maxsize=8192)
def _kind_of_short(cell: bytes, na: tuple[str, ...]) -> str:
    text = cell.decode(errors="replace").strip()
    if means_missing(text, na):
        return GAP
    if read_number(text) or read_number(text, comma=True):
        return WORD if _FOOTNOTE.fullmatch(text) else NUMBER
    if text.lower() in BOOLEANS:
        return BOOL
    return TIME if read_time(text) else WORD


def kind_of(cell: bytes, na: tuple[str, ...] = ()) -> str:
    """Which of `GAP`, `WORD`, `NUMBER`, `BOOL` and `TIME` a cell is."""
    return _kind_of_short(cell, na) if len(cell) < 200 else WORD


def count_kinds(cells: Iterable[bytes], na: tuple[str, ...] = ()) -> Counter[str]:
    """How many of the cells are of each kind. Gaps are not counted."""
    return Counter(kind for cell in cells if (kind := kind_of(cell, na)) != GAP)


def column_kinds(rows: list[Row], na: tuple[str, ...] = ()) -> list[Counter[str]]:
    """`count_kinds` for each column of the rows' `outer_cells`."""
    return [count_kinds(column, na) for column in zip(*map(outer_cells, rows), strict=False)]


def outer_cells(row: Row) -> Row:
    """The first and last cells of a wide row, where labels are found."""
    return row if len(row) <= _COLUMNS else row[: _COLUMNS - 10] + row[-10:]


def usual_width(rows: list[Row]) -> int:
    """The most common number of cells; of equals, the greatest."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def has_typed_cell(row: Row, na: tuple[str, ...] = ()) -> bool:
    return any(kind_of(cell, na) not in (WORD, GAP) for cell in outer_cells(row))


def typed_share(rows: list[Row]) -> float:
    """The share of the filled cells that are numbers, booleans or dates."""
    kinds = count_kinds(cell for row in rows[:_ROWS] for cell in outer_cells(row))
    return (kinds.total() - kinds[WORD]) / kinds.total() if kinds else 0.0


def counts_up(cells: Row, first: int) -> bool:
    """Whether the cells are ``first``, ``first + 1`` and so on."""
    return all(cell.strip() == b"%d" % number for number, cell in enumerate(cells, first))


def judge_header(first: Row, below: list[Row], na: tuple[str, ...] = ()) -> Verdict:
    """Whether ``first`` is a header. The rows are lined up at the left."""
    width = len(first)
    others = [(row + [b""] * width)[:width] if len(row) != width else row for row in below[:_ROWS]]
    body = [[cell.strip() for cell in outer_cells(row)] for row in others if row != first]
    names = [cell.strip() for cell in outer_cells(first)]
    columns = [[row[position] for row in body] for position in range(len(names))]
    tops = [kind_of(name, na) for name in names]
    kinds = [_column_kind(column, na) for column in columns]

    # Words or dates above numbers speak for a header, and a cell of its column's own type against.
    unlike = sum(
        top not in (GAP, kind) and kind not in (GAP, WORD) for top, kind in zip(tops, kinds, strict=True)
    )
    typed = [position for position, top in enumerate(tops) if top not in (GAP, WORD)]
    alike = [position for position in typed if kinds[position] in (tops[position], GAP)]
    if not alike:
        if unlike:
            return SURE_HEADER
        if typed:
            numbered = counts_up(first, 0) or (not names[0] and counts_up(first[1:], 0))
            return Verdict(numbered or all(_YEAR.fullmatch(names[p]) for p in typed), numbered)
        if WORD not in tops:
            return Verdict(False, True)
        lacks_name = any(tops[p] == GAP and kinds[p] not in (GAP, WORD) for p in range(1, len(tops)))
        if lacks_name or any(map(_is_like_its_column, names, columns)):
            return Verdict(False, False)
        return Verdict(True, not body)

    values = [cell for position in alike for cell in columns[position] if kind_of(cell, na) != GAP]
    has_corner = not names[0] and bool(body) and all(columns[0])
    if has_corner and width > 1 and counts_up(first[1:], 0):
        return SURE_HEADER
    if counts_up(first, 0) and values:
        return _judge_numbered(width, body, values)
    numbers = [names[position] for position in typed]
    if has_corner and len(numbers) == len(names) - 1 and _is_axis(numbers, body):
        return Verdict(True, len(numbers) > 7)
    years = all(map(_YEAR.fullmatch, numbers)) and _is_monotonic(numbers)
    if unlike:
        return Verdict(True, years or counts_up(numbers[:50], 0) or counts_up(numbers[:50], 1))
    fractions = bool(values) and not any(map(_INTEGER.fullmatch, values))
    if years and not values:
        return Verdict(len(numbers) > 2, False)
    if years and sum(bool(_YEAR.fullmatch(value)) for value in values) < len(values) / 2:
        steps = {int(b) - int(a) for a, b in pairwise(numbers)}
        even = len(steps) == 1 and abs(min(steps)) <= 10
        return Verdict(even or fractions or (len(numbers) > 2 and max(map(abs, steps)) <= 10), even)
    # Numbers that rise along the row may be wavelengths, say.
    if len(numbers) > 2 and fractions and all(map(bytes.isdigit, numbers)) and _is_monotonic(numbers):
        return Verdict(WORD in tops, False)
    axis = len(numbers) > 7 and bool(body) and _is_monotonic(numbers)
    return Verdict(False, not axis or _is_monotonic([body[0][position] for position in typed]))


def _is_like_its_column(cell: bytes, column: Row) -> bool:
    """Whether a word comes again below, or its pattern does, as with ``img_001.jpg``."""
    pattern = _DIGITS.sub(b"0", cell)
    return bool(cell) and (
        cell in column or 2 * sum(_DIGITS.sub(b"0", each) == pattern for each in column) > len(column) > 1
    )


def _judge_numbered(width: int, body: list[Row], values: Row) -> Verdict:
    """A first row of 0, 1, 2, ..., which is what pandas writes for columns without names."""
    integers = [abs(int(value)) for value in values if _INTEGER.fullmatch(value)]
    if not integers:
        return Verdict(True, width > 2)
    if width == 1:
        return Verdict(False, True)
    second = body[0][:50]
    if _INTEGER.fullmatch(second[0]) and counts_up(second, int(second[0])):
        return Verdict(False, int(second[0]) in (1, width))
    return Verdict(width > 4 or (width > 2 and (max(integers) > 9 or len(integers) < len(values))), False)


def _is_axis(numbers: Row, body: list[Row]) -> bool:
    """Whether a first row of numbers, such as wavelengths, is too orderly to be like the rows below."""
    if len(numbers) < 3 or not _is_monotonic(numbers):
        return False
    return len(numbers) > 7 or 3 * sum(_is_monotonic(row[1:]) for row in body) < len(body)


def _is_monotonic(cells: Row) -> bool:
    try:
        steps = [b - a for a, b in pairwise(float(cell.replace(b",", b".")) for cell in cells)]
    except ValueError:
        return False
    return all(step > 0 for step in steps) or all(step < 0 for step in steps)


def _column_kind(cells: Row, na: tuple[str, ...]) -> str:
    if not (kinds := count_kinds(cells, na)):
        return GAP
    kind, count = kinds.most_common(1)[0]
    return kind if count > kinds[WORD] else WORD


def count_subheaders(header: Row, below: list[Row], na: tuple[str, ...]) -> int:
    """How many rows under a header have units or further names, where the rows after them have values."""
    count = 0
    while count < min(_MAX_SUBHEADERS, len(below) - 2) and not has_typed_cell(below[count], na):
        count += 1
    body = [row for row in below[count : count + _ROWS] if len(row) == len(header)]
    if not count or len(body) < 2:
        return 0
    typed = [bool(kinds) and not kinds[WORD] for kinds in column_kinds(body, na)]

    def describes_columns(row: Row) -> bool:
        if len(row) != len(header):
            return False
        cells = [(cell.strip(), is_typed) for cell, is_typed in zip(outer_cells(row), typed, strict=True)]
        words = [(cell, is_typed) for cell, is_typed in cells if kind_of(cell, na) == WORD]
        # A dash stands for no unit, and counts only in a row that has nothing else.
        words = [(cell, is_typed) for cell, is_typed in words if cell.strip(b"-")] or words
        units = [cell for cell, is_typed in words if is_typed]
        if has_groups(header):
            return bool(units) or filled_width(row) == 1  # pandas gives the index's name a row of its own
        if all(map(_CODE.fullmatch, units)):
            return False  # ids such as A1, above others that happen to have no letter
        # One word among numbers is likelier a bad value, and so is a word repeated beside a row's name.
        alone = len(units) == len(words) > 0 and len(row) > 1
        return alone or len(set(units)) > 1 or any(map(_BRACKETED.fullmatch, units))

    return next((number for number, row in enumerate(below[:count]) if not describes_columns(row)), count)


def has_groups(header: Row) -> bool:
    """Whether a name spans several columns, so that only the rows below it tell them apart."""
    names = [cell.strip() for cell in header[: filled_width(header)]]
    return len(set(names)) < len(names) or not all(names[1:])


def join_header(rows: list[Row]) -> Row:
    """``left`` above ``low`` gives ``left_low``."""
    return [b"_".join(filter(None, map(bytes.strip, parts))) for parts in zip_longest(*rows, fillvalue=b"")]


def name_columns(cells: list[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """Distinct names for a header's cells, and the cells that had to be renamed."""
    given = [cell.strip() for cell in cells]
    if given and re.match(r"#\w", given[0]):
        given[0] = given[0][1:]
    distinct = set(given)
    if len(distinct) == len(given) and "" not in distinct:
        return tuple(given), {}
    labels = len(given) > 1 and not given[0]
    named = (
        name or ("index" if labels and not position else f"c{position}")
        for position, name in enumerate(given)
    )
    names = unique_names(named)
    return tuple(names), {name: cell for name, cell in zip(names, given, strict=True) if name != cell}


def filled_width(row: Row) -> int:
    """The number of cells up to the last that holds something."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def lacks_label_name(header: Row, rows: list[Row], *, quoted: bool) -> bool:
    """Whether every row starts with a label of its own that the header has no name for.

    Numbers could as well be a column whose name is lost, so they must count the rows, or be ``quoted``.
    """
    if not all(len(row) == len(header) + 1 for row in rows) or not any(row[-1].strip() for row in rows):
        return False
    labels = [row[0] for row in rows]
    counting = len(labels) > 1 and (counts_up(labels, 0) or counts_up(labels, 1))
    named = quoted or any(kind_of(label) in (WORD, TIME) for label in labels[:_ROWS])
    return counting or (named and len(set(labels)) == len(labels))
