"""Turning a block's cells into a table, each column by the quickest way that can read it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.formats.csv.cells import Mark
from h5pack.formats.csv.column_types import Column, ColumnValues, find_distinct
from h5pack.formats.csv.kernels import fast_path
from h5pack.formats.csv.plan import MAX_COLUMN_NOTES, ColumnPlan
from h5pack.formats.csv.split import Cells, Split
from h5pack.formats.rules import Trait
from h5pack.formats.table import Table
from h5pack.schema import Array, Ragged, Text, Values
from h5pack.system import shell_word


class Converter:
    """Gives a block's cells their types. `table` is of use only if there are no ``faults``."""

    def __init__(self, cells: Cells, plan: ColumnPlan, split: Split | None = None) -> None:
        """``split`` has the ordinary columns, if they were read as numbers already."""
        self._cells, self._plan = cells, plan
        self._fast = fast_path(cells.rows * len(plan.names))
        #: Positions of columns, and their rows.
        self._numbers: list[tuple[Array, Array]] = []
        self._others: dict[int, Values] = {}
        self.traits = plan.traits.copy()
        self.notes: dict[int, Note] = {}
        #: The first fault of each bad row, without its line.
        self.faults: dict[int, DataError] = {}
        if split is not None and split.grid.shape[1]:
            self._numbers.append((plan.ordinary_columns, split.grid))
            self.traits |= split.traits
        else:
            for start, stop in self._ordinary_runs():
                self._read_ordinary(start, stop)
        for position in plan.other_columns:
            self._read_column(position)

    def _ordinary_runs(self) -> Iterator[tuple[int, int]]:
        """Ranges of ordinary columns that can be read in one go."""
        plan, width = self._plan, len(self._plan.names)
        edges = (
            (np.flatnonzero(np.diff(plan.as_numbers)) + 1).tolist() if self._cells.joined else range(1, width)
        )
        return ((start, stop) for start, stop in pairwise([0, *edges, width]) if plan.ordinary[start])

    def _read_ordinary(self, start: int, stop: int) -> None:
        """Convert columns all at once, and halve the range to find any that are not plain numbers."""
        plan, positions = self._plan, np.arange(start, stop)
        if not self._cells.rows:
            self._numbers.append((positions, np.empty((0, stop - start))))
            return
        mark, found = "," if plan.comma[start] else ".", None
        if self._fast:
            found = self._fast.read_numbers(self._cells.take(start, stop), stop - start, mark, plan.missing)
        if found and not plan.needs_exact(found[0].T, positions):
            self._numbers.append((positions, found[0].T))
            self.traits[start:stop] |= found[1]
        elif stop - start == 1:
            self._read_column(start)
        else:
            self._read_ordinary(start, (start + stop) // 2)
            self._read_ordinary((start + stop) // 2, stop)

    def _read_column(self, position: int) -> None:
        """Convert one column: as text, by a kernel, or else cell by cell."""
        column, cells = self._plan.column(position), self._cells.take(position, position + 1)
        values: Array | Ragged | None = None
        if column.is_text or (column.is_unsure and self._plan.frozen):
            traits = 0 if self._plan.frozen else Trait.TEXT
        elif self._fast and len(cells) and (found := self._read_quickly(column, cells)):
            values, traits = found
        else:
            values, traits = self._read_plainly(position, column, cells)
        self.traits[position] |= traits
        if isinstance(values, np.ndarray) and values.dtype == np.float64 and values.ndim == 1:
            self._numbers.append((np.array([position]), values[:, None]))
        else:
            self._others[position] = cells if values is None else values

    def _read_quickly(self, column: Column, cells: Text) -> tuple[Array, int] | None:
        """ISO times that show nothing new, and integers beyond 2**53."""
        known = column.known
        if column.is_unsure or column.options.date_format:
            return None
        if not known & ~(Trait.GAP | Trait.INDEX) and not column.kind and not self._plan.frozen:
            # What the first cells show is a guess at a column of no type so far. The rest must agree.
            guess = column.read(cells[:50].tolist()).traits
            known = guess if guess & Trait.TIME else 0
        is_time = known & (Trait.TIME | Trait.INT | Trait.FLOAT) == Trait.TIME and column.kind in ("", "M")
        if is_time and known & (Mark.ZONED | Mark.UNZONED) in (Mark.ZONED, Mark.UNZONED):
            found = self._fast.read_times(cells, known, self._plan.missing)
            return (found[0], found[1] | known) if found else None
        is_big = known & (Trait.BIG | Trait.TIME | Trait.GAP | Trait.FLOAT | Trait.BOOL) == Trait.BIG
        if is_big and not column.kind and not column.options.na:
            values = self._fast.read_integers(
                cells, np.dtype(np.uint64 if known & Mark.UNSIGNED else np.int64)
            )
            return None if values is None else (values, Trait.INT)
        return None

    def _read_plainly(self, position: int, column: Column, cells: Text) -> tuple[Array | Ragged | None, int]:
        """Read each distinct cell once, and note the rows of those that do not fit."""
        distinct, codes = self._fast.find_distinct(cells) if self._fast else find_distinct(cells.tolist())
        reading = column.read(distinct, codes)
        if fixed := self._fixed_traits(column, reading):
            reading.faults |= _blame(column, distinct, fixed, reading)
        if (text := reading.warning or reading.hint) and len(self.notes) < MAX_COLUMN_NOTES:
            self.notes[position] = Note(f"column {column.name}", text, warning=bool(reading.warning))
        if reading.faults:
            for row in np.flatnonzero(np.isin(codes, list(reading.faults))).tolist():
                self.faults.setdefault(row, DataError(reading.faults[int(codes[row])], column=column.name))
        declared_unit = isinstance(column.target, np.dtype) and column.kind == "M" and self._plan.frozen
        traits = reading.traits & ~Trait.STRUCTURAL if declared_unit else reading.traits
        return None if reading.values is None else reading.values[codes], traits

    def _fixed_traits(self, column: Column, reading: ColumnValues) -> int:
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
        """The converted columns, with all float64 ones in one array."""
        rows, others = self._cells.rows, dict(sorted(self._others.items()))
        grid, columns = None, np.empty(0, np.int64)
        if len(self._numbers) == 1:
            columns, grid = self._numbers[0][0], np.ascontiguousarray(self._numbers[0][1])
        elif self._numbers:
            columns = np.sort(np.concatenate([positions for positions, _ in self._numbers]))
            grid = np.empty((rows, len(columns)))
            for positions, values in self._numbers:
                grid[:, np.searchsorted(columns, positions)] = values
        notes = [*self.notes.values(), *self._plan.notes]
        return Table(
            self._plan.names, rows, others, grid, columns, self.traits, ends_object=False, notes=notes
        )


def _blame(column: Column, cells: list[str], fixed: int, reading: ColumnValues) -> dict[int, str]:
    """A message for each cell that needs a wider type, in a column whose type can no longer change."""
    alone = [column.read([cell]).traits & ~column.known & Trait.STRUCTURAL for cell in cells]
    guilty = [position for position, traits in enumerate(alone) if traits] or list(range(len(cells)))
    if fixed & Trait.TEXT or not isinstance(reading.values, np.ndarray):
        needed = "text"
    else:
        needed = "datetime" if fixed & Trait.TIME else str(reading.values.dtype)
    advice = f"give the column's type from the start, as in --dtype {shell_word(f'{column.name}={needed}')}"
    if fixed & Mark.DECIMAL_MARK:
        advice = "give the decimal mark with --decimal, or the column's type with --dtype"
    elif fixed & (Mark.DAY_FIRST | Mark.MONTH_FIRST | Mark.SWAPPABLE):
        advice = "give the spelling with --date-format, or the column's type with --dtype"
    problem = "does not fit the column as its earlier rows were stored, and those cannot be read again"
    return {position: f"{quote(cells[position])} {problem}; {advice}" for position in guilty}
