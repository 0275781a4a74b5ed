"""Views whose rows are rows of another view: selections, and the parts of a split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from h5pack.errors import UsageError
from h5pack.reading.indexing import choose
from h5pack.reading.rowmaps import Listed, RowMap, Runs, row_slices, row_type, rows_where
from h5pack.reading.view import Derived, Read, View
from h5pack.schema import Array
from h5pack.storage.read.runs import cut_at


class Selection(Derived):
    """The rows that a row map gives. ``in_order`` says that their numbers never go down."""

    def __init__(
        self, parent: View, rows: RowMap, noun: str = "part", *, in_order: bool = True, repeats: bool = False
    ) -> None:
        super().__init__(parent, len(rows))
        self.overlaps = parent.overlaps or repeats
        self.ascending = not self.overlaps or (in_order and parent.ascending)
        self._map = rows
        self._noun = noun
        self._in_order = in_order

    def resolve(
        self, names: Sequence[str], starts: Array, lengths: Array | None, stream: bool
    ) -> Iterator[Read]:
        runs = (self._map[starts], None) if lengths is None else self._map.map_runs(starts, lengths, stream)
        return self.parent.resolve(names, *runs, stream and runs[1] is not None)

    def parent_rows(self, rows: Array) -> tuple[Array, Array]:
        return (mapped := self._map[rows]), mapped

    def segments(self, *, at_sources: bool = True, at_gaps: bool = True) -> Array:
        firsts = self.parent.segments(at_sources=at_sources, at_gaps=at_gaps)
        if at_gaps:
            return self._cut(firsts)
        if not self._in_order:
            raise UsageError("these rows were selected out of their order; order them with series(sort=...)")
        firsts = np.unique(self._map.count_before(firsts))
        return np.asarray(firsts[firsts < self.rows])

    def _cut(self, firsts: Array) -> Array:
        """The rows that follow a gap, or are among these ``firsts`` of the parent."""
        _, _, lengths = cut_at(np.append(firsts, self.parent.rows), *self._map.runs())
        assert lengths is not None
        return np.asarray(np.cumsum(lengths) - lengths)

    def describe(self) -> str:
        return f"{self._noun} of {self.parent.describe()}"


class RandomPart(Selection):
    """Rows that a split has drawn one by one. Those that are neighbours by chance make no windows."""

    def _cut(self, firsts: Array) -> Array:
        raise UsageError(
            'rows that were split at random are not in sequence; split with by="time", by="order" or '
            'by="source"'
        )


def select_rows(view: View, index: Any) -> View:
    """The view that `Store.select` gives."""
    if isinstance(index, slice):
        try:
            chosen = range(view.rows)[index]
        except (TypeError, ValueError):
            raise UsageError(f"select needs a slice of whole numbers with no step of 0: {index}") from None
        run = Runs(np.array([chosen.start]), np.array([len(chosen)]), chosen.step)
        return Selection(view, run, "selection", in_order=chosen.step > 0)
    array = np.asarray(index)
    if array.ndim != 1:
        found = f"an array of shape {array.shape}" if array.ndim else repr(index)
        raise UsageError(f"select takes a slice, or a mask or row numbers along one axis, not {found}")
    if array.dtype.kind == "b":
        if len(array) != view.rows:
            raise UsageError(f"the mask has {len(array):,} values, but there are {view.rows:,} rows")
        return Selection(view, rows_where(array), "selection")
    rows = np.empty(len(array), row_type(view.rows))
    try:
        for step in row_slices(len(array)):
            rows[step] = choose(array[step], view.rows).starts
    except IndexError as error:
        raise RowChoiceError(str(error)) from None
    in_order = bool((rows[1:] >= rows[:-1]).all())
    ordered = rows if in_order else np.sort(rows)
    repeats = bool((ordered[1:] == ordered[:-1]).any())
    return Selection(view, Listed(rows), "selection", in_order=in_order, repeats=repeats)


class RowChoiceError(UsageError, IndexError):
    """A wrong argument of `select`, which is an `IndexError` as it would be in ``store[rows]``."""
