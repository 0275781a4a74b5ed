"""Turning cells that are already apart into a table, each column by the quickest way that is sure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.formats.csv.marks import Mark
from h5pack.formats.csv.parse import grid
from h5pack.formats.csv.parse.cells import Column, Reading, find_distinct
from h5pack.formats.csv.parse.decimals import EXACT_LIMIT
from h5pack.formats.csv.parse.plan import MAX_COLUMN_NOTES, Plan, column_note
from h5pack.formats.rules import Trait
from h5pack.formats.table import Table
from h5pack.schema import Array, Text, Values

#: Fewer cells than this are read in less time than it takes to import pyarrow.
BULK_CELLS = 20_000


@dataclass(frozen=True)
class Cells:
    rows: int
    #: The cells of the columns from ``start`` to ``stop``, column after column.
    take: Callable[[int, int], Text]
    #: Whether several columns can be taken at once, which is what keeps wide tables quick.
    joined: bool

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[bytes]]) -> Cells:
        count = len(rows)
        flat = list(chain.from_iterable(zip(*rows, strict=True))) if count != 1 else rows[0]
        text = Text.from_lengths(np.frombuffer(b"".join(flat), np.uint8), map(len, flat))
        return cls(count, lambda start, stop: text[start * count : stop * count], True)

    @classmethod
    def from_columns(cls, columns: list[Text]) -> Cells:
        return cls(len(columns[0]), lambda start, _: columns[start], False)

    def around(self, gap: range) -> Cells:
        """These columns, numbered as if those of ``gap`` lay among them."""

        def take(start: int, stop: int) -> Text:
            shift = len(gap) if start >= gap.stop else 0
            return self.take(start - shift, stop - shift)

        return Cells(self.rows, take, self.joined)


class Converter:
    """Makes ``table``, which is of use only if there are no ``faults``. Its traits hold either way."""

    def __init__(
        self, cells: Cells, plan: Plan, *, bulk: bool, middle: tuple[Array, Array] | None = None
    ) -> None:
        """``middle`` is the rows and traits of `Plan.middle`, if they are parsed already."""
        self._cells, self._plan, self._bulk = cells, plan, bulk
        self._numbers: list[tuple[int, Array]] = []
        self._others: dict[int, Values] = {}
        self.traits = plan.traits.copy()
        self.notes: dict[int, Note] = {}
        #: The first fault of each bad row, without its line.
        self.faults: dict[int, DataError] = {}
        for start, stop in self._runs():
            if middle and range(start, stop) == plan.middle:
                self._numbers.append((start, middle[0].T))
                self.traits[start:stop] |= middle[1]
            elif plan.ordinary[start]:
                self._read_ordinary(start, stop)
            elif plan.kept[start]:
                for position in range(start, stop):
                    self._read_column(position)

    def _runs(self) -> Iterator[tuple[int, int]]:
        """Ranges of columns that are read alike."""
        plan, width = self._plan, len(self._plan.names)
        if not self._cells.joined:
            return pairwise(range(width + 1))
        ways = plan.kept + 2 * plan.ordinary + 4 * (plan.comma & plan.ordinary)
        return pairwise([0, *(np.flatnonzero(np.diff(ways)) + 1).tolist(), width])

    def _read_ordinary(self, start: int, stop: int) -> None:
        """Convert columns all at once, and halve the range to find any that are not plain numbers."""
        plan = self._plan
        if not self._cells.rows:
            self._numbers.append((start, np.empty((stop - start, 0))))
            return
        parse = grid.parse_cells if grid.extension() else None
        if parse is None and self._bulk:
            from h5pack.formats.csv.parse.columnar import parse_cells as parse
        mark = "," if plan.comma[start] else "."
        found = parse(self._cells.take(start, stop), stop - start, mark, plan.missing) if parse else None
        if found and not needs_exact(found[0].T, plan.integers, start):
            self._numbers.append((start, found[0]))
            self.traits[start:stop] |= found[1]
        elif stop - start == 1:
            self._read_column(start)
        else:
            self._read_ordinary(start, (start + stop) // 2)
            self._read_ordinary((start + stop) // 2, stop)

    def _read_column(self, position: int) -> None:
        column, cells = self._plan.column(position), self._cells.take(position, position + 1)
        values: Array | None = None
        if column.is_text or (column.is_unsure and self._plan.frozen):
            traits = 0 if self._plan.frozen else Trait.TEXT
        elif self._bulk and len(cells) and (found := self._read_in_bulk(column, cells)):
            values, traits = found
        else:
            values, traits = self._read_plainly(position, column, cells)
        self.traits[position] |= traits
        if values is not None and values.dtype == np.float64:
            self._numbers.append((position, values[None]))
        else:
            self._others[position] = cells if values is None else values

    def _read_in_bulk(self, column: Column, cells: Text) -> tuple[Array, int] | None:
        from h5pack.formats.csv.parse import columnar

        if column.is_unsure or column.options.date_format:
            return None
        if not column.known & ~(Trait.GAP | Trait.INDEX) and not column.kind and not self._plan.frozen:
            # What the first cells show is a guess at a column of no type so far, and the cast checks it.
            first = cells[:50].tolist()
            guess = column.read(first, [1] * len(first)).traits
            if guess & Trait.TIME and (found := columnar.parse_iso_times(cells, guess, self._plan.missing)):
                return found[0], found[1] | guess
        if column.known & (Trait.TIME | Trait.INT | Trait.FLOAT) == Trait.TIME and column.kind in ("", "M"):
            return columnar.parse_iso_times(cells, column.known, self._plan.missing)
        if column.known & (Trait.BIG | Trait.TIME) == Trait.BIG and not column.kind:
            return columnar.parse_big_integers(cells, column.known, self._plan.missing)
        return None

    def _read_plainly(self, position: int, column: Column, cells: Text) -> tuple[Array | None, int]:
        if self._bulk and len(cells) > 100:
            from h5pack.formats.csv.parse import columnar

            distinct, codes = columnar.find_distinct(cells)
        else:
            distinct, codes = find_distinct(cells.tolist())
        counts = np.bincount(codes).tolist()
        reading = column.read(distinct, counts)
        if fixed := self._fixed_traits(column, reading):
            reading.faults |= _blame(column, distinct, fixed, reading)
        if reading.warning and len(self.notes) < MAX_COLUMN_NOTES:
            self.notes[position] = column_note(column.name, reading.warning)
        if reading.faults:
            for row in np.flatnonzero(np.isin(codes, list(reading.faults))).tolist():
                self.faults.setdefault(row, DataError(reading.faults[int(codes[row])], column=column.name))
        declared_unit = isinstance(column.target, np.dtype) and column.kind == "M" and self._plan.frozen
        traits = reading.traits & ~Trait.STRUCTURAL if declared_unit else reading.traits
        return None if reading.values is None else reading.values[codes], traits

    def _fixed_traits(self, column: Column, reading: Reading) -> int:
        """The new traits that would need earlier rows to be read again, where they cannot be."""
        new = reading.traits & ~column.known & Trait.STRUCTURAL
        if isinstance(column.target, np.dtype) and column.kind == "M":
            return 0
        if column.known & (Mark.DAY_FIRST | Mark.MONTH_FIRST):
            new &= ~Mark.SWAPPABLE  # the order is settled, so dates that read both ways change nothing
        if self._plan.frozen:
            return new
        return new & Mark.COMMA_UNSURE if self._plan.own_decimal else 0

    def table(self) -> Table:
        starts = [np.arange(start, start + len(values)) for start, values in self._numbers]
        table = Table(self._plan.names, self._cells.rows, self._others, traits=self.traits)
        table.notes += self.notes.values()
        if starts:
            table.grid_columns = np.concatenate(starts)
            table.grid = np.empty((self._cells.rows, len(table.grid_columns)))
            np.concatenate([values for _, values in self._numbers], out=table.grid.T)
        return table


def needs_exact(values: Array, integers: Array, start: int = 0) -> bool:
    """Whether columns from ``start`` on hold a declared integer that float64 may have rounded."""
    among = integers[(integers >= start) & (integers < start + values.shape[1])] - start
    return bool(len(among) and (np.abs(values[:, among]) >= EXACT_LIMIT).any())


def _blame(column: Column, cells: list[str], fixed: int, reading: Reading) -> dict[int, str]:
    """The cells that bring traits which cannot be taken on."""
    alone = [column.read([cell], [1]).traits & ~column.known & Trait.STRUCTURAL for cell in cells]
    guilty = [position for position, traits in enumerate(alone) if traits] or list(range(len(cells)))
    if fixed & Trait.TEXT or reading.values is None:
        needed = "text"
    else:
        needed = "datetime" if fixed & Trait.TIME else str(reading.values.dtype)
    advice = f"give the column's type from the start, as in --dtype {quote(f'{column.name}={needed}')}"
    if fixed & Mark.DECIMAL_MARK:
        advice = "give the decimal mark with --decimal, or the column's type with --dtype"
    elif fixed & (Mark.DAY_FIRST | Mark.MONTH_FIRST | Mark.SWAPPABLE):
        advice = "give the spelling with --date-format, or the column's type with --dtype"
    problem = "does not fit the column as its earlier rows were stored, and those cannot be read again"
    return {position: f"{quote(cells[position])} {problem}; {advice}" for position in guilty}
