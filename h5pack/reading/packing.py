"""Packing: documents of varying length, laid end to end and cut into rows of one length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from h5pack.casting import as_ragged
from h5pack.errors import UsageError, quote, quote_some
from h5pack.native.chunks import gather, gather_into
from h5pack.reading.padding import as_fill, read_lengths
from h5pack.reading.readers import Column, Request
from h5pack.reading.rowmaps import rows_of
from h5pack.reading.view import AllRows, Derived, FieldReader, Read, View
from h5pack.schema import Array, Field, Ragged, spans
from h5pack.storage.read.direct import DirectReader
from h5pack.storage.read.index import DamageError
from h5pack.storage.read.runs import cut_at

# Positions below this are copied from a table, which is several times as fast as counting.
_TABLE_POSITIONS = 1 << 20


class Packed(Derived):
    """The view that `Store.pack` gives. A document is a row of the parent, and a token one of its items."""

    def __init__(self, parent: View, names: Sequence[str], length: int, pad: Any) -> None:
        super().__init__(parent, 0)
        self.row_mixes_sources = self.segment_mixes_sources = True
        self.length, self.position = length, f"{names[0]}.position"
        self._bounds = _document_bounds(parent, names[0])
        self.fields, self.fills = {}, {self.position: np.array(-1)}
        #: For a field whose tokens can be read without their documents: all stored ones, and their bounds.
        self.tokens: dict[str, tuple[Column, Array]] = {}
        for name in names:
            if name != names[0] and not np.array_equal(_document_bounds(parent, name), self._bounds):
                raise UsageError(f"{quote(name)} has other lengths than {quote(names[0])}; pack them apart")
            own = parent.fields[name]
            shape = length, *(own.shape if own.varies else own.shape[1:])
            self.fields[name] = Field.of(name, np.empty((0, *shape), own.dtype))
            if pad is not None:
                self.fills[name] = as_fill(
                    name, pad.get(name) if isinstance(pad, Mapping) else pad, own.dtype
                )
            if own.varies and (column := self.files.values_of(name)):
                is_all = isinstance(parent, AllRows)
                stored = self._bounds if is_all else _document_bounds(AllRows(self.files), name)
                if stored[-1] == column.rows:
                    self.tokens[name] = column, stored
        total, longest = int(self._bounds[-1]), int(np.diff(self._bounds).max(initial=0))
        self.rows = total // length if pad is None else -(-total // length)
        #: How many tokens at the end are in no row.
        self.left_out = max(total - self.rows * length, 0)
        self.counting = np.arange(min(longest, _TABLE_POSITIONS), dtype="i4" if longest < 1 << 31 else "i8")
        self.fields[self.position] = Field(self.position, "array", self.counting.dtype, (length,))

    def frame(self, name: str) -> tuple[int, ...]:
        return ()

    def resolve(
        self, names: Sequence[str], starts: Array, lengths: Array | None, stream: bool
    ) -> Iterator[Read]:
        rows = rows_of(starts, lengths)
        firsts = rows * self.length
        filled = np.minimum(self._bounds[-1] - firsts, self.length)
        documents, within, sizes = cut_at(self._bounds, firsts, filled)
        assert sizes is not None
        for name in names:
            source = next(iter(self.fields)) if name == self.position else name
            [(reader, _, *stored, _)] = self.parent.resolve([source], documents, None, False)
            yield _Pieces(self, reader, within, sizes, filled), [name], *stored, stream  # type: ignore[misc]

    def parent_rows(self, rows: Array) -> tuple[Array, Array]:
        ends = rows * self.length, np.minimum((rows + 1) * self.length, self._bounds[-1]) - 1
        first, last = (self._bounds.searchsorted(tokens, side="right") - 1 for tokens in ends)
        return first, last

    def span(self, rows: Array) -> tuple[Array, Array]:
        if self.overlaps:
            raise UsageError("some of these documents repeat, so split them before they are packed")
        return rows, rows

    def segments(self, *, at_sources: bool = True, at_gaps: bool = True) -> Array:
        return np.zeros(min(self.rows, 1), np.int64)

    def describe(self) -> str:
        rest = f", less the last {self.left_out:,} tokens" if self.left_out else ""
        return f"{self.length:,} tokens each from {self.parent.describe()}{rest}"


class _Pieces(NamedTuple):
    """Reads some packed rows, given the documents of their pieces, and where each piece lies in its own."""

    view: Packed
    reader: FieldReader
    within: Array
    sizes: Array
    #: How many tokens each row has before its padding.
    filled: Array

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        view = self.view
        values = self._positions() if name == view.position else self._tokens(name, starts, lengths, stream)
        shape = len(self.filled), *view.fields[name].shape
        if len(values) == len(self.filled) * view.length:
            return values.reshape(shape)
        padded = np.full(shape, view.fills[name], values.dtype)
        padded[np.arange(view.length) < self.filled[:, None]] = values
        return padded

    def read_into(self, out: Array, targets: Array, name: str, starts: Array, lengths: Array | None) -> bool:
        """`read`, straight into these rows of ``out``. False if it cannot do that."""
        if self.filled.min() < self.view.length:
            return False
        if name == self.view.position:
            if runs := self._runs_of_table():
                gather_into(*runs, out, targets)
            return bool(runs)
        if name not in self.view.tokens:
            return False
        column, firsts, sizes = self._runs(name, starts, lengths)
        return isinstance(column, DirectReader) and column.read_into(out, targets, firsts, sizes)

    def requests(self, names: Sequence[str], starts: Array, lengths: Array | None) -> list[Request]:
        [name] = names
        if name in self.view.tokens:
            return [self._runs(name, starts, lengths)]
        return [] if name == self.view.position else self.reader.requests(names, starts, lengths)

    def _runs(self, name: str, starts: Array, lengths: Array | None) -> Request:
        """The pieces among all stored tokens. Neighbours are joined, so a row is mostly one run."""
        column, bounds = self.view.tokens[name]
        firsts = bounds[rows_of(starts, lengths)] + self.within
        begins = np.flatnonzero(firsts != np.append(-1, (firsts + self.sizes)[:-1]))
        return column, firsts[begins], np.add.reduceat(self.sizes, begins)

    def _tokens(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        if name in self.view.tokens:
            column, firsts, sizes = self._runs(name, starts, lengths)
            with suppress(DamageError):  # reading the documents reports it with their numbers
                return column.read(firsts, sizes, stream)
        documents = self.reader.read(name, starts, lengths, stream)
        documents = documents if isinstance(documents, Ragged) else as_ragged(documents)
        return documents.values[spans(documents.offsets[:-1] + self.within, self.sizes)]

    def _positions(self) -> Array:
        runs, dtype = self._runs_of_table(), self.view.counting.dtype
        return gather(*runs).view(dtype) if runs else spans(self.within, self.sizes).astype(dtype)

    def _runs_of_table(self) -> tuple[memoryview, Array, Array] | None:
        """The positions as runs of bytes of `Packed.counting`, if it has them all."""
        table = self.view.counting
        if not len(self.sizes) or (self.within + self.sizes).max() > len(table):
            return None
        return table.view(np.uint8).data, self.within * table.itemsize, self.sizes * table.itemsize


def _document_bounds(view: View, name: str) -> Array:
    """Where each document starts among the tokens of all, and where the last one ends."""
    fit = [
        other
        for other, field in view.fields.items()
        if field.row_shape and None not in field.row_shape[1:] and not (view.frame(other) or field.encoding)
    ]
    if name not in fit:
        raise UsageError(
            f"pack takes fields whose rows are sequences ({quote_some(fit) or 'there is none'}), not "
            f"{quote(name)}; windows() cuts a field of single tokens into rows"
        )
    if not view.fields[name].varies:
        return np.arange(view.rows + 1) * view.fields[name].shape[0]
    return np.concatenate([[0], np.cumsum(read_lengths(view, name))])
