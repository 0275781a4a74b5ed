"""Parsing one block of whole rows: quickly if they are regular, and otherwise in plain Python."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from h5pack.errors import DataError, Note
from h5pack.formats.csv.cells import read_number
from h5pack.formats.csv.converter import Converter
from h5pack.formats.csv.detection import count_swallowed
from h5pack.formats.csv.dialect import MAX_PADDED_CELLS, Dialect
from h5pack.formats.csv.grammar import Bytes, Record, Row, count_line_ends, end_of_rows
from h5pack.formats.csv.header import has_typed_cell
from h5pack.formats.csv.kernels import fast_path
from h5pack.formats.csv.plan import ColumnPlan
from h5pack.formats.csv.preamble import is_rule
from h5pack.formats.csv.split import Cells, Split
from h5pack.formats.table import Table
from h5pack.schema import Array
from h5pack.system import shell_word

#: After so many columns that agree with the header, a row is left to the plain path to judge.
_COMPARED_COLUMNS = 32
_NOTES = b"# ", b"% "


@dataclass
class PlainSplit:
    """The rows of a block that have the right number of cells, and errors for the others."""

    cells: list[Row] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    faults: list[DataError] = field(default_factory=list)
    #: The lines of rows of empty cells.
    empty: list[int] = field(default_factory=list)
    #: The kinds of lines that were passed over, by the key of their note.
    passed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Parser:
    """Parses blocks of one file, in any thread. Tables have the file's own order of columns."""

    dialect: Dialect
    plan: ColumnPlan
    #: The lines above the first row of data, in UTF-8.
    top: bytes = b""
    #: The file's name, for notes.
    path: str = ""

    def parse(self, block: Bytes) -> Table:
        """The table of a block of whole rows in UTF-8."""
        return self.parse_quickly(block) or self.parse_plainly(block)

    def parse_quickly(self, block: Bytes) -> Table | None:
        """The table, if every line is part of a good row."""
        split = self.split_quickly(memoryview(block), one_part(block))
        table = None if split is None else self.convert(split)
        if split is None or table is None:
            return None
        if any(self._check_quotes(bytes(block[start:stop]), line) for start, stop, line in split.suspects):
            return None
        line_ends = split.line_count - 1 + count_line_ends(block[end_of_rows(block) :])
        return self._with_lines(table, line_ends, split.lines, {})

    def split_quickly(
        self, data: memoryview, parts: Array, *ways: Array, limit: int | None = None
    ) -> Split | None:
        """Split parts of the data without plain Python, or return None if they are not regular.

        Each of ``ways`` has a `Way` for every column, and they are tried in turn.
        """
        plan, fast = self.plan, fast_path(len(data) // 8)
        for each in ways or (plan.as_numbers, plan.as_cells) if fast else ():
            split = fast.split_rows(data, parts, self.dialect, each, plan.missing, limit)
            if split is None or (split.grid.shape[1] and plan.needs_exact(split.grid, plan.ordinary_columns)):
                continue
            repeats = any(self._may_hold(split, row) for row in self._top_rows)
            return split if split.cells.rows and not repeats else None
        return None

    def convert(self, split: Split) -> Table | None:
        """The table of these cells, or None if some cell does not fit its column."""
        converter = Converter(split.cells, self.plan, split)
        return None if converter.faults else converter.table()

    def parse_plainly(self, block: Bytes) -> Table:
        """The table of any block, in plain Python. Every error message comes from this path."""
        rows = self.split(block)
        while True:
            converter = Converter(Cells.from_rows(rows.cells), self.plan)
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
        numbered = np.sort([*rows.lines, *rows.empty, *(fault.line or 0 for fault in rows.faults)])
        for fault in rows.faults:
            fault.row = int(np.searchsorted(numbered, fault.line or 0))
        if rows.faults and not self.plan.options.skip_bad_rows:
            raise rows.faults[0]
        return replace(
            self._with_lines(converter.table(), count_line_ends(block), lines, rows.passed),
            skipped=rows.faults,
            empty_rows=np.searchsorted(numbered, rows.empty).tolist(),
        )

    def split(self, block: Bytes, limit: int | None = None) -> PlainSplit:
        """A block's rows, up to the first bad one; or, for a sample, up to ``limit`` good ones."""
        rows, width, options = PlainSplit(), self.dialect.width, self.plan.options
        data = bytes(block[: end_of_rows(block)])
        firsts = {line[0].lower() for line in self._top_rows}
        for record in self.dialect.grammar.records(data, lenient=limit is not None):
            cells = record.cells
            # `h5pack cat` quotes the first cell of a row in which every value is missing.
            if width > 1 and not any(cells) and record.quoted != (0,):
                if cells:
                    rows.empty.append(record.line)
                    rows.passed["empty rows"] = "rows of empty cells"
            elif firsts and cells and cells[0].lower() in firsts and self._is_top_row(cells):
                rows.passed["header again"] = "repeats of the header"
            elif cells and len(cells) != width and (data.startswith(_NOTES, record.start) or is_rule(cells)):
                rows.passed["comments"] = "comments or rules among the rows"
            elif cells := self._fit(record, data, rows):
                rows.cells.append(cells)
                rows.lines.append(record.line)
                if len(rows.cells) == limit:
                    break
            elif limit is None and not options.skip_bad_rows:
                break
        return rows

    def _fit(self, record: Record, data: bytes, rows: PlainSplit) -> Row:
        """A row's cells, made to fit if they can be; or none, with a fault noted."""
        cells, width = record.cells, self.dialect.width
        if record.quoted and (fault := self._check_quotes(data[record.start : record.stop], record.line)):
            rows.faults.append(fault)
            return []
        if len(cells) == width:
            return cells
        if len(cells) > width and self.dialect.trailing and not b"".join(cells[width:]).strip():
            return cells[:width]
        if len(cells) < width and (self.plan.options.pad_rows or width == 1):
            if width > 1 and len(rows.cells) * width > MAX_PADDED_CELLS:
                raise DataError(
                    "its rows are too short for --pad-rows to fill; check --delimiter", line=record.line
                )
            return cells + [b""] * (width - len(cells))
        remedy = "--pad-rows fills short rows" if len(cells) < width else "check its quotes and --delimiter"
        if data.endswith((b"\n\n", b"\n\r\n"), 0, record.start) and not has_typed_cell(cells):
            remedy = "if another table starts here, give it a file of its own"
        if len(rows.cells) < 5 and not (self.plan.options.skip_rows or self.plan.options.skip_bad_rows):
            remedy += ", --skip-rows passes over lines above the table"
        problem = f"expected {width} {'cell' if width == 1 else 'cells'}, found {len(cells)}"
        if not self.plan.options.skip_bad_rows:
            remedy += ", and --on-error skip-row leaves it out"
        rows.faults.append(DataError(f"{problem}; {remedy}", line=record.line))
        return []

    @cached_property
    def _top_rows(self) -> list[Row]:
        """The header and the lines above it, which come again where files were joined by ``cat``."""
        if not self.dialect.header_repeats:
            return []
        grammar = self.dialect.grammar
        try:
            rows = [record.cells for record in grammar.records(self.top) if any(record.cells)]
        except DataError:
            return []
        # Lines that --skip-rows passed over may well look like data.
        return rows[-self.dialect.header_rows :] if self.plan.options.skip_rows else rows[-50:]

    def _is_top_row(self, cells: Row) -> bool:
        return any(
            len(row) == len(cells) and all(a.lower() == b.lower() for a, b in zip(row, cells, strict=True))
            for row in self._top_rows
        )

    def _may_hold(self, split: Split, row: Row) -> bool:
        """Whether some row of the split could be this one, in any letter case."""
        plan, places = self.plan, np.arange(split.cells.rows)
        if len(row) < len(plan.names):
            return False
        for position, cell in enumerate(row[: min(len(plan.names), _COMPARED_COLUMNS)]):
            if plan.ordinary[position] and split.grid.shape[1]:
                text = cell.decode(errors="replace").strip()
                number = read_number(text, comma=bool(plan.comma[position]))
                if text.lower() in plan.missing.words or (number and number.value in plan.missing.numbers):
                    continue
                slot = int(np.searchsorted(plan.ordinary_columns, position))
                places = places[split.grid[places, slot] == number.value] if number else places[:0]
            elif plan.kept[position]:
                column = split.cells.take(position, position + 1)
                places = places[column.lengths[places] == len(cell)]
                for offset, byte in enumerate(cell[:8]):
                    places = places[column.values[column.offsets[places] + offset] | 32 == byte | 32]
            if not len(places):
                return False
        return True

    def _check_quotes(self, text: bytes, line: int) -> DataError | None:
        """An error if a row's quotes hold what look like other rows."""
        dialect = self.dialect
        swallowed = count_swallowed(text, dialect.grammar, dialect.width + dialect.trailing)
        if not swallowed or self.plan.options.quote is not None:
            return None
        problem = f"a quote opens here and takes in {swallowed} lines that look like rows"
        mark = shell_word(dialect.quote)
        advice = f"--quote none reads each line as a row, and --quote {mark} keeps them as one"
        return DataError(f"{problem}; {advice}", line=line)

    def _with_lines(self, table: Table, line_ends: int, lines: Array, passed: dict[str, str]) -> Table:
        """The table with the line of each row, and with the notes on lines."""
        numbers = lines if len(lines) and lines[-1] != len(lines) else None
        named = [Note(key, f"{self.path}: {what} were passed over", False) for key, what in passed.items()]
        return replace(table, lines=line_ends, line_numbers=numbers, notes=[*table.notes, *named])


def one_part(block: Bytes) -> Array:
    """A block as one part, without the blank lines at its end."""
    return np.array([[0, end_of_rows(block)]], np.int64)
