"""Making the fields of all rows agree with one schema, which widens where that is still possible."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from h5pack.axes import align
from h5pack.casting import CastError, as_rectangle, conform, widen
from h5pack.errors import DataError, describe_difference, quote
from h5pack.ingest.fields.cast import change_field
from h5pack.ingest.rows import Rows
from h5pack.schema import Field, Ragged, Schema
from h5pack.system import shell_word

_FROZEN_REMEDY = (
    "the type was fixed before this value came (by a pipe's first rows, or by the store); "
    "name a type that holds it with --dtype when the store is made"
)
_WIDENED_REMEDY = "other shards need that type; --dtype names one to round to"


class Fitter:
    """Fits rows to a ``schema``, or to that of the first rows, made as wide as ``floor`` where it can be.

    With ``episodes``, the rows are those that ``--rows-like`` has lined up.
    """

    def __init__(
        self, schema: Schema | None, floor: Schema = (), *, frozen: bool, skip: bool, episodes: bool = False
    ) -> None:
        self.schema = schema
        #: The schema has widened, so the rows that were written before must be written again.
        self.widened = False
        self._floor = {field.name: replace(field, attrs={}) for field in floor}
        #: The fields that the rows so far would give without the floor.
        self._own: dict[str, Field] = {}
        self._frozen = frozen
        self._skip_bad_rows = skip
        self._episodes = episodes

    def fit(self, rows: Rows) -> Rows:
        """The rows with the schema's fields, in its order and types."""
        rows = turn_like(lists_to_arrays(rows, self.schema or ()), self.schema or ())
        found = tuple(map(rows.describe, rows.block))
        if self.schema is None:
            self.schema = tuple(map(self._at_least_floor, found))
        if self._floor:
            self._drop_floor_if_it_hurts(rows, found)
        if found == self.schema:
            return rows
        names = [field.name for field in self.schema]
        try:
            if rows.block.keys() != set(names):
                raise DataError(_other_fields(names, list(rows.block)))
            for field in self.schema if self._episodes else ():
                _check_repeated(field, rows.describe(field.name))
            wider = tuple(_widen(field, rows) for field in self.schema)
            if not self._frozen and wider != self.schema:
                self.schema, self.widened = wider, True
            for field in self.schema:
                change = partial(
                    conform, field=field, remedy=_FROZEN_REMEDY if self._frozen else _WIDENED_REMEDY
                )
                rows = change_field(rows, field.name, change, skip_bad_rows=self._skip_bad_rows)
        except DataError as error:
            raise rows.locate(error) from None
        return replace(rows, block={name: rows.block[name] for name in names})

    def _at_least_floor(self, field: Field) -> Field:
        with suppress(DataError):
            return widen(field, self._floor.get(field.name, field))
        return field

    def _drop_floor_if_it_hurts(self, rows: Rows, found: Schema) -> None:
        """Go back to a field's own integer type, if the floor's float type cannot hold its values."""
        assert self.schema is not None
        for field, other in zip(self.schema, found, strict=False):
            with suppress(DataError):  # `fit` reports fields that do not agree
                own = self._own[field.name] = widen(self._own.get(field.name, other), other)
                if field.name == own.name and own.dtype.kind in "iu" and field.dtype.kind in "fc":
                    try:
                        conform(rows.block[field.name], field, remedy="")
                    except CastError:
                        self.schema = tuple(own if each is field else each for each in self.schema)
                        self.widened = True


def lists_to_arrays(rows: Rows, schema: Schema) -> Rows:
    """Turn fields of list cells into plain arrays, if all their cells so far have had one length."""
    for name, heading in rows.headings.items():
        values = rows.block.get(name)
        if heading.loose and isinstance(values, Ragged) and (array := as_rectangle(values)) is not None:
            known = [field for field in schema if field.name == name]
            if not known or (known[0].kind != "ragged" and known[0].shape == array.shape[1:]):
                rows = rows.with_fields({name: array})
    return rows


def turn_like(rows: Rows, schema: Schema) -> Rows:
    """The rows with their named axes in the schema's order, and times counted from the schema's epoch."""
    for field in schema:
        heading = rows.headings.get(field.name) if field.attrs else None
        if heading and field.name in rows.block and heading.attrs != field.attrs:
            values, attrs = align(rows.block[field.name], heading.attrs, field.attrs)
            headings = {**rows.headings, field.name: replace(heading, attrs=attrs)}
            rows = replace(rows.with_fields({field.name: values}), headings=headings)
    return rows


def _check_repeated(field: Field, other: Field) -> None:
    """Refuse an array that is cut into rows in one episode, as long by chance, and repeated in another."""
    if field.kind == other.kind == "array" and len(field.shape) != len(other.shape):
        name = field.original or field.name
        raise DataError(
            f"field {quote(field.name)} has rows of {other.describe()} here, but {field.describe()} before; "
            f"if it holds for a whole episode, and is as long by chance, give --repeat {shell_word(name)}"
        )


def _widen(field: Field, rows: Rows) -> Field:
    other = rows.describe(field.name)
    if field.name in rows.headings and rows.headings[field.name].reordered:
        field = replace(field, columns=None)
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
