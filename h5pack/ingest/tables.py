"""Holding every shard's table to the same rules, and arranging it into a piece."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np

from h5pack.errors import DataError
from h5pack.files.source import Source
from h5pack.formats.columns import wants_index
from h5pack.formats.csv.reader import parse_joined
from h5pack.formats.registry import SUFFIXES
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import BLOCK_BYTES, Table
from h5pack.ingest.fields.choose import Arrangement
from h5pack.ingest.pieces import Piece, Position
from h5pack.ingest.plan import Plan
from h5pack.schema import Array
from h5pack.storage.ledger import Segments

_MAX_ARRANGEMENTS = 16


class Outgrown(Exception):
    """A table needs wider rules, under which everything must be read again."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules


class TableReader:
    """Until `settled`, the first table with rows gives the rules, so one thread at a time may use it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.rules = plan.rules
        self.settled = plan.rules is not None
        self._arrangements: dict[object, Arrangement] = {}

    def rules_for(self, format: str) -> Rules | None:
        """The rules that a reader is given. Records may lack the model's keys, and frames its row labels."""
        plan, model = self._plan, self._plan.model_rules
        if self.rules or format == "csv":
            return self.rules
        if model is None or plan.options.append or not plan.options.like:
            return model
        # Under --like, a column that the first table lacks is left out, and not filled with gaps.
        # A JSON key may yet come, so it is left out only if its field cannot hold a gap.
        assert plan.model is not None and plan.model.manifest is not None
        whole = [
            plan.recipe.column_of(field)
            for field in plan.model.manifest.schema
            if field.kind == "array" and field.dtype.kind in "biu" and not field.shape
        ]
        return model.without(whole) if format == "jsonl" else model if wants_index(model) else None

    def arrange(self, tables: list[Table], path: str, position: Position) -> list[Piece]:
        """A piece for each table of one file, with lines and rows that count from ``position``."""
        aligned = [self._align(table) for table in tables]
        wider = self.rules
        for table in aligned:
            if wider is not None and table.rows and table.traits is not None:
                known = table.names is wider.names and not (table.traits & ~wider.traits).any()
                wider = wider if known else wider.joined(Rules(table.names, table.traits))
        if (
            wider is not self.rules
            and wider
            and self.rules
            and not wider.frozen
            and self.rules.outgrown_by(wider)
        ):
            raise Outgrown(wider)

        pieces = []
        for table in aligned:
            piece = _bare_piece(table, path)
            piece.rules = None if wider is self.rules else wider
            try:
                if table.rows:
                    arrangement = self._arrangement(table)
                    traits = None if table.traits is None else wider.traits if wider else table.traits
                    piece.block, piece.headings = arrangement(table, traits), arrangement.headings
            except DataError as error:
                raise piece.locate(error).within(path, lines=position.lines, rows=position.rows) from None
            piece.place(path, position)
            pieces.append(piece)
        return pieces

    def _align(self, table: Table) -> Table:
        """The table with the rules' columns, in their order."""
        if not table.rows:
            return table
        table = self._with_columns(table)
        if not self.settled:
            self.settled = True
            if table.traits is not None:
                self.rules = self._plan.adopt(Rules(table.names, table.traits, table.originals))
        if self.rules is None or table.traits is None:
            return table
        if table.open_ended and not self.rules.frozen and len(table.names) > len(self.rules.names):
            return table
        order = self.rules.match(table.names)
        if order is None:
            table.names = self.rules.names
            return table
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
        recipe = self._plan.recipe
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

    def _arrangement(self, table: Table) -> Arrangement:
        rules = self.rules
        key: object = None
        if table.traits is None:
            rules, key = None, (table.names, tuple(table.labels.items()))
        elif rules is None:  # a table among arrays, which must give the same fields by itself
            rules, key = (
                Rules(table.names, table.traits, table.originals),
                (table.names, table.traits.tobytes()),
            )
        arrangement = self._arrangements.get(key)
        if arrangement is None:
            lenient = self._plan.model is not None or bool(self._arrangements)
            arrangement = Arrangement(self._plan.recipe, table, rules, lenient=lenient)
            if len(self._arrangements) < _MAX_ARRANGEMENTS:
                self._arrangements[key] = arrangement
        return arrangement

    def parse_joined(self, sources: list[Source]) -> tuple[Table, Array] | None:
        """Small text files as one table, with the rows of each. The sources keep the bytes that were read."""
        options, rules = self._plan.reading, self.rules
        if len(sources) < 2 or rules is None or rules.dialect is None or options.format not in (None, "csv"):
            return None
        if rules.frozen and self._plan.options.on_error == "skip-file":
            return None  # the writer may refuse a value, and must then know which file to skip
        if not all(map(_may_be_small_text, sources)):
            return None
        try:
            for source in sources:
                source.data = source.read_bytes()
            parsed = parse_joined([source.read_bytes() for source in sources], options, rules)
        except DataError:
            return None
        return parsed if parsed is not None and parsed[1].all() else None

    @staticmethod
    def split(table: Table, counts: Array) -> list[Table]:
        """A joined table as one table for each file."""
        return [
            replace(
                table,
                rows=stop - start,
                grid=None if table.grid is None else table.grid[start:stop],
                others={position: values[start:stop] for position, values in table.others.items()},
                lines=0,
                line_numbers=None,
            )
            for start, stop in pairwise([0, *np.cumsum(counts).tolist()])
        ]


def _may_be_small_text(source: Source) -> bool:
    is_text = source.path.endswith(".csv") or SUFFIXES.get(source.suffix, "csv") == "csv"
    return is_text and 0 < source.size <= BLOCK_BYTES


def _bare_piece(table: Table, path: str) -> Piece:
    piece = Piece(paths=[path], member=table.member, lines=table.lines, holds_gil=table.holds_gil)
    piece.skipped, piece.notes = table.skipped, table.notes
    if table.line_numbers is not None:
        piece.line_numbers = table.line_numbers
    elif table.lines:
        piece.line_numbers = range(1, table.rows + 1)
    if table.skipped and table.rows:
        kept = np.delete(
            np.arange(table.rows + len(table.skipped)), [error.row or 0 for error in table.skipped]
        )
        piece.segments = Segments.of_origins(np.column_stack([kept * 0, kept]))
    return piece
