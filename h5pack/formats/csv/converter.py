"""Turning a block's cells into a table: a plan for each column, and the quickest way that is sure."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.formats.csv.cells import EXACT_LIMIT, Mark, Missing, missing_values
from h5pack.formats.csv.columns import Column, Reading, find_distinct
from h5pack.formats.csv.kernels import Cells, Split, Way, fast_path
from h5pack.formats.options import ReadOptions, Target
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import Table
from h5pack.schema import Array, Ragged, Text, Values

#: Columns with none of these traits hold ordinary numbers, or nothing so far.
_SPECIAL = Trait.BOOL | Trait.STRUCTURAL & ~(Trait.INDEX | Mark.COMMA)
MAX_COLUMN_NOTES = 5


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything here is in the order of the file's own columns."""

    names: tuple[str, ...]
    traits: Array
    options: ReadOptions
    #: Declared types; None for a dropped column.
    targets: dict[int, Target | None] = field(default_factory=dict)
    frozen: bool = False
    #: Set for a file that settles its decimal mark for itself, and cannot make other files be read again.
    own_decimal: bool = False
    delimiter: str | None = None

    @classmethod
    def of(cls, rules: Rules, options: ReadOptions) -> Plan:
        """The plan for a file whose columns are in order. Shards share it, as they come by the thousand."""
        for known, plan in _latest[:]:
            if known is rules and plan.options is options:
                return plan
        targets, delimiter = options.declared(rules.names), (rules.dialect or {}).get("delimiter")
        plan = cls(rules.names, rules.traits, options, targets, rules.frozen, delimiter=delimiter)
        _latest[:] = [(rules, plan)]
        return plan

    def reordered(self, order: Array) -> Plan:
        """The plan for a file whose column ``i`` is column ``order[i]`` here."""
        places = order.tolist()
        targets = {own: self.targets[place] for own, place in enumerate(places) if place in self.targets}
        names = tuple(self.names[place] for place in places)
        return replace(self, names=names, traits=self.traits[order], targets=targets)

    def column(self, position: int) -> Column:
        known, target = int(self.traits[position]), self.targets.get(position)
        return Column(self.names[position], known, target, self.options, self.delimiter)

    @cached_property
    def missing(self) -> Missing:
        return missing_values(self.options.na)

    @cached_property
    def kept(self) -> Array:
        kept = np.ones(len(self.names), bool)
        kept[[position for position, target in self.targets.items() if target is None]] = False
        return kept

    def _declared_as(self, kinds: str) -> list[int]:
        return [
            p for p, target in self.targets.items() if isinstance(target, np.dtype) and target.kind in kinds
        ]

    @cached_property
    def ordinary(self) -> Array:
        """Which columns a converter of plain numbers may try."""
        ordinary: Array = self.traits & _SPECIAL == 0
        if self.options.date_format:
            ordinary &= self.traits & (Trait.INT | Trait.FLOAT) != 0
        ordinary[list(self.targets)] = False
        numbers = self._declared_as("biufc")
        ordinary[numbers] = self.traits[numbers] & Trait.NESTED == 0
        return ordinary

    @cached_property
    def integers(self) -> Array:
        """The columns declared as integers, whose large values must not pass through float64."""
        return np.array(self._declared_as("iu"), np.int64)

    @cached_property
    def comma(self) -> Array:
        """Which columns have a decimal comma."""
        if self.options.decimal:
            return np.full(len(self.names), self.options.decimal == ",")
        return np.asarray(self.traits & (Mark.COMMA | Mark.POINT) == Mark.COMMA)

    @cached_property
    def as_cells(self) -> Array:
        """The `Way` of each column, if all are to be cut into cells."""
        return np.where(self.kept, Way.CUT, Way.DROP).astype(np.uint8)

    @cached_property
    def as_numbers(self) -> Array:
        """The `Way` of each column, if the ordinary ones are to be read as numbers at once."""
        numbers = np.where(self.comma, Way.COMMA_NUMBER, Way.POINT_NUMBER)
        return np.where(self.ordinary, numbers, self.as_cells).astype(np.uint8)

    @cached_property
    def ordinary_columns(self) -> Array:
        return np.flatnonzero(self.ordinary)

    @cached_property
    def other_columns(self) -> list[int]:
        return list(np.flatnonzero(self.kept & ~self.ordinary).tolist())

    def needs_exact(self, values: Array, positions: Array) -> bool:
        """Whether rows of these columns hold a declared integer that float64 may have rounded."""
        if not len(self.integers):
            return False
        return bool((np.abs(values[:, np.isin(positions, self.integers)]) >= EXACT_LIMIT).any())

    @cached_property
    def notes(self) -> list[Note]:
        """Warnings about columns that are text for good, whose cells are no longer looked at."""
        doubts = Mark.COMMA_UNSURE | Mark.SWAPPABLE if self.frozen else 0
        notes: list[Note] = []
        for position in np.flatnonzero(self.traits & (Mark.DEMOTED | doubts)).tolist():
            column = self.column(position)
            if position in self.targets or len(notes) == MAX_COLUMN_NOTES:
                continue
            if column.known & Mark.DEMOTED:
                reason = "not all of its cells fit one type exactly; see --dtype and --na"
            elif column.is_unsure:
                flag = "--date-format" if column.known & Mark.SWAPPABLE else "--decimal"
                reason = f"its first cells can be read in two ways; say which with {flag}"
            else:
                continue
            notes.append(
                Note(f"column {column.name}", f"column {quote(column.name)} is kept as text: {reason}")
            )
        return notes


_latest: list[tuple[Rules, Plan]] = []


class Converter:
    """Makes ``table``, which is of use only if there are no ``faults``. Its traits hold either way."""

    def __init__(self, cells: Cells, plan: Plan, split: Split | None = None) -> None:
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
            first = cells[:50].tolist()
            guess = column.read(first, [1] * len(first)).traits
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
        distinct, codes = self._fast.find_distinct(cells) if self._fast else find_distinct(cells.tolist())
        counts = np.bincount(codes).tolist()
        reading = column.read(distinct, counts)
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


def _blame(column: Column, cells: list[str], fixed: int, reading: Reading) -> dict[int, str]:
    """The cells that bring traits which cannot be taken on."""
    alone = [column.read([cell], [1]).traits & ~column.known & Trait.STRUCTURAL for cell in cells]
    guilty = [position for position, traits in enumerate(alone) if traits] or list(range(len(cells)))
    if fixed & Trait.TEXT or not isinstance(reading.values, np.ndarray):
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
