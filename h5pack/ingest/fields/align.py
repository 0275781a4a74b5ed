"""Checking that every table has the same columns and rules, and choosing its fields."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import Table
from h5pack.ingest.fields.choose import FieldChoice
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Rows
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
    ``--drop`` may always name the ``folder_keys``, which become fields later. With ``apart``, each
    column is a field of its own.
    """

    def __init__(
        self,
        recipe: Recipe,
        rules: Rules | None,
        adopt: Callable[[Rules], Rules],
        *,
        lenient: bool,
        folder_keys: Collection[str] = (),
        apart: bool = False,
    ) -> None:
        self.rules = rules
        self.settled = rules is not None
        self._recipe = recipe
        self._adopt = adopt
        self._lenient = lenient
        self._folder_keys = folder_keys
        self._apart = apart
        self._choices: dict[object, FieldChoice] = {}

    def choose_fields(self, tables: list[Table], path: str) -> tuple[list[Rows], Rules | None]:
        """The rows of each table of one file, and wider rules if they show anything new."""
        aligned = [self._align(table) for table in tables]
        rules = wider = self.rules
        for table in aligned:
            if wider is not None and table.rows and table.traits is not None:
                known = table.names is wider.names and not (table.traits & ~wider.traits).any()
                wider = wider if known else wider.joined(Rules(table.names, table.traits))
        if wider is not rules and wider and rules and not wider.frozen and rules.outgrown_by(wider):
            raise Outgrown(wider)
        parts, lines, done = [], 0, 0
        for table in aligned:
            rows = _placed_rows(table, path)
            try:
                if table.rows:
                    choice = self._choice(table)
                    traits = None if table.traits is None else wider.traits if wider else table.traits
                    rows = replace(rows, block=choice(table, traits), headings=choice.headings)
            except DataError as error:
                raise rows.locate(error).within(path, lines=lines, rows=done) from None
            parts.append(rows.after(lines, done) if lines or done or rows.skipped else rows)
            lines, done = lines + table.lines, done + table.numbered_rows
        return parts, None if wider is rules else wider

    def _align(self, table: Table) -> Table:
        """The table with the rules' columns, in their order."""
        if not table.rows:
            return table
        table = self._with_columns(table)
        if not self.settled:
            self.settled = True
            if table.traits is not None:
                self.rules = self._adopt(Rules(table.names, table.traits, table.originals))
        if self.rules is None or table.traits is None:
            return table
        if table.open_ended and not self.rules.frozen and len(table.names) > len(self.rules.names):
            return table
        order = self.rules.match(table.names)
        if order is None:
            return table if table.names is self.rules.names else replace(table, names=self.rules.names)
        slots = np.argsort(order[table.grid_columns])
        return replace(
            table,
            names=self.rules.names,
            traits=table.traits[np.argsort(order)],
            others={int(order[position]): values for position, values in table.others.items()},
            grid=None if table.grid is None else table.grid[:, slots],
            grid_columns=order[table.grid_columns][slots],
        )

    def _with_columns(self, table: Table) -> Table:
        """A bare 2-D array is a table of c0, c1, ... (or of its own labels) when flags pick columns of it."""
        recipe = self._recipe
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

    def _choice(self, table: Table) -> FieldChoice:
        rules = self.rules
        key: object = None
        if table.traits is None:
            rules, key = None, (table.names, tuple(table.labels.items()), repr(table.attrs))
        elif rules is None:  # a table among arrays, which must give the same fields by itself
            rules, key = (
                Rules(table.names, table.traits, table.originals),
                (table.names, table.traits.tobytes()),
            )
        choice = self._choices.get(key)
        if choice is None:
            drop = [
                spec for spec in self._recipe.drop if spec not in self._folder_keys or spec in table.names
            ]
            recipe = replace(self._recipe, drop=tuple(drop))
            if rules and self._apart:
                rules = rules.with_traits(np.array(Trait.INDEX, np.uint32))
            choice = FieldChoice(recipe, table, rules, lenient=self._lenient or bool(self._choices))
            if len(self._choices) < _MAX_CHOICES:
                self._choices[key] = choice
        return choice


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
