"""Runs of rows, given as starts and lengths: cutting them at edges, and grouping them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, pairwise

import numpy as np

from h5pack.schema import Array, spans


def cut_at(bounds: Array, starts: Array, lengths: Array | None) -> tuple[Array, Array, Array | None]:
    """Cut runs where they pass from one piece to the next; piece ``i`` is ``bounds[i]:bounds[i + 1]``.

    Gives each run's piece, its start there and its length. Lengths of None mean single rows.
    """
    pieces = bounds.searchsorted(starts, side="right")
    if lengths is not None and (starts + lengths > bounds[np.minimum(pieces, len(bounds) - 1)]).any():
        stops = starts + lengths
        counts = np.maximum(bounds.searchsorted(stops, side="left") - pieces + 1, 0)
        pieces = spans(pieces, counts)
        starts = np.maximum(np.repeat(starts, counts), bounds[pieces - 1])
        lengths = np.minimum(np.repeat(stops, counts), bounds[pieces]) - starts
        pieces, starts, lengths = pieces[lengths > 0], starts[lengths > 0], lengths[lengths > 0]
    pieces -= 1
    return pieces, starts - bounds[pieces], lengths


def read_by_piece(bounds: Array, rows: Array, read: Callable[[int, Array, Array], Array]) -> Array:
    """Something for each of these rows, of which there must be some, read from the pieces that have them.

    ``read`` takes a piece's number, the positions of its rows among ``rows``, and their numbers within it.
    """
    pieces, rows, _ = cut_at(bounds, rows, None)
    order, edges = group_equal(pieces)
    groups = [order[first:last] for first, last in pairwise(edges)]
    parts = (read(int(pieces[some[0]]), some, rows[some]) for some in groups)
    first = next(parts)
    if len(groups) == 1:
        return first
    out = np.empty((len(rows), *first.shape[1:]), first.dtype)
    for some, part in zip(groups, chain([first], parts), strict=True):
        out[some] = part
    return out


def group_equal(keys: Array) -> tuple[Array, list[int]]:
    """The order that brings equal keys together, keeping theirs, and the edges of the groups in it."""
    order = keys.argsort(kind="stable")
    ordered = keys[order]
    return order, [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(keys)]
