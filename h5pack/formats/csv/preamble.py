"""What stands above a table: finding where it ends, and telling the user what was passed over.

Instruments write any number of settings, of any width, above their readings. So the last lines of the file's
head show what a row is like, and the table starts at the first line that is like them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from h5pack.errors import DataError, Note, quote
from h5pack.formats.csv.grammar import Grammar, Row, lines_of
from h5pack.formats.csv.header import (
    GAP,
    SURE_HEADER,
    WORD,
    column_kinds,
    filled_width,
    has_typed_cell,
    judge_header,
    kind_of,
    outer_cells,
    usual_width,
)
from h5pack.formats.options import ReadOptions

#: So many lines at the end of the head show what a row is like.
TAIL_LINES = 8
_RULE = re.compile(rb"[ \t+|]*[-=_]{3}[-=_+| \t]*")
_SETTING = re.compile(rb"[#%]|.*[:=]$|.*(?:=|: )")
_UNIT = re.compile(rb"[(\[].*[)\]]|.{0,4}|\S*[/^]\S*", re.DOTALL)


class Line(NamedTuple):
    start: int
    cells: Row
    #: Whether a blank line or a rule stands right above it.
    apart: bool


class Preamble(NamedTuple):
    """The lines above a table."""

    rows: list[Row]
    #: Where the header starts, or else the first row; and where the first row starts.
    stop: int
    first_row: int


class _RowShape:
    """The width of a table's rows, and which of their columns hold numbers or dates."""

    def __init__(self, rows: list[Row], na: tuple[str, ...]) -> None:
        self.width, self._na = usual_width(rows), na
        self.rows = [row for row in rows if len(row) == self.width]
        filled = [(position, kinds) for position, kinds in enumerate(column_kinds(self.rows, na)) if kinds]
        self.filled = max(map(filled_width, self.rows), default=0)
        self.typed = [p for p, kinds in filled if 2 * kinds[WORD] <= kinds.total()]
        #: Whether a line that starts with a word can be no row.
        self.starts_typed = bool(self.typed) and self.typed[0] == filled[0][0]
        #: Settings are pairs too, so above pairs of values they are as wide as the table.
        self.is_pair = self.filled == len(self.typed) == 2

    def fits(self, row: Row) -> bool:
        if not self.filled <= len(row) <= self.width and filled_width(row) != self.filled:
            return False
        cells = outer_cells(row)
        kinds = {kind_of(cells[position], self._na) for position in self.typed if position < len(cells)}
        return WORD not in kinds and (bool(kinds - {GAP}) or (self.spans(row) and not self.starts_typed))

    def spans(self, row: Row) -> bool:
        """Whether a line is as wide as the table."""
        return self.filled <= filled_width(row) <= self.width

    def could_name(self, row: Row) -> bool:
        """Whether a line could be the header, or a row of units."""
        is_setting = row[0].endswith(b":") or any(cell.endswith(b"=") for cell in outer_cells(row))
        wide_enough = self.filled <= len(row) and min(self.filled, 2) <= filled_width(row) <= self.width
        return wide_enough and not is_setting and judge_header(row, self.rows) == SURE_HEADER


def is_rule(row: Row) -> bool:
    """Whether a line is one unbroken rule of dashes, as is drawn under a header."""
    return len(row) == 1 and bool(_RULE.fullmatch(row[0]))


def _split_lines(text: bytes, start: int, grammar: Grammar) -> Iterator[Line]:
    """The lines that hold something, each split by itself, as a quote among settings may never close."""
    apart = False
    for end, stop in lines_of(text, start):
        line = text[start:end]
        cells = next((record.cells for record in grammar.first_records(line, 1)), grammar.split_plainly(line))
        if filled := any(cells) and not is_rule(cells):
            yield Line(start, cells, apart)
        start, apart = stop, not filled


def find_preamble(
    head: bytes, start: int, tail: bytes, grammar: Grammar, options: ReadOptions
) -> Preamble | None:
    """The lines from ``start`` on that stand above a table with rows like those of ``tail``.

    None if the table starts at once, or if those lines could as well be bad rows of it.
    """
    shape = _RowShape([line.cells for line in _split_lines(tail, 0, grammar)], options.na)
    if not shape.typed or len(shape.rows) < 3:
        return None
    lines, above = _split_lines(head, start, grammar), []
    for first in lines:
        if shape.fits(first.cells):
            break
        above.append(first)
    else:
        return None
    following = [shape.fits(line.cells) for line in islice(lines, 10)] if above else []
    if sum(following) < max(2, 0.6 * len(following)):
        return None

    header = _header_lines(above, first, shape)
    rows, top = [line.cells for line in above[: len(above) - len(header)]], [*header, first][0]
    if rows and shape.spans(rows[0]):
        regular = len(following) >= TAIL_LINES and all(following)
        if options.header or not _outweighs_first_line(rows, header, shape, regular=regular):
            return None
    if not _is_preamble(rows, top, shape, has_header=bool(header)):
        return None
    if not header and head.startswith((b"# ", b"% "), above[-1].start):
        top = above[-1]  # it may hold the names
    return Preamble(rows, top.start, first.start)


