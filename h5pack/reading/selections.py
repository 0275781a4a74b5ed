"""Views whose rows are rows of another view: selections, the parts of a split, and series."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from h5pack.errors import UsageError
from h5pack.reading.indexing import choose
from h5pack.reading.keys import Classes, Key
from h5pack.reading.rowmaps import Listed, RowMap, Runs, row_slices, row_type, rows_where
from h5pack.reading.view import AllRows, Derived, Read, View
from h5pack.schema import Array
from h5pack.storage.read.runs import cut_at
from h5pack.units import count

# Short series are sorted together, about this many rows at a time.
_SORT_ROWS = 1 << 13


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

    def stored_rows(self, rows: Array) -> Array:
        return self.parent.stored_rows(self._map[rows])

    def span(self, rows: Array) -> tuple[Array, Array]:
        return self.parent.span(self._map[rows]) if self.overlaps else (rows, rows)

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


class Series(Selection):
    """All rows of another view, rearranged into segments that start at ``firsts``."""

    def __init__(self, parent: View, rows: Listed, firsts: Array) -> None:
        super().__init__(parent, rows, count(len(firsts), "series", "series"), in_order=False)
        self.segment_mixes_sources = True
        self._firsts = firsts

    def segments(self, *, at_sources: bool = True, at_gaps: bool = True) -> Array:
        return self._firsts[: None if at_sources else 1]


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


def arrange_series(view: View, key: Any, sort: Any) -> View:
    """The view that `Store.series` gives: rows grouped by ``key``, each group ordered by ``sort``."""
    times = None if sort is None else Key(view, sort, "sort=")
    if times is None:
        _check_not_shuffled(view)
    classes = Classes.of(Key(view, key, "series"))
    rows, bounds = classes.group(), np.concatenate([[0], np.cumsum(classes.counts)])
    del classes  # which makes room for the times
    if times is not None:
        _sort_each(rows, bounds, times.sortable())
    return Series(view, Listed(rows), bounds[:-1])


def _check_not_shuffled(view: View) -> None:
    while isinstance(view, Derived) and not isinstance(view, Series):
        view = view.parent
    if isinstance(view, AllRows) and view.files.origins.shuffled:
        raise UsageError(f"{view.describe()} was shuffled on disk; give sort= to put each series in order")


def _sort_each(rows: Array, bounds: Array, times: Array) -> None:
    """Sort the rows between each pair of ``bounds`` by their times, in place. Ties keep their order."""
    cuts = np.unique(bounds.searchsorted([*range(0, len(rows), _SORT_ROWS), len(rows)]))
    for first, last in pairwise(cuts.tolist()):
        own = rows[bounds[first] : bounds[last]]
        values = times[own]
        falls = np.flatnonzero(values[1:] < values[:-1]) + 1 + bounds[first]
        if np.isin(falls, bounds[first:last]).all():
            continue
        order = values.argsort(kind="stable")
        if last - first > 1:
            series = np.repeat(np.arange(last - first, dtype=np.uint16), np.diff(bounds[first : last + 1]))
            order = order[series[order].argsort(kind="stable")]
        own[:] = own[order]
