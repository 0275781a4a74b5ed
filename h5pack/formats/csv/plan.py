"""Which columns of a text file are read as plain numbers, which cell by cell, and which not at all."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from h5pack.errors import Note, quote
from h5pack.formats.csv.cells import EXACT_LIMIT, Mark, Missing, missing_values
from h5pack.formats.csv.column_types import Column
from h5pack.formats.csv.split import Way
from h5pack.formats.options import ReadOptions, Target
from h5pack.formats.rules import Rules, Trait
from h5pack.schema import Array

#: Columns with none of these traits hold ordinary numbers, or nothing so far.
_SPECIAL = Trait.BOOL | Trait.STRUCTURAL & ~(Trait.INDEX | Mark.COMMA)
MAX_COLUMN_NOTES = 5


@dataclass(frozen=True, eq=False)
class ColumnPlan:
    """What is known of each column before a block is parsed, in the order of the file's own columns."""

    names: tuple[str, ...]
    traits: Array
    options: ReadOptions
    #: Declared types; None for a dropped column.
    targets: dict[int, Target | None] = field(default_factory=dict)
    frozen: bool = False
    #: The file has another delimiter than the first file, so its decimal mark counts for it alone.
    own_decimal: bool = False
    delimiter: str | None = None

    @staticmethod
    @lru_cache(maxsize=1)
    def of(rules: Rules, options: ReadOptions) -> ColumnPlan:
        """The plan for a file whose columns are in order. Shards share it, as they come by the thousand."""
        targets, delimiter = options.declared(rules.names), (rules.dialect or {}).get("delimiter")
        return ColumnPlan(rules.names, rules.traits, options, targets, rules.frozen, delimiter=delimiter)

    def reordered(self, order: Array) -> ColumnPlan:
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
        """Which columns are not dropped."""
        kept = np.ones(len(self.names), bool)
        kept[[position for position, target in self.targets.items() if target is None]] = False
        return kept

    def _declared_as(self, kinds: str) -> list[int]:
        return [
            p for p, target in self.targets.items() if isinstance(target, np.dtype) and target.kind in kinds
        ]

    @cached_property
    def ordinary(self) -> Array:
        """Which columns are expected to hold nothing but plain numbers and missing values."""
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
        """The positions of the kept columns that are not `ordinary`."""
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
