"""From a table's columns to fields: ``--field``, ``--drop`` and the defaults."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from h5pack.bfloat16 import BFLOAT16, is_bfloat16, type_name, unmarked
from h5pack.casting import cast_values
from h5pack.errors import DataError, UsageError, quote, quote_some
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import Table
from h5pack.ingest.fields.selector import Selector, declared_columns
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Heading
from h5pack.schema import Array, Block, Coded, Field, Ragged, Text, Values, field_names

_NOT_NUMBERS = Trait.TEXT | Trait.TIME | Trait.NESTED
_NUMBER_TRAITS = Trait.BOOL | Trait.INT | Trait.FLOAT | Trait.GAP


@dataclass(frozen=True, eq=False)
class _PlannedField:
    """A field, and the positions of the columns that make it."""

    name: str
    positions: Array
    heading: Heading
    #: Its columns lie side by side in a 2-D array, even if there is only one.
    wide: bool = False


class FieldChoice:
    """The fields that tables with these columns give. ``rules`` is None for a dict or a bare array."""

    def __init__(self, recipe: Recipe, table: Table, rules: Rules | None, *, lenient: bool) -> None:
        self._recipe = recipe
        self._rules = rules
        self._names = table.names
        self._declared = declared_columns(recipe, table.names)
        self._exported = rules.exported if rules else {}
        self._planned = self._plan(table, lenient)
        self._headings = {planned.name: planned.heading for planned in self._planned}

    def _plan(self, table: Table, lenient: bool) -> list[_PlannedField]:
        selector = Selector(self._names)
        free = np.ones(len(self._names), bool)
        for spec in self._recipe.drop:
            free[selector.select(spec)] = False
        kept = free.copy()

        fields, pool_name = [], "data"
        for name, spec in self._recipe.field:
            if spec == "data" and self._rules is not None and spec not in selector:
                pool_name = name
                continue
            positions = np.array(selector.select(spec, None if lenient else f"--field {name}"), np.int64)
            positions = positions[kept[positions]]
            free[positions] = False
            if len(positions):
                fields.append(self._plan_field(table, name, positions, wide=len(positions) > 1))
            elif not lenient:
                raise UsageError(f"--field {name}: all of its columns are dropped")

        for name, pooled in self._pools(np.flatnonzero(free & self._poolable(table)), pool_name).items():
            if any(planned.name == name for planned in fields):
                raise UsageError(
                    f"the columns {quote_some(self._names[n] for n in pooled)} are left over for "
                    f"{name!r}, which --field has taken; give them a --field, or --drop them"
                )
            fields.append(self._plan_field(table, name, pooled, wide=True))
            free[pooled] = False

        single = np.flatnonzero(free).tolist()
        originals = self._rules.originals if self._rules else table.originals
        if self._recipe.names:  # the header that they replace serves only to match shards
            originals = {}
        originals = originals | {name: each.name for name, each in self._exported.items()}
        wanted = {name: each.field for name, each in self._exported.items() if each.column is None}
        columns = [self._names[n] for n in single]
        names = field_names(
            (wanted.get(name, name) for name in columns), [planned.name for planned in fields]
        )
        for name, column, position in zip(names, columns, single, strict=True):
            original = originals.get(column, column)
            fields.append(
                self._plan_field(
                    table, name, np.array([position]), False, None if original == name else original
                )
            )
        if not fields:
            raise UsageError("--drop leaves no column")
        first = pool_name if self._rules and not self._exported else None
        return sorted(fields, key=lambda planned: (planned.name != first, planned.positions[0]))

    def _pools(self, positions: Array, pool_name: str) -> dict[str, Array]:
        """The fields that these columns share: ``data``, or those that they were exported from."""
        if not self._exported:
            return {pool_name: positions} if len(positions) else {}
        pools: dict[str, list[int]] = {}
        for position in positions.tolist():
            exported = self._exported.get(self._names[position])
            name = exported.field if exported and exported.field != "data" else pool_name
            pools.setdefault(field_names([name])[0], []).append(position)
        return {name: np.array(own, np.int64) for name, own in pools.items()}

    def _poolable(self, table: Table) -> Array:
        """The columns that belong in ``data``: numbers that it holds exactly, with no type of their own."""
        if self._rules is None:
            return np.zeros(len(self._names), bool)
        traits = self._rules.traits
        poolable: Array = traits & (_NOT_NUMBERS | Trait.INDEX) == 0
        # Cells such as 1,234 are held as text while the decimal mark is unknown, but lack the trait TEXT.
        poolable[[n for n, values in table.others.items() if isinstance(values, Text)]] = False
        big = traits & Trait.BIG != 0
        if big.any():
            dtypes = {
                np.asarray(table.column(n)).dtype
                for n in np.flatnonzero(poolable).tolist()
                if n not in self._declared
            }
            floats = (traits[poolable] & (Trait.FLOAT | Trait.GAP)).any() or np.result_type(
                bool, *dtypes
            ).kind in "fc"
            if floats or self._rules.dialect is not None:
                poolable &= ~big
        for position, name in enumerate(self._names if self._exported else ()):
            if exported := self._exported.get(name):
                apart = traits[position] & (_NOT_NUMBERS | Trait.INDEX)
                poolable[position] = exported.column is not None and not apart
        usual = self._recipe.default_target or np.dtype(np.float64)
        for position, target in self._declared.items():
            poolable[position] = type_name(target) == type_name(usual) and not traits[position] & Trait.INDEX
        return poolable

    def _plan_field(
        self, table: Table, name: str, positions: Array, wide: bool, original: str | None = None
    ) -> _PlannedField:
        first = int(positions[0])
        targets = {self._declared.get(n) for n in positions.tolist()} if self._declared else {None}
        target = targets.pop() if len(targets) == 1 else None
        if not wide:
            columns, exported = table.labels.get(self._names[first]), self._exported.get(self._names[first])
            columns = tuple(exported.columns) if exported and exported.columns else columns
            loose = self._rules is not None and not (exported and exported.ragged)
            attrs = (
                exported.attrs
                if exported and exported.column is None
                else table.attrs.get(self._names[first])
            )
            return _PlannedField(
                name, positions, Heading(columns, original, target, loose, attrs=attrs or {})
            )
        everything = np.array_equal(positions, np.arange(len(self._names)))
        columns = self._names if everything else tuple(self._names[n] for n in positions.tolist())
        units = [table.attrs.get(column, {}).get("units") for column in columns] if table.attrs else []
        attrs = {"units": units} if any(units) else {}
        if self._exported:
            columns = tuple(self._exported[each].name if each in self._exported else each for each in columns)
        return _PlannedField(name, positions, Heading(columns, original, target, attrs=attrs), wide=True)

    def headings(self, table: Table) -> dict[str, Heading]:
        """The heading of each field, with the columns that are integers in this table."""
        if table.traits is None:
            return self._headings
        integers = (table.traits & (Trait.INT | Trait.FLOAT) == Trait.INT) | (table.traits & Trait.WHOLE != 0)
        integers[list(self._declared)] = False
        return self._headings | {
            planned.name: replace(planned.heading, integers=integers[planned.positions])
            for planned in self._planned
            if planned.wide or self._recipe.stacks
        }

    def __call__(self, table: Table, traits: Array | None) -> Block:
        """The table's fields. ``traits`` are those of the rules, joined with the table's own."""
        block: Block = {}
        for planned in self._planned:
            if traits is not None and planned.wide:
                block[planned.name] = self._gather(table, planned, traits)
            elif len(planned.positions) == 1:
                block[planned.name] = self._column(table, int(planned.positions[0]), traits)
            else:
                columns = [table.column(n) for n in planned.positions.tolist()]
                block[planned.name] = _side_by_side(
                    columns, planned, [self._names[n] for n in planned.positions]
                )
        return block

    def _column(self, table: Table, position: int, traits: Array | None) -> Values:
        """One column in its own type. A column that is empty here takes the kind that it has elsewhere."""
        values = table.column(position)
        if traits is None or table.traits is None or not isinstance(values, np.ndarray):
            return values
        if (
            not table.traits[position] & ~np.uint32(Trait.GAP | Trait.INDEX)
            and traits[position] & _NOT_NUMBERS
        ):
            return _blanks(len(values), int(traits[position]))
        target = self._declared.get(position)
        wants_floats = isinstance(target, np.dtype) and target.kind in "fc"
        return values if wants_floats else in_own_type(values, traits[position])

    def _gather(self, table: Table, planned: _PlannedField, traits: Array) -> Array:
        if table.grid is not None and np.array_equal(table.grid_columns, planned.positions):
            return table.grid
        slots = np.searchsorted(table.grid_columns, planned.positions)
        in_grid = np.append(table.grid_columns, -1)[slots] == planned.positions
        if table.grid is not None and in_grid.all():
            if slots[-1] - slots[0] == len(slots) - 1 and (np.diff(slots) == 1).all():
                return table.grid[:, slots[0] : slots[-1] + 1]
            return table.grid.take(slots, axis=1)
        # Beside a large integer, whole numbers from text must be integers too, or float64 would win.
        whole = (traits[planned.positions] & Trait.BIG).any()
        columns = [
            self._column(table, n, traits) if whole else table.column(n) for n in planned.positions.tolist()
        ]
        return _side_by_side(columns, planned, [self._names[n] for n in planned.positions])


def in_own_type(values: Array, traits: int) -> Array:
    """A column that was parsed as float64, as integers or booleans if its traits show nothing else."""
    seen = traits & _NUMBER_TRAITS
    if values.dtype == np.float64 and seen in (Trait.INT, Trait.BOOL):
        return values.astype(np.int64 if seen == Trait.INT else bool)
    return values


def _side_by_side(columns: list[Any], planned: _PlannedField, names: list[str]) -> Array:
    """Columns, or 2-D arrays, as one 2-D array of a type that holds them all exactly."""
    for name, values in zip(names, columns, strict=True):
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biufc" or values.ndim > 2:
            raise DataError(
                f"it holds {Field.of(name, values).describe()}, so it cannot be one of the number columns of "
                f"{quote(planned.name)}; --drop it, or give it a --field or --dtype of its own",
                column=name,
            )
    dtype = unmarked(np.result_type(*{values.dtype for values in columns}))
    rounding = isinstance(planned.heading.target, np.dtype)
    remedy = f"give it a --field of its own, or let it round with --dtype {planned.name}=float64"
    cast = [
        cast_values(values, Field(name, "array", dtype), rounding=rounding, remedy=remedy)
        for name, values in zip(names, columns, strict=True)
    ]
    joined = np.column_stack([np.asarray(values) for values in cast])
    return joined.view(BFLOAT16) if all(is_bfloat16(values.dtype) for values in columns) else joined


def _blanks(rows: int, traits: int) -> Values:
    """A column that is all missing here, in the kind that it has elsewhere."""
    if traits & Trait.CODED:
        return Coded(np.full(rows, -1), ())
    if traits & Trait.TEXT:
        return Text(np.empty(0, np.uint8), np.zeros(rows + 1, np.int64))
    if traits & Trait.TIME:
        return np.full(rows, "NaT", "timedelta64[D]" if traits & Trait.DURATION else "datetime64[D]")
    return Ragged(np.empty(0, bool), np.zeros(rows + 1, np.int64))
