"""How each column of a file is to be read, worked out once for all its blocks."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from h5pack.errors import Note, quote
from h5pack.formats.csv.marks import Mark
from h5pack.formats.csv.parse.cells import Column
from h5pack.formats.csv.parse.decimals import Missing, missing_values
from h5pack.formats.options import ReadOptions, Target
from h5pack.formats.rules import Rules, Trait
from h5pack.schema import Array

#: Columns with none of these traits hold ordinary numbers, or nothing so far.
_SPECIAL = Trait.BOOL | Trait.STRUCTURAL & ~(Trait.INDEX | Mark.COMMA)
MAX_COLUMN_NOTES = 5
#: With this many numbers to each other cell, it pays to take the others off line by line.
MIDDLE_PER_SIDE = 30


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
        ordinary[self._declared_as("biufc")] = True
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
    def grid_mark(self) -> str | None:
        """The decimal mark, if whole blocks may be tried as plain grids of numbers."""
        comma = self.comma[self.kept]
        if not len(comma) or not self.ordinary[self.kept].all() or comma.any() != comma.all():
            return None
        return "," if comma.any() else "."

    @cached_property
    def middle(self) -> range | None:
        """A long run of ordinary columns with one decimal mark, if only a few lie outside it."""
        ways = self.ordinary * (1 + self.comma)
        edges = np.flatnonzero(np.diff(ways, prepend=-1, append=-1))
        longest = int(np.diff(edges).argmax())
        run = range(int(edges[longest]), int(edges[longest + 1]))
        outside = len(ways) - len(run)
        return run if ways[run.start] and 0 < outside * MIDDLE_PER_SIDE <= len(run) else None

    @cached_property
    def kept_columns(self) -> Array:
        return np.flatnonzero(self.kept)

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
            notes.append(column_note(column.name, f"column {quote(column.name)} is kept as text: {reason}"))
        return notes


def column_note(name: str, text: str) -> Note:
    return Note(f"column {name}", text)


_latest: list[tuple[Rules, Plan]] = []