def _header_lines(above: list[Line], first: Line, shape: _RowShape) -> list[Line]:
    """The last lines above a table's first row, if they are its names and units."""
    last = above[-1].cells
    if not shape.could_name(last) or (first.apart and len(above) > 1 and has_typed_cell(last)):
        return []
    names = above[-2].cells if len(above) > 1 and not above[-1].apart else None
    if names is None or not shape.could_name(names) or has_typed_cell(last):
        return above[-1:]
    # A pair of words could as well be the last setting, above the names.
    units = all(map(_UNIT.fullmatch, last)) and not has_typed_cell(names)
    shorter = sum(map(len, last)) < sum(map(len, names)) or last[-1].endswith((b")", b"]"))
    return above[-2:] if (units and shorter) or not shape.is_pair else above[-1:]


def _outweighs_first_line(rows: list[Row], header: list[Line], shape: _RowShape, *, regular: bool) -> bool:
    """Whether ``rows`` are surely settings, though the first is as wide as the table and could be its header.

    In a clean table they would be the header and the rows whose ids, say, happen to have letters.
    """
    unlike_rows = len(set(map(len, rows))) > 1 or all(_SETTING.match(row[0]) for row in rows)
    if not header:
        return unlike_rows
    names = outer_cells(header[0].cells[: shape.filled])
    if has_typed_cell(names) or GAP in map(kind_of, names[1:]):
        return False
    plain_words = not any(re.search(rb"\d", name) or kind_of(name) == GAP for name in names)
    all_values = regular and len(shape.typed) == shape.filled
    return unlike_rows or header[0].apart or (plain_words and all_values)


def _is_preamble(rows: list[Row], top: Line, shape: _RowShape, *, has_header: bool) -> bool:
    """Whether the lines above ``top`` cannot be the start of the table itself, with faults in its rows."""
    plain = [row for row in rows if not _SETTING.match(row[0])]
    if not plain:
        return True
    apart = top.apart or plain[-1] is not rows[-1] or filled_width(rows[-1]) != shape.filled
    if shape.width == 1 or (shape.filled > 2 and shape.could_name(rows[0])):
        return has_header and (len(plain) + 2 < len(rows) or (top.apart and shape.width > 1))
    if has_header:
        uneven = shape.starts_typed and sum(filled_width(row) != shape.filled for row in rows) > 2
        only_values = len(shape.typed) == shape.filled and not has_typed_cell(rows[-1])
        return apart or uneven or only_values or shape.is_pair
    if shape.could_name(rows[0]) and len(rows) < 4 and max(map(len, rows)) <= shape.width and not top.apart:
        return False
    worded = [kind_of(next(filter(None, row))) == WORD for row in rows]
    numbers = any(len(row) > 1 and not word for row, word in zip(rows, worded, strict=True))
    return shape.starts_typed and apart and worded[-1] and not numbers


def show_row(row: Row, delimiter: str) -> str:
    return quote(delimiter.encode().join(row[:20]).decode(errors="replace"))


def report_preamble(rows: list[Row], first: int, last: int, delimiter: str, *, sure: bool) -> Note:
    """A note on the lines ``first`` to ``last``, which are passed over. Another table there is an error."""
    shown = show_row(rows[0], delimiter)
    lines = f"line {first}, {shown}, was" if first == last else f"lines {first} to {last}, from {shown}, were"
    runs = [list(run) for _, run in groupby(rows, filled_width)]
    for run in filter(_is_table, runs):
        advice = f"give each a file of its own, or pass over the first with --skip-rows {last}"
        problem = f"it has two tables, of which the first starts with {show_row(run[0], delimiter)}"
        raise DataError(f"{problem}; {advice}", line=first)
    # Two lines such as Author,Kim are a title. More of them are worth a look.
    sure = sure and not any(len(run) > 2 and filled_width(run[0]) > 1 for run in runs)
    text = f"{lines} passed over as a title or settings"
    if not sure:
        text += f"; --skip-rows {last} confirms that, and --no-header --pad-rows reads data there"
    return Note("title" if sure else "unsure title", text, warning=not sure)


def _is_table(rows: list[Row]) -> bool:
    """Whether lines of one width have two columns of values under a header, or nothing but values."""
    if len(rows) < 3 or any(_SETTING.match(row[0]) for row in rows):
        return False
    typed = [not kinds[WORD] for kinds in column_kinds(rows[1:]) if kinds]
    return sum(typed) > 1 and (all(typed) or not has_typed_cell(rows[0]))
