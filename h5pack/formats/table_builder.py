"""Typed columns as a real table: their names, their traits, and the grid that the numbers share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import numpy as np

from h5pack.bfloat16 import concatenate, is_bfloat16
from h5pack.casting import as_ragged
from h5pack.errors import DataError, Note, quote
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import MAX_COLUMNS, Table
from h5pack.schema import Array, Coded, Ragged, Text, Values, unique_names

#: The name of row labels that have none of their own.
INDEX_NAME = "index"


def name_of(label: object) -> str:
    """A dict key or column label as text."""
    if isinstance(label, bytes):
        try:
            return label.decode()
        except UnicodeDecodeError:
            return label.decode("latin-1")
    if isinstance(label, tuple):
        return ".".join(name for part in label if (name := name_of(part)))
    return str(label)


def level_names(given: Sequence[object]) -> list[str]:
    """Names for the levels of an index. One that is None becomes ``index``, or ``level_0`` and so on."""
    unnamed = [INDEX_NAME] if len(given) == 1 else [f"level_{level}" for level in range(len(given))]
    return [other if name is None else name_of(name) for name, other in zip(given, unnamed, strict=True)]


def label_names(levels: Iterable[str], columns: Container[str]) -> list[str]:
    """The names of an index's levels, with ``_`` after any that a column has too."""
    return [f"{name}_" if name in columns else name for name in levels]


def check_width(count: int) -> None:
    if count > MAX_COLUMNS:
        raise DataError(f"there are more than {MAX_COLUMNS:,} columns or keys, which is the limit")


class TableBuilder:
    """Collects the columns of one table. Its user passes over those that are `dropped`."""

    def __init__(self, spelled: list[str], rows: int, options: ReadOptions, rules: Rules | None) -> None:
        check_width(len(spelled))
        names = tuple(spelled if len(set(spelled)) == len(spelled) else unique_names(spelled))
        self.names = rules.names if rules and rules.names == names else names
        self.rows = rows
        self.declared = options.declared(self.names)
        self.dropped = {position for position, target in self.declared.items() if target is None}
        self.options = options
        self.holds_gil = False
        self.notes: list[Note] = []
        self.labels: dict[str, tuple[str, ...]] = {}
        self.contents: dict[str, str] = {}
        self._originals = {new: old for new, old in zip(names, spelled, strict=True) if new != old}
        self._rules = rules
        self._values: dict[int, Values] = {}
        self._traits: dict[int, int] = {}

    def known_traits(self, position: int) -> int:
        """What other tables have shown of a column."""
        if self._rules is None:
            return 0
        place = position if self.names is self._rules.names else self._rules.find(self.names[position])
        return 0 if place is None else int(self._rules.traits[place])

    def must_be_text(self, position: int, *, gaps: bool = False) -> bool:
        """Whether a column has integers that float64 would round, beside values that int64 cannot hold."""
        known = self.known_traits(position)
        return bool(known & Trait.BIG and (gaps or known & (Trait.FLOAT | Trait.GAP | Trait.TEXT)))

    def add(self, position: int, values: Values, traits: int = 0, *, integers: bool = False) -> None:
        """Add a column, with more ``traits`` than its values show. ``integers`` if the source has those."""
        if integers and isinstance(values, np.ndarray) and values.dtype.kind == "f":
            traits |= Trait.WHOLE
        if traits:
            self._traits[position] = traits
        if isinstance(values, np.ndarray):
            if values.ndim > 1:
                values = as_ragged(_native(values))
            elif values.dtype.kind in "iuf" and self.must_be_text(position, gaps=values.dtype.kind == "f"):
                values = Text.of(map(_spell_number, values.tolist()))
            else:
                values = _native(values)
        if type(values) is Ragged and not len(values.values):
            # Empty lists have no type. They get bool, which widens to whatever other tables have.
            values = replace(values, values=values.values.astype(bool))
        self._values[position] = values

    def warn_as_text(self, position: int, what: str) -> None:
        name = self.names[position]
        text = f"column {quote(name)} holds {what}, so it is stored as text; --drop leaves it out"
        self.notes.append(Note(f"text:{name}", text))

    def table(self, *, index: Iterable[int] = (), block: tuple[Array, Array] | None = None) -> Table:
        """``block`` gives number columns that are together already: their positions and their values."""
        others, labels = self._values, set(index)
        traits = np.zeros(len(self.names), np.uint32)
        positions, grid = block or self._stack_commonest(labels)
        if grid is not None:
            grid = _native(grid)
            traits[positions] = _number_traits(grid)
        for position, values in others.items():
            traits[position] = _traits(values) if self.rows else 0
        for position, more in self._traits.items() if self.rows else ():
            traits[position] |= more
        traits[list(labels)] |= Trait.INDEX
        table = Table(self.names, self.rows, others, grid, positions, traits, self._originals, self.labels)
        return replace(table, notes=self.notes, contents=self.contents, holds_gil=self.holds_gil)

    def _stack_commonest(self, labels: set[int]) -> tuple[Array, Array | None]:
        numbers = {
            position: values
            for position, values in sorted(self._values.items())
            if isinstance(values, np.ndarray) and values.dtype.kind in "biufc" and position not in labels
        }
        if not numbers:
            return np.empty(0, np.int64), None
        types = {position: (values.dtype, is_bfloat16(values.dtype)) for position, values in numbers.items()}
        [(commonest, _)] = Counter(types.values()).most_common(1)
        chosen = [position for position, own in types.items() if own == commonest]
        for position in chosen:
            del self._values[position]
        return np.array(chosen, np.int64), concatenate([numbers[position][None] for position in chosen]).T


