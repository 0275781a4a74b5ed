"""Runs of rows or bytes, given as starts and lengths: cutting them at edges, and copying them."""

from __future__ import annotations

import numpy as np

from h5pack.schema import Array, spans
from h5pack.units import KIB

# NumPy's copy of one slice releases the GIL, which a gather of few items does not.
_LARGE_BYTES = 64 * KIB
# A step of a Python loop costs about as much as gathering this many items.
_ITEMS_PER_STEP = 32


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


def group_equal(keys: Array) -> tuple[Array, list[int]]:
    """The order that brings equal keys together, keeping theirs, and the edges of the groups in it."""
    order = keys.argsort(kind="stable")
    ordered = keys[order]
    return order, [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(keys)]


def items_of(buffer: memoryview, size: int) -> Array:
    """The ``size`` bytes at each position of a buffer, as one item each, so that indexing is a gather."""
    return np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))


def gather(buffer: memoryview, starts: Array, sizes: Array | int, unit: int) -> Array:
    """Runs of bytes, end to end. Every size is a multiple of ``unit``."""
    if isinstance(sizes, int) and sizes < _LARGE_BYTES:
        return items_of(buffer, sizes)[starts].view(np.uint8)
    sizes = np.broadcast_to(sizes, starts.shape)
    total = int(sizes.sum())
    if unit < _LARGE_BYTES and total < _ITEMS_PER_STEP * unit * len(starts):
        counts = sizes // unit
        positions = np.repeat(starts - (np.cumsum(sizes) - sizes), counts) + np.arange(0, total, unit)
        return items_of(buffer, unit)[positions].view(np.uint8)
    out = np.empty(total, np.uint8)
    large = total >= _LARGE_BYTES * len(starts)
    source, target = (np.frombuffer(buffer, np.uint8), out) if large else (buffer, out.data)
    position = 0
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        target[position : position + size] = source[start : start + size]  # type: ignore[index]
        position += size
    return out
