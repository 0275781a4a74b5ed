"""Checking that every table has the same columns and rules, and choosing its fields."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, UsageError, quote, quote_some
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import Table
from h5pack.ingest.fields.choose import FieldChoice
from h5pack.ingest.fields.selector import Selector, is_key
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import UNSTORED, Rows
from h5pack.schema import Array, Values
from h5pack.storage.ledger import Segments

_MAX_CHOICES = 16


class Outgrown(Exception):
    """A table needs wider rules, under which everything must be read again."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules


class Aligner:
    """Puts each table's columns in the order of the rules, and makes fields of them.

    Without ``rules``, the first table with rows suggests them, and ``adopt`` may adjust them. Until then it
    is not `settled`, and only one thread may use it. With ``lenient``, flags may name absent columns.
    ``--drop`` may always name the columns that are ``elsewhere``: in other shards, or the keys of folders.
    With ``apart``, each column is a field of its own. ``options`` say which columns a table may lack.
    """

    def __init__(
        self,
        recipe: Recipe,
        rules: Rules | None,
        adopt: Callable[[Rules], Rules],
        *,
        lenient: bool,
        options: ReadOptions | None = None,
        elsewhere: Collection[str] = (),
        apart: bool = False,
    ) -> None:
        self.rules = rules
        self.settled = rules is not None
        self._recipe = recipe
        self._adopt = adopt
        self._lenient = lenient
        self._options = options
        self._elsewhere = elsewhere
        self._apart = apart
        self._choices: dict[object, FieldChoice] = {}

    def choose_fields(self, tables: list[Table], path: str) -> tuple[list[Rows], Rules | None]:
        """The rows of each table of one file, and wider rules if they show anything new."""
        aligned = [self._align(table) for table in tables]
        rules = wider = self.rules
        for table in aligned:
            if wider is not None and table.rows and table.traits is not None:
                known = table.names is wider.names and not (table.traits & ~wider.traits).any()
                wider = wider if known else wider.joined(table.rules)
        if wider is not rules and wider and rules and not wider.frozen and rules.outgrown_by(wider):
            raise Outgrown(wider)
        parts, lines, done = [], 0, 0
        for table in aligned:
            rows = _placed_rows(table, path)
            try:
                if table.rows:
                    choice = self._choice(table)
                    traits = None if table.traits is None else wider.traits if wider else table.traits
                    rows = replace(rows, block=choice(table, traits), headings=choice.headings(table))
                    if self._recipe.key_column is not None:
                        rows = rows.with_fields({UNSTORED: self._keys(table)})
            except DataError as error:
                raise rows.locate(error).within(path, lines=lines, rows=done) from None
            parts.append(rows.after(lines, done) if lines or done or rows.skipped else rows)
            lines, done = lines + table.lines, done + table.numbered_rows
        return parts, None if wider is rules else wider

    def _keys(self, table: Table) -> Values:
        """The column of ``--on``, before any type is given to it."""
        name = str(self._recipe.on)
        alike = (n for n, other in enumerate(table.names) if is_key(other, self._recipe))
        position = table.names.index(name) if name in table.names else next(alike, None)
        if position is None:
            raise UsageError(
                f"--on: the sources have no {quote(name)}; they have {quote_some(table.names, 12)}"
            )
        return table.column(position)

    def _align(self, table: Table) -> Table:
        """The table with the rules' columns, in their order."""
        if not table.rows:
            return table
        table = with_columns(table, self._recipe)
        if not self.settled:
            self.settled = True
            if table.traits is not None:
                self.rules = self._adopt(table.rules)
        if self.rules is None or table.traits is None:
            return table
        if table.open_ended and not self.rules.frozen and len(table.names) > len(self.rules.names):
            return table
        order = self.rules.match(table.names, self._options)
        if order is None:
            return table if table.names is self.rules.names else replace(table, names=self.rules.names)
        names, recipe = self.rules.names, self._recipe
        dropped = self._options.dropped(table.names) if self._options else set()
        if self._options and dropped:
            ours = self._options.dropped(names)
            if stray := [table.names[n] for n in sorted(dropped) if order[n] >= 0 and order[n] not in ours]:
                problem = f"its columns are in another order, so a range of --drop takes {quote_some(stray)}"
                raise DataError(f"{problem}; name the columns one by one")
        new = [n for n in np.flatnonzero(order < 0).tolist() if n not in dropped]
        order[new] = np.arange(len(new)) + len(names)
        names = (*names, *(table.names[n] for n in new)) if new else names
        return _arranged(table, names, order, Trait.GAP if recipe.pad_columns else 0)

    def _choice(self, table: Table) -> FieldChoice:
        rules = self.rules
        key: object = None
        if table.traits is None:
            rules, key = None, (table.names, tuple(table.labels.items()), repr(table.attrs))
        elif rules is None:  # a table among arrays, which must give the same fields by itself
            rules, key = table.rules, (table.names, table.traits.tobytes())
        choice = self._choices.get(key)
        if choice is None:
            lenient = self._lenient or bool(self._choices)
            for spec in () if lenient else self._recipe.drop:
                Selector([*dict.fromkeys((*table.names, *self._elsewhere))]).select(spec, "--drop")
            if rules and self._apart:
                rules = rules.with_traits(np.array(Trait.INDEX, np.uint32))
            choice = FieldChoice(self._recipe, table, rules, lenient=lenient)
            if len(self._choices) < _MAX_CHOICES:
                self._choices[key] = choice
        return choice