def _native(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _spell_number(number: float) -> str:
    if number != number:
        return ""
    return str(int(number)) if abs(number) <= 2**53 and number == int(number) else str(number)


def _number_traits(grid: Array) -> Array:
    kind = grid.dtype.kind
    trait = Trait.BOOL if kind == "b" else Trait.INT if kind in "iu" else Trait.FLOAT
    traits = np.full(grid.shape[1], trait if len(grid) else 0, np.uint32)
    if len(grid) and kind in "iu" and grid.itemsize == 8:
        big = grid.max(axis=0) > 2**53
        traits[big | (grid.min(axis=0) < -(2**53)) if kind == "i" else big] |= Trait.BIG
    elif len(grid) and kind == "f":
        doubtful = np.flatnonzero(np.isnan(grid[0]))
        traits[doubtful[np.isnan(grid[:, doubtful]).all(axis=0)]] = Trait.GAP
    return traits


def _traits(values: Values) -> int:
    if isinstance(values, Text | Coded):
        return Trait.TEXT | Trait.CODED if isinstance(values, Coded) else Trait.TEXT
    if isinstance(values, Ragged):
        return Trait.NESTED
    if values.dtype.kind in "Mm":
        return Trait.TIME | Trait.DURATION if values.dtype.kind == "m" else Trait.TIME
    return int(_number_traits(values[:, None])[0])


def rules_of(table: Table) -> Rules | None:
    """What a file's first table tells of its later ones, when the pipeline has no rules yet."""
    return Rules(table.names, table.traits) if table.rows and table.traits is not None else None


def wants_index(rules: Rules | None) -> bool:
    """Whether other shards have unnamed row labels, so that a plain range must be kept too."""
    position = rules.find(INDEX_NAME) if rules else None
    return rules is not None and position is not None and bool(rules.traits[position] & Trait.INDEX)


def offer_index(table: Table, rules: Rules | None) -> Table:
    """If earlier shards had no row labels and this one has, add them as a new last column.

    The earlier shards are then read again, with their plain ranges as labels.
    """
    assert table.traits is not None
    if rules and table.names == (INDEX_NAME, *rules.names) and table.traits[0] & Trait.INDEX:
        order = np.roll(np.arange(len(table.names)), 1)
        return replace(table.reordered(order), names=(*rules.names, INDEX_NAME), open_ended=True)
    return table
