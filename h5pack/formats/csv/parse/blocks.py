"""Parsing one block of whole rows, by the first of several paths that takes it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from h5pack.errors import DataError, Note
from h5pack.formats.csv import limits
from h5pack.formats.csv.detect.header import WORD, Row, kind_of
from h5pack.formats.csv.dialect import BLANKS, Dialect
from h5pack.formats.csv.parse import columns, grid
from h5pack.formats.csv.parse.columns import Cells, Converter, needs_exact
from h5pack.formats.csv.parse.labelled import peel
from h5pack.formats.csv.parse.plan import Plan
from h5pack.formats.csv.parse.splitter import regular_quotes
from h5pack.formats.csv.parse.tokens import BOM, Bytes, Record, count_line_ends, tokenizer
from h5pack.formats.table import Table
from h5pack.schema import Array, Text

#: pyarrow spends so long on each column that plain Python splits wider tables sooner.
_COLUMNAR_WIDTH = 2000
_TOTALS = re.compile(rb'"?(?:grand )?(?:totals?|sum):?"?[,;|\t]', re.IGNORECASE)


@dataclass
class Rows:
    """The rows of a block that have the right number of cells, and errors for the others."""

    cells: list[Row] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    faults: list[DataError] = field(default_factory=list)
    notes: dict[str, Note] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Parser:
    """Parses blocks of one file, in any thread. Tables have the file's own order of columns."""

    dialect: Dialect
    plan: Plan
    #: The lines above the first row of data, in UTF-8.
    top: bytes = b""

    def parse(self, block: Bytes) -> Table:
        table = self.as_grid(block) or self.as_labelled_grid(block)
        if table is None and is_large(block):
            table = self.as_columns(block)
        table = table or self.as_rows(block)
        table.notes += self.plan.notes
        if table.others and _ends_with_total(block):
            text = "the last row looks like a row of totals, and was stored like the others"
            table.notes.append(Note("totals", text))
        table.ends_object = False
        return table

    def as_grid(self, block: Bytes) -> Table | None:
        """The C++ path, for nothing but plain numbers."""
        plan, stop = self.plan, _end_of_rows(block)
        if plan.grid_mark is None or not stop or self._may_hide_header(block):
            return None
        found = grid.parse_grid(memoryview(block)[:stop], self.dialect, plan.grid_mark, plan.missing)
        if found is None or needs_exact(found[0], plan.integers):
            return None
        values, traits = found
        if len(plan.kept_columns) < len(plan.names):
            values, traits = values.take(plan.kept_columns, axis=1), traits * plan.kept
        lines = len(values) - 1 + count_line_ends(block[stop:])
        return Table(
            plan.names, len(values), {}, values, plan.kept_columns, traits | plan.traits, lines=lines
        )

    def as_labelled_grid(self, block: Bytes) -> Table | None:
        """The same, once a few other cells are taken off the ends of each line."""
        plan, stop = self.plan, _end_of_rows(block)
        run = plan.middle
        if run is None or not stop or not grid.extension() or self._may_hide_header(block):
            return None
        peeled = peel(bytes(memoryview(block)[:stop]), self.dialect, run)
        if peeled is None:
            return None
        inner, mark = replace(self.dialect, width=len(run)), "," if plan.comma[run.start] else "."
        found = grid.parse_grid(memoryview(peeled[1]), inner, mark, plan.missing)
        if found is None or needs_exact(found[0], plan.integers, run.start):
            return None
        converter = Converter(Cells.from_rows(peeled[0]).around(run), plan, bulk=False, middle=found)
        if converter.faults:
            return None
        table = converter.table()
        table.lines = table.rows - 1 + count_line_ends(block[stop:])
        return table

    def as_columns(self, block: Bytes) -> Table | None:
        """The pyarrow path, for regular rows of any types."""
        split = self.split_columns(block)
        if split is None:
            return None
        found, quotes = split
        converter = Converter(Cells.from_columns(found), self.plan, bulk=True)
        if converter.faults:
            return None
        table, stop = converter.table(), _end_of_rows(block)
        table.lines = table.rows - 1
        body = memoryview(block)[:stop]
        if len(quotes) and (b"\r" in block or grid.feed_counter()(body) != table.lines):
            ends = _find_line_ends(body)
            if len(ends) > table.lines:
                outside = np.flatnonzero(np.searchsorted(quotes, ends) % 2 == 0)
                table.lines, table.line_numbers = len(ends), np.concatenate([[1], outside + 2])
        table.lines += count_line_ends(block[stop:])
        return table

    def split_columns(self, block: Bytes) -> tuple[list[Text], Array] | None:
        """The columns of a block whose every line is part of a good row, and where its quotes are."""
        dialect, stop = self.dialect, _end_of_rows(block)
        simple = len(dialect.delimiter.encode()) == 1 and dialect.delimiter != BLANKS and not dialect.padded
        if not simple or not stop or not 1 < dialect.width <= _COLUMNAR_WIDTH:
            return None
        quotes = regular_quotes(block, tokenizer(dialect.delimiter, False)) if b'"' in block else np.empty(0)
        if quotes is None or len(quotes) % 2 or (BOM[:1] in block and BOM in block):
            return None
        from h5pack.formats.csv.parse import columnar

        found = columnar.split_columns(memoryview(block)[:stop], dialect, quoted=len(quotes) > 0)
        if found is None or any(_may_hold(found, row) for row in ([b""] * dialect.width, *self._top_rows)):
            return None
        return found, quotes

    def as_rows(self, block: Bytes) -> Table:
        """The plain path, for anything."""
        rows = self.split(block)
        bulk = len(rows.cells) * self.dialect.width > columns.BULK_CELLS
        while True:
            converter = Converter(Cells.from_rows(rows.cells), self.plan, bulk=bulk)
            for row, fault in converter.faults.items():
                fault.line = rows.lines[row]
                rows.faults.append(fault)
            if not converter.faults or not self.plan.options.skip_bad_rows:
                break
            # Once more without the bad rows, whose other cells must leave no trace in the columns' types.
            good = [row for row in range(len(rows.cells)) if row not in converter.faults]
            rows.cells, rows.lines = [rows.cells[row] for row in good], [rows.lines[row] for row in good]

        lines = np.array(rows.lines, np.int64)
        rows.faults.sort(key=lambda fault: fault.line or 0)
        for earlier, fault in enumerate(rows.faults):
            fault.row = earlier + int(np.searchsorted(lines, fault.line or 0))
        if rows.faults and not self.plan.options.skip_bad_rows:
            raise rows.faults[0]
        table = converter.table()
        table.lines, table.skipped = count_line_ends(block), rows.faults
        table.line_numbers = lines if len(lines) and lines[-1] != len(lines) else None
        table.notes += rows.notes.values()
        return table

    def _records(self, data: bytes, *, lenient: bool) -> Iterator[Record]:
        try:
            yield from tokenizer(self.dialect.delimiter, self.dialect.padded).records(data)
        except DataError:
            if not lenient:
                raise

    def split(self, block: Bytes, limit: int | None = None) -> Rows:
        """A block's rows, up to the first bad one; or, for a sample, up to ``limit`` good ones."""
        rows, width, options = Rows(), self.dialect.width, self.plan.options
        data = bytes(block[: _end_of_rows(block)])
        firsts = {_fold(line[0]) for line in self._top_rows}
        for record in self._records(data, lenient=limit is not None):
            cells = record.cells
            if width > 1 and not any(cells):
                if cells:
                    rows.notes["empty"] = Note("empty rows", "rows of empty cells were passed over", False)
            elif firsts and cells and _fold(cells[0]) in firsts and self._is_top_row(cells):
                rows.notes["header"] = Note("header again", "repeats of the header were passed over", False)
            elif len(cells) != width and cells and data.startswith(b"# ", record.start):
                rows.notes["comment"] = Note("comments", "lines that start with '# ' were passed over", False)
            elif len(cells) == width or (cells := self._fit(record, rows)):
                rows.cells.append(cells)
                rows.lines.append(record.line)
                if len(rows.cells) == limit:
                    break
            elif limit is None and not options.skip_bad_rows:
                break
        return rows

    def _fit(self, record: Record, rows: Rows) -> Row:
        """A row of another width made to fit, or no cells, with a fault noted."""
        cells, width = record.cells, self.dialect.width
        if len(cells) > width and self.dialect.trailing and not b"".join(cells[width:]).strip():
            return cells[:width]
        if len(cells) < width and (self.plan.options.pad_rows or width == 1):
            if width > 1 and len(rows.cells) * width > limits.MAX_PADDED_CELLS:
                raise DataError(
                    "its rows are too short for --pad-rows to fill; check --delimiter", line=record.line
                )
            return cells + [b""] * (width - len(cells))
        remedy = "--pad-rows fills short rows" if len(cells) < width else "check its quotes and --delimiter"
        problem = f"expected {width} cell{'s' * (width > 1)}, found {len(cells)}"
        rows.faults.append(
            DataError(f"{problem}; {remedy}, and --on-error skip-row leaves it out", line=record.line)
        )
        return []

    @cached_property
    def _top_rows(self) -> list[Row]:
        """The header and the lines above it, which come again where files were joined by ``cat``."""
        if not self.dialect.header_repeats:
            return []
        grammar = tokenizer(self.dialect.delimiter, self.dialect.padded)
        try:
            rows = [record.cells for record in grammar.records(self.top) if any(record.cells)]
        except DataError:
            return []
        # Lines that --skip-rows passed over may well look like data.
        return rows[-1:] if self.plan.options.skip_rows else rows[-50:]

    def _is_top_row(self, cells: Row) -> bool:
        return any(
            len(row) == len(cells) and all(_fold(a) == _fold(b) for a, b in zip(row, cells, strict=True))
            for row in self._top_rows
        )

    @cached_property
    def _numeric_header(self) -> bytes:
        """The header's line, if the parser of numbers could take a repeat of it for data."""
        names = self.plan.names
        middle = names[len(names) // 2].encode(errors="replace")
        if not self.dialect.header_repeats or kind_of(middle) == WORD:
            return b""
        return b"".join(self.top.removeprefix(BOM).strip(b"\r\n").splitlines()[-1:])

    def _may_hide_header(self, block: Bytes) -> bool:
        line = self._numeric_header
        return bool(line) and (block.startswith(line) or b"\n" + line in block or b"\r" + line in block)


def _ends_with_total(block: Bytes) -> bool:
    stop = _end_of_rows(block)
    return bool(_TOTALS.match(block, block.rfind(b"\n", 0, stop) + 1))


def is_large(block: Bytes) -> bool:
    """Whether it is worth importing pyarrow for."""
    return len(block) > 8 * columns.BULK_CELLS


def _fold(cell: bytes) -> bytes:
    return cell.lower()


def _end_of_rows(block: Bytes) -> int:
    """Where the last line that is not blank ends."""
    tail = block[-16:].rstrip(b"\r\n")
    return len(block) - len(block[-16:]) + len(tail) if tail else len(block.rstrip(b"\r\n"))


def _may_hold(found: list[Text], row: Row) -> bool:
    """Whether some row could be this one, in any letter case."""
    places = np.arange(len(found[0]))
    for column, cell in zip(found, map(_fold, row), strict=False):
        starts = column.offsets[places]
        alike = column.offsets[places + 1] - starts == len(cell)
        if cell and alike.any():
            alike &= column.values.take(starts, mode="clip") | 32 == cell[0] | 32
            alike &= column.values.take(starts + len(cell) - 1, mode="clip") | 32 == cell[-1] | 32
        if not len(places := places[alike]):
            return False
    return True


def _find_line_ends(body: memoryview) -> Array:
    array = np.frombuffer(body, np.uint8)
    controls = np.flatnonzero(array <= ord("\r"))
    found, following = array[controls], array.take(controls + 1, mode="clip")
    return np.asarray(controls[(found == ord("\n")) | ((found == ord("\r")) & (following != ord("\n")))])
