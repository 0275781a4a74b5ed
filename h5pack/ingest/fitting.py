"""Making every piece's fields agree with one schema, which widens where that is still possible."""

from __future__ import annotations

from h5pack.casting import CastError, as_rectangle, conform, widen
from h5pack.errors import DataError, describe_difference, quote
from h5pack.ingest.pieces import Piece
from h5pack.schema import Field, Ragged, Schema

_FROZEN_REMEDY = (
    "the type was fixed before this value came (by a pipe's first rows, or by the store); "
    "name a type that holds it with --dtype when the store is made"
)
_WIDENED_REMEDY = "other shards need that type; --dtype names one to round to"


class Fitter:
    def __init__(self, schema: Schema | None, *, frozen: bool, skip_bad_rows: bool) -> None:
        self.schema = schema
        #: The schema has widened, so the rows that were written before must be written again.
        self.widened = False
        self._frozen = frozen
        self._skip_bad_rows = skip_bad_rows

    def fit(self, piece: Piece) -> None:
        """Put the piece's fields in the schema's order and types."""
        self._square(piece)
        if self.schema is None:
            self.schema = tuple(piece.describe(name) for name in piece.block)
        names = [field.name for field in self.schema]
        try:
            if piece.block.keys() != set(names):
                raise DataError(_other_fields(names, list(piece.block)))
            wider = tuple(_widen(field, piece.describe(field.name)) for field in self.schema)
            if not self._frozen and any(
                new is not old and new != old for new, old in zip(wider, self.schema, strict=True)
            ):
                self.schema, self.widened = wider, True
            self._conform(piece, self.schema)
        except DataError as error:
            raise piece.locate(error) from None
        piece.block = {name: piece.block[name] for name in names}

    def _conform(self, piece: Piece, schema: Schema) -> None:
        remedy = _FROZEN_REMEDY if self._frozen else _WIDENED_REMEDY
        for field in schema:
            try:
                piece.block[field.name] = conform(piece.block[field.name], field, remedy=remedy)
            except CastError as error:
                if not self._skip_bad_rows:
                    raise
                piece.skip(error)
                piece.block[field.name] = conform(piece.block[field.name], field, remedy=remedy)

    def _square(self, piece: Piece) -> None:
        """List cells of one length make a plain array, for as long as all others have had that length."""
        for name, heading in piece.headings.items():
            values = piece.block.get(name)
            if heading.loose and isinstance(values, Ragged) and (array := as_rectangle(values)) is not None:
                known = [field for field in self.schema or () if field.name == name]
                if not known or (known[0].kind != "ragged" and known[0].shape == array.shape[1:]):
                    piece.block[name] = array


def _widen(field: Field, other: Field) -> Field:
    if field.columns and other.columns and len(field.columns) != len(other.columns):
        ours, theirs = set(field.columns), set(other.columns)
        missing = [name for name in field.columns if name not in theirs]
        fault = describe_difference(missing, [name for name in other.columns if name not in ours])
        remedy = "mend the file" if missing else "--drop leaves columns out"
        raise DataError(f"the columns of {quote(field.name)} differ from those before: it {fault}; {remedy}")
    return widen(field, other)


def _other_fields(wanted: list[str], found: list[str]) -> str:
    missing = [name for name in wanted if name not in found]
    extra = [name for name in found if name not in wanted]
    fault = describe_difference(missing, extra)
    return f"its fields differ from those before: it {fault}; --drop or --field can make them agree"
