"""One reading of the sources: their pieces, joined with attachments and fitted to the schema."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, Note, UsageError, quote, quote_some
from h5pack.formats.rules import Rules
from h5pack.ingest.fields.columns import Selector
from h5pack.ingest.fields.stack import cast_fields, chosen_types, reshape_fields
from h5pack.ingest.fitting import Fitter
from h5pack.ingest.flow import Flow
from h5pack.ingest.joins.attach import Attachment
from h5pack.ingest.pieces import Piece, Position
from h5pack.ingest.plan import Plan
from h5pack.ingest.tables import Outgrown
from h5pack.parallel import Workers
from h5pack.schema import Schema
from h5pack.storage.ledger import Entry


class Restart(Exception):
    """A late value needs wider types. The store must be as if it had come first, so all is read again."""

    def __init__(self, plan: Plan, schema: Schema | None) -> None:
        self.plan = plan
        self.schema = schema


class Feed:
    """``first``, ``position`` and ``rows_read`` say where a resumed conversion goes on."""

    def __init__(
        self,
        plan: Plan,
        workers: Workers,
        schema: Schema | None,
        first: int = 0,
        position: Position | None = None,
        rows_read: int = 0,
    ) -> None:
        self._plan = plan
        self._flow = Flow(plan, workers, first, position)
        self._attachments = [Attachment(name, each, workers) for name, each in plan.attachments.items()]
        self._fitter = Fitter(schema, frozen=plan.frozen, skip_bad_rows=plan.reading.skip_bad_rows)
        self._rows_read = rows_read
        self._seen: Rules | None = None
        self._outgrown = False
        self._checked_names = False
        self._files = first
        self._file_ends = np.concatenate([[0], np.cumsum(np.maximum(plan.listing.sizes, 0))])
        self._partial_bytes = position.raw_bytes if position else 0

    @property
    def schema(self) -> Schema | None:
        return self._fitter.schema

    @property
    def rules(self) -> Rules | None:
        """The rules, with all that has been seen."""
        return self._seen or self._flow.assembler.tables.rules

    @property
    def done_bytes(self) -> int:
        return int(self._file_ends[self._files]) + self._partial_bytes

    @property
    def attached_entries(self) -> list[Entry]:
        return [entry for attachment in self._attachments for entry in attachment.entries]

    def pieces(self) -> Generator[Piece]:
        """Pieces that are ready to write, or that hold an error. Raises `Restart`."""
        flow = (piece for piece in self._flow)
        try:
            for attachment in self._attachments:
                attachment.skip(self._rows_read)
            for piece in flow:
                self._prepare(piece)
                if self._outgrown or self._fitter.widened:
                    raise self._survey(flow)
                yield piece
                del piece
            for attachment in self._attachments:
                attachment.finish()
        finally:
            flow.close()
            for attachment in self._attachments:
                attachment.close()

    def _survey(self, flow: Generator[Piece]) -> Restart:
        """Read as much again for more such values. Many of them then cost a few restarts, not one each."""
        enough = 2 * self.done_bytes
        for piece in flow:
            self._prepare(piece)
            if self.done_bytes >= enough or (piece.error and self._plan.options.on_error == "stop"):
                break
        return Restart(replace(self._plan, rules=self.rules), None if self._outgrown else self.schema)

    def _prepare(self, piece: Piece) -> None:
        self._files += piece.files
        self._partial_bytes = piece.position.raw_bytes if piece.position else 0
        used = self._flow.assembler.tables.rules
        if piece.rules is not None and used is not None and not used.frozen:
            self._seen = (self._seen or used).joined(piece.rules)
            self._outgrown |= used.outgrown_by(piece.rules)
        if self._outgrown or piece.error is not None:
            return
        try:
            if self._attachments:
                self._attach(piece)
            if piece.rows:
                self._check_names(piece)
                self._fitter.fit(piece)
        except DataError as error:
            piece.error = error

    def _attach(self, piece: Piece) -> None:
        # A stacked file is one row whatever lines it lost. Otherwise a skipped row takes its partner along.
        rows, kept = piece.rows, None
        if piece.skipped and not (self._plan.recipe.stacks or self._plan.transform):
            rows += len(piece.skipped)
            own = piece.segments.origins(np.arange(piece.rows))[:, 1].tolist()
            kept = np.searchsorted(sorted([*own, *(error.row or 0 for error in piece.skipped)]), own)
        piece.rows_read = rows
        for attachment in self._attachments if rows else ():
            if attachment.name in piece.block:
                raise UsageError(f"--attach {attachment.name}: the sources have a field of that name already")
            try:
                added = attachment.take(rows)
            except Outgrown as outgrown:
                wider = replace(self._plan.attachments[attachment.name], rules=outgrown.rules)
                attachments = {**self._plan.attachments, attachment.name: wider}
                raise Restart(replace(self._plan, attachments=attachments), None) from None
            except DataError as error:
                raise error if error.path else piece.locate(error) from None
            if not piece.rows:
                continue
            if kept is not None:
                added.block = {name: values[kept] for name, values in added.block.items()}
            piece.block.update(added.block)
            piece.headings = {**piece.headings, **added.headings}
        if piece.rows:
            plan, names = self._plan, list(self._plan.attachments)
            cast_fields(piece, plan.recipe, skip_bad_rows=plan.reading.skip_bad_rows, only=names)
            reshape_fields(piece, plan.recipe, only=names)

    def _check_names(self, piece: Piece) -> None:
        """With the first rows it is known which fields there are, and so whether flags name others."""
        if self._checked_names:
            return
        self._checked_names = True
        plan, schema = self._plan, self._fitter.schema
        if plan.model is not None:
            self._check_types(piece)
            absent = [field.name for field in schema or () if field.name not in piece.block]
            if (
                schema
                and absent
                and len(absent) < len(schema)
                and plan.options.like
                and not plan.options.append
            ):
                self._fitter.schema = tuple(field for field in schema if field.name in piece.block)
                piece.notes = [*piece.notes, Note("absent", f"these sources have no {quote_some(absent)}")]
            return
        fields = Selector(list(piece.block))
        columns = Selector(
            [*(self.rules.names if self.rules else ()), *(spec for _, spec in plan.recipe.field)]
        )
        wanted = [("--shape", name, False) for name in plan.recipe.shapes]
        wanted += [
            ("--dtype", item, True) for spec, _ in plan.recipe.targets if spec for item in columns.items(spec)
        ]
        for flag, name, or_column in wanted:
            if name not in fields and not (or_column and (fields.find(name) or columns.find(name))):
                raise UsageError(
                    f"{flag}: there is no {quote(name)}; the fields are {quote_some(piece.block, 12)}"
                )

    def _check_types(self, piece: Piece) -> None:
        """Values that were rounded for one type must not be stored as another."""
        kept = {field.name: field for field in self._fitter.schema or ()}
        for field, chosen in chosen_types(piece, self._plan.options.recipe):
            own = kept.get(field.name, field)
            if not isinstance(chosen, str) and field.dtype == chosen != own.dtype:
                raise UsageError(
                    f"--dtype asks for {chosen}, but the store's {quote(own.name)} is {own.describe()}, "
                    "which --append and --like keep; leave --dtype out"
                )
