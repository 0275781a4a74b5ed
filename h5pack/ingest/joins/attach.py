"""``--attach``: a field from other files, row for row."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np

from h5pack.errors import DataError, quote_some
from h5pack.formats.rules import Trait
from h5pack.ingest.fields.stack import join_pieces
from h5pack.ingest.flow import Flow
from h5pack.ingest.pieces import Heading, Piece
from h5pack.ingest.plan import Plan
from h5pack.ingest.tables import Outgrown
from h5pack.parallel import Workers
from h5pack.schema import Values
from h5pack.storage.ledger import Entry, Role


class Attachment:
    """Hands out the rows of the attached files in whatever runs the main sources need."""

    def __init__(self, name: str, plan: Plan, workers: Workers) -> None:
        self.name = name
        self.entries: list[Entry] = []
        self._label = f"--attach {name}"
        self._flow = Flow(plan, workers)
        self._pieces: Generator[Piece] = (piece for piece in self._flow)
        self._held: Piece | None = None
        self._taken = 0

    def take(self, rows: int) -> Piece:
        parts = []
        while rows:
            piece = self._held or self._next()
            if piece is None:
                raise DataError(f"{self._label} has only {self._taken:,} rows, and the sources have more")
            values = piece.block[self.name]
            parts.append(Piece({self.name: values[:rows]}, piece.headings, paths=piece.paths))
            self._held = (
                Piece({self.name: values[rows:]}, piece.headings, paths=piece.paths)
                if len(values) > rows
                else None
            )
            self._taken += parts[-1].rows
            rows -= parts[-1].rows
        return Piece(join_pieces(parts), parts[0].headings)

    def skip(self, rows: int) -> None:
        while rows:
            rows -= self.take(min(rows, self._held.rows if self._held else 1)).rows

    def finish(self) -> None:
        left = self._held.rows if self._held else 0
        while (piece := self._next()) is not None:
            left += piece.rows
        if left:
            raise DataError(
                f"{self._label} has {self._taken + left:,} rows, but the sources have {self._taken:,}",
                path=self.entries[-1].path,
            )

    def close(self) -> None:
        self._pieces.close()

    def _next(self) -> Piece | None:
        for piece in self._pieces:
            rules = self._flow.assembler.tables.rules
            if piece.error is not None:
                raise piece.error
            if piece.rules and rules and not rules.frozen and rules.outgrown_by(piece.rules):
                raise Outgrown(piece.rules)
            self.entries += [
                each._replace(role=Role.ATTACHED) for each in piece.entries if each.role == Role.ROWS
            ]
            if piece.rows:
                values, heading = self._only_field(piece)
                return Piece({self.name: values}, {self.name: heading}, paths=piece.paths)
        return None

    def _only_field(self, piece: Piece) -> tuple[Values, Heading]:
        names = [name for name in piece.block if name != "index"] or ["index"]
        if self.name not in names and len(names) > 1:
            problem = f"{self._label} needs one field, or one of its name, but has {quote_some(names)}"
            raise piece.locate(DataError(problem))
        name = self.name if self.name in names else names[0]
        values, heading = piece.block[name], piece.headings.get(name, Heading())
        rules = piece.rules or self._flow.assembler.tables.rules
        if rules and heading.columns and len(heading.columns) == 1 and isinstance(values, np.ndarray):
            # A table of one column is that column, in its own type.
            seen = rules.traits[rules.find(heading.columns[0]) or 0] & (
                Trait.BOOL | Trait.INT | Trait.FLOAT | Trait.GAP
            )
            own = (
                {Trait.INT: np.int64, Trait.BOOL: np.bool_}.get(int(seen))
                if values.dtype == np.float64
                else None
            )
            return values[..., 0].astype(own or values.dtype), Heading()
        return values, Heading(heading.columns, loose=heading.loose)