def with_columns(table: Table, recipe: Recipe) -> Table:
    """Turn a bare 2-D array into a table of c0, c1, ... (or of its labels), if flags pick columns of it."""
    specs = {*recipe.drop, *(spec for _, spec in recipe.field)} - {"data"}
    if not specs or table.traits is not None or table.names != ("data",) or table.one_row:
        return table
    grid = table.column(0)
    if not isinstance(grid, np.ndarray) or grid.ndim != 2 or grid.dtype.kind not in "biufc":
        return table
    width = grid.shape[1]
    names = table.labels.get("data") or tuple(f"c{n}" for n in range(width))
    traits = np.full(width, Trait.FLOAT if grid.dtype.kind in "fc" else Trait.INT, np.uint32)
    return replace(table, names=names, others={}, grid=grid, grid_columns=np.arange(width), traits=traits)


def _arranged(table: Table, names: tuple[str, ...], order: Array, gap: int) -> Table:
    """The table with its column ``i`` at ``order[i]``, or left out if that is -1.

    The columns that it lacks are NaN, in the narrowest usual type, and have the trait ``gap``.
    """
    assert table.traits is not None
    traits = np.full(len(names), gap, np.uint32)
    traits[order[order >= 0]] = table.traits[order >= 0]
    blank = np.full(table.rows, np.nan, np.float32)
    others: dict[int, Values] = dict.fromkeys(np.setdiff1d(np.arange(len(names)), order).tolist(), blank)
    others |= {int(order[own]): values for own, values in table.others.items() if order[own] >= 0}
    places = order[table.grid_columns]
    slots = np.argsort(places)[(places < 0).sum() :]
    grid = None if table.grid is None else table.grid[:, slots]
    return replace(table, names=names, traits=traits, others=others, grid=grid, grid_columns=places[slots])


def _placed_rows(table: Table, path: str) -> Rows:
    """`Rows` with the line and row numbers of the table, and no fields yet."""
    lines = range(1, table.rows + 1) if table.lines and table.line_numbers is None else table.line_numbers
    rows = Rows(paths=[path], line_numbers=lines, skipped=tuple(table.skipped))
    if table.breaks is not None:
        rows = replace(rows, segments=Segments.of_breaks(table.breaks))
    if 0 < table.rows < table.numbered_rows:
        gaps = [*table.empty_rows, *(error.row or 0 for error in table.skipped)]
        kept = np.delete(np.arange(table.numbered_rows), gaps)
        return replace(rows, segments=rows.segments.take(kept))
    return rows
