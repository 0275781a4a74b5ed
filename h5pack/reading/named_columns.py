"""Named columns of a field, such as ``amount`` in ``data``, as fields of their own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from h5pack.bfloat16 import unmarked
from h5pack.errors import UsageError, quote, quote_some
from h5pack.reading.readers import Request
from h5pack.reading.rowmaps import Runs, as_run
from h5pack.reading.view import Derived, FieldReader, Read, View
from h5pack.schema import Array, Field
from h5pack.storage.read.lazy import lazy
from h5pack.units import MIB

_BLOCK_BYTES = 8 * MIB


def find_owner(fields: Iterable[Field], column: str) -> Field | None:
    """The field that has a column of this name, if any does."""
    owners = [each for each in fields if column in (each.columns or ())]
    if len(owners) > 1 or (owners and owners[0].varies):
        raise UsageError(
            f"{quote(column)} is a column of {quote_some(each.name for each in owners)}, so it is no field "
            "of its own; index the field that you mean"
        )
    return owners[0] if owners else None


def with_columns(view: View, names: Iterable[str]) -> View:
    """A view in which those of the names that are columns, and not fields, are further fields."""
    fields = view.fields
    columns = [name for name in names if name not in fields and find_owner(fields.values(), name)]
    return NamedColumns(view, [*fields, *columns]) if columns else view


class NamedColumns(Derived):
    """The rows of another view, with these of its fields and columns as fields."""

    takes_mixes = True

    def __init__(self, parent: View, names: Sequence[str]) -> None:
        super().__init__(parent, parent.rows)
        self.fields = {}
        self._owners: dict[str, Field] = {}
        for name in names:
            if name in parent.fields:
                self.fields[name] = parent.fields[name]
            elif owner := find_owner(parent.fields.values(), name):
                self._owners[name] = owner
                shape = owner.shape[:-1]
                self.fields[name] = replace(owner, name=name, shape=shape, columns=None, original=None)

    def frame(self, name: str) -> tuple[int, ...]:
        return self.parent.frame(self._owners[name].name if name in self._owners else name)

    def resolve(
        self, names: Sequence[str], starts: Array, lengths: Array | None, stream: bool
    ) -> Iterator[Read]:
        if whole := [name for name in names if name not in self._owners]:
            yield from self.parent.resolve(whole, starts, lengths, stream)
        wanted: dict[str, dict[str, int]] = {}
        for name in names:
            if owner := self._owners.get(name):
                wanted.setdefault(owner.name, {})[name] = (owner.columns or ()).index(name)
        for name, places in wanted.items():
            [(reader, _, *stored)] = self.parent.resolve([name], starts, lengths, stream)
            picker = _Picker(self.parent, name, places, starts, lengths, stream, reader)
            yield picker, list(places), *stored  # type: ignore[misc]

    def describe(self) -> str:
        return self.parent.describe()


@dataclass
class _Picker:
    """Reads some rows of a view's field once for all its columns at ``places``.

    It goes a block at a time, as the field may be wide.
    """

    view: View
    owner: str
    places: Mapping[str, int]
    starts: Array
    lengths: Array | None
    stream: bool
    reader: FieldReader

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        return self._columns[name]

    @lazy
    def _columns(self) -> dict[str, Array]:
        field, steps = self.view.fields[self.owner], prod(self.view.frame(self.owner))
        runs = None if self.lengths is None else Runs(self.starts, self.lengths)
        rows = len(self.starts if runs is None else runs)
        shape, size = (rows * steps, *field.shape[:-1]), max(_BLOCK_BYTES // (field.item_bytes * steps), 1)
        columns = {name: np.empty(shape, unmarked(field.dtype)) for name in self.places}
        for start in range(0, rows, size):
            part = slice(start, min(start + size, rows))
            block = (self.starts[part], None) if runs is None else runs.map_runs(*as_run(part), self.stream)
            values = self.view.read(self.owner, *block, self.stream)
            for name, place in self.places.items():
                columns[name][part.start * steps : part.stop * steps] = values[..., place]
        return columns

    def requests(self, names: Sequence[str], starts: Array, lengths: Array | None) -> list[Request]:
        return self.reader.requests([self.owner], starts, lengths)
