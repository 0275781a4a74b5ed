"""Series: the rows of a view grouped by keys and ordered in time, and where rows are missing from them."""

from __future__ import annotations

from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from h5pack.errors import UsageError
from h5pack.reading.keys import Classes, Key
from h5pack.reading.named_columns import with_columns
from h5pack.reading.rowmaps import Listed, row_numbers, row_slices
from h5pack.reading.selections import Selection
from h5pack.reading.times import check_step, find_gaps
from h5pack.reading.view import View, lineage
from h5pack.schema import Array
from h5pack.storage.read.lazy import lazy
from h5pack.units import count

# Short series are sorted together, about this many rows at a time.
_SORT_ROWS = 1 << 13


class Series(Selection):
    """The view that `Store.series` gives: rows grouped by ``key``, each group ordered by ``sort``."""

    def __init__(self, parent: View, key: Any, sort: Any, step: Any) -> None:
        keys, is_any = _as_keys(parent, key), isinstance(step, str) and step == "any"
        size = None if step is None or is_any else check_step(step)
        if sort is None and size is not None:
            raise UsageError("step= is a distance in the key that orders the rows; name that key in sort=")
        if sort is None and parent.files.origins.shuffled and not is_series(parent):
            raise UsageError(
                f"{parent.files.describe()} was shuffled on disk; give sort= to put each series in order"
            )
        order = None if sort is None else Key(parent, sort, "sort=")
        classes = _classify(parent, keys)
        rows, bounds = classes.group(), np.concatenate([[0], np.cumsum(classes.counts)])
        del classes  # which makes room for the times
        gaps = [bounds[:0]]
        if order is not None:
            times = order.sortable()
            _sort_each(rows, bounds, times)
            if size is not None:
                if not order.is_measured:
                    raise UsageError(f"step= needs numbers or times, but {order.label} holds names")
                for block in row_slices(len(rows)):
                    is_gap = find_gaps(times[rows[block.start : block.stop + 1]], size, order.label)
                    gaps.append(np.flatnonzero(is_gap) + block.start + 1)
        super().__init__(parent, Listed(rows), count(len(bounds) - 1, "series", "series"), in_order=False)
        self.segment_mixes_sources = True
        #: The name of the key that orders the rows, if it has one.
        self.sort = sort if isinstance(sort, str) else None
        self._firsts = bounds[:-1]
        self._gaps = np.setdiff1d(np.concatenate(gaps), bounds)
        self._has_step = step is not None
        # Only named keys can be looked up for the rows that a selection has left out.
        self._keys = keys if all(isinstance(each, str) for each in keys) else None
        self._has_sort = sort is not None

    def segments(self, *, at_sources: bool = True, at_gaps: bool = True) -> Array:
        firsts = self._firsts[: None if at_sources else 1]
        if at_gaps and self._may_have_holes:
            raise UsageError(
                "an earlier select or split may have taken rows from the middle of a series, and windows "
                "would span the holes; give series the distance between rows in sort=, as in "
                'step="1h" or step=1, or step="any" if gaps do not matter'
            )
        return np.union1d(firsts, self._gaps) if at_gaps and len(self._gaps) else firsts

    @lazy
    def _may_have_holes(self) -> bool:
        """Whether selections under it left out a row that would lie between two rows of one series."""
        chain = list(takewhile(_only_selects, lineage(self.parent)))
        base = list(lineage(self.parent))[len(chain)]
        if self._has_step or not self.rows:
            return False
        if isinstance(base, Series) and (len(base._gaps) or base._may_have_holes):
            return True
        if not chain:
            return False
        rows = self._map[np.arange(self.rows)]
        for view in chain:
            assert isinstance(view, Selection)
            rows = view.parent_rows(rows)[0]
        is_lost = np.ones(base.rows, bool)
        is_lost[rows] = False
        if not is_lost.any() or (self._has_sort and self.sort is None):
            return bool(is_lost.any())
        times = np.arange(base.rows) if self.sort is None else Key(base, self.sort, "").sortable(strict=False)
        lows, highs = (pick.reduceat(times[rows], self._firsts) for pick in (np.minimum, np.maximum))
        if self._keys is None:  # a lost row may belong to any series
            lows, highs = np.sort(lows[lows < highs]), np.sort(highs[lows < highs])
            lost = times[is_lost]
            return bool((lows.searchsorted(lost) > highs.searchsorted(lost, "right")).any())
        classes = _classify(base, self._keys)
        series = np.full(len(classes.counts), -1)
        series[classes.codes[rows[self._firsts]]] = np.arange(len(self._firsts))
        for block in row_slices(base.rows):
            lost = row_numbers(block)[is_lost[block]]
            own = series[classes.codes[lost]]
            if ((own >= 0) & (lows[own] < times[lost]) & (times[lost] < highs[own])).any():
                return True
        return False


def is_series(view: View) -> bool:
    """Whether the order of a view's rows comes from `Store.series`."""
    return any(isinstance(each, Series) for each in lineage(view))


def _only_selects(view: View) -> bool:
    return isinstance(view, Selection) and not isinstance(view, Series)


def _as_keys(view: View, key: Any) -> list[Any]:
    """The keys that ``key`` stands for. A list is several keys, unless it is a value for each row."""
    if not isinstance(key, list | tuple):
        return [] if key is None else [key]
    if len(key) != view.rows:
        are_keys = all(isinstance(each, str) or np.ndim(each) for each in key)
    else:
        are_keys = all(
            each in with_columns(view, [each]).fields if isinstance(each, str) else np.ndim(each)
            for each in key
        )
    return list(key) if are_keys else [key]


def _classify(view: View, keys: list[Any]) -> Classes:
    """The rows of each combination of values, ascending by the first key, then by the second, and so on."""
    first, *others = keys or [np.broadcast_to(False, view.rows)]
    classes = Classes.of(Key(view, first, "series"))
    for key in others:
        inner = Classes.of(Key(view, key, "series"))
        both = classes.codes.astype(np.int64) * len(inner.counts) + inner.codes
        classes = Classes.of(Key(view, both, "series"))
    return classes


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
