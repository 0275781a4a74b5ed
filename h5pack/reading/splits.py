"""Dividing a view into parts that share no stored value."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from h5pack.errors import UsageError
from h5pack.reading.order import Permutation
from h5pack.reading.view import View
from h5pack.schema import Array, spans
from h5pack.storage.read.runs import cut_at
from h5pack.units import count

# Keeps a split apart from the batch order with the same seed. No epoch has this number.
_SALT = -1
_STEP_ROWS = 1 << 20


class _Part(View):
    def __init__(self, parent: View, rows: int) -> None:
        self.files, self.overlaps, self.crosses = parent.files, parent.overlaps, parent.crosses
        self.rows = rows
        self._parent = parent

    def frame(self, name: str) -> tuple[int, ...]:
        return self._parent.frame(name)

    def describe(self) -> str:
        return f"part of {self._parent.describe()}"


class Picked(_Part):
    """Scattered rows of another view, in their order."""

    def __init__(self, parent: View, rows: Array) -> None:
        super().__init__(parent, len(rows))
        self._rows = rows

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        rows = starts if lengths is None else spans(starts, lengths)
        return self._parent.read(name, self._rows[rows].astype(np.int64), None, False)

    def extent(self, rows: Array) -> tuple[Array, Array]:
        return self._parent.extent(self._rows[rows].astype(np.int64))

    def segments(self) -> Array:
        self.files.segments()  # a store that was shuffled on disk has its own message
        raise UsageError(
            'rows that were split at random are not in sequence; split with by="order" or by="source"'
        )


class Ranges(_Part):
    """Runs of another view's rows, in their order."""

    def __init__(self, parent: View, starts: Array, lengths: Array) -> None:
        super().__init__(parent, int(lengths.sum()))
        self._starts, self._lengths = starts[lengths > 0], lengths[lengths > 0]
        self._bounds = np.concatenate([[0], np.cumsum(self._lengths)])

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        pieces, starts, lengths = cut_at(self._bounds, starts, lengths)
        return self._parent.read(name, self._starts[pieces] + starts, lengths, stream)

    def extent(self, rows: Array) -> tuple[Array, Array]:
        pieces, rows, _ = cut_at(self._bounds, rows, None)
        return self._parent.extent(self._starts[pieces] + rows)

    def _cut(self, firsts: Array) -> Array:
        _, _, lengths = cut_at(np.append(firsts, self._parent.rows), self._starts, self._lengths)
        assert lengths is not None
        return np.asarray(np.cumsum(lengths) - lengths)

    def segments(self) -> Array:
        return self._cut(self._parent.segments())

    def joins(self) -> Array:
        return self._cut(self._parent.joins())


def split_view(view: View, fractions: Sequence[float], by: str, seed: int) -> list[View]:
    numbers = all(isinstance(each, Real) and each > 0 for each in fractions)
    if len(fractions) < 2 or not numbers or abs(sum(fractions) - 1) > 1e-6:
        raise UsageError(
            f"split takes two or more positive fractions that add up to 1, not {tuple(fractions)}"
        )
    edges = [0, *(round(view.rows * float(each)) for each in np.cumsum(fractions[:-1])), view.rows]
    if by == "row":
        parts = _by_row(view, edges, seed)
    elif by == "order":
        parts = _by_order(view, edges)
    elif by == "source":
        parts = _by_source(view, edges, seed)
    else:
        raise UsageError(f'by= takes "row", "source" or "order", not {by!r}')
    for part, fraction in zip(parts, fractions, strict=True):
        if not part.rows:
            raise UsageError(
                f"{count(view.rows, 'row')} leave none for the part of {fraction}; make it larger"
            )
    return parts


def _by_row(view: View, edges: list[int], seed: int) -> list[View]:
    if view.overlaps:
        raise UsageError(
            "these windows overlap, so a split by row would leak values from one part into another; "
            'use by="source" or by="order"'
        )
    order = Permutation(view.rows, seed, _SALT)
    labels = np.empty(view.rows, np.min_scalar_type(len(edges)))
    for start in range(0, view.rows, _STEP_ROWS):
        positions = order[np.arange(start, min(start + _STEP_ROWS, view.rows))]
        labels[start : start + _STEP_ROWS] = np.searchsorted(edges, positions, side="right") - 1
    return _pick(view, labels, len(edges) - 1)


def _pick(view: View, labels: Array, parts: int) -> list[View]:
    dtype = np.min_scalar_type(view.rows)
    return [Picked(view, np.flatnonzero(labels == part).astype(dtype)) for part in range(parts)]


def _by_order(view: View, edges: list[int]) -> list[View]:
    """Windows that share values with the part before theirs are left out."""
    parts: list[View] = []
    for start, stop in pairwise(edges):
        if view.overlaps and start:
            used = int(view.extent(np.array([start - 1]))[1][0])
            start = bisect_right(range(stop), used, start, key=lambda row: view.extent(np.array([row]))[0][0])
        parts.append(Ranges(view, np.array([start]), np.array([stop - start])))
    return parts


def _by_source(view: View, edges: list[int], seed: int) -> list[View]:
    if view.crosses:
        raise UsageError('these windows span sources; split with by="source" first, and then make windows')
    origins, parts = view.files.origins, len(edges) - 1
    try:
        firsts, in_sequence = view.segments(), True
    except UsageError:
        firsts, in_sequence = np.arange(view.rows), False
    lengths = np.diff(firsts, append=view.rows)
    # A source is known by its name: one that was written in several pieces still goes to one part.
    numbers, positions = np.unique(origins.find(view.extent(firsts)[0])[0], return_inverse=True)
    known: dict[str, int] = {}
    sources = np.array([known.setdefault(name, len(known)) for name in origins.names(numbers)], int)[
        positions
    ]
    if len(known) < parts:
        raise UsageError(f'{count(len(known), "source")} cannot be split into {parts} parts; use by="order"')

    order = Permutation(len(known), seed, _SALT)[np.arange(len(known))]
    totals = np.concatenate([[0], np.cumsum(np.bincount(sources, lengths)[order])])
    cuts = [0]
    for part, edge in enumerate(edges[1:-1], 1):  # the nearest cut that leaves every part a source
        cuts.append(min(max(int(np.abs(totals - edge).argmin()), cuts[-1] + 1), len(known) - (parts - part)))
    labels = np.empty(len(known), int)
    labels[order] = np.searchsorted(cuts, np.arange(len(known)), side="right") - 1
    labels = labels[sources]
    if not in_sequence:
        return _pick(view, labels, parts)
    begins = np.flatnonzero(np.diff(labels, prepend=-1))
    firsts, labels = firsts[begins], labels[begins]
    lengths = np.diff(firsts, append=view.rows)
    return [Ranges(view, firsts[labels == part], lengths[labels == part]) for part in range(parts)]
