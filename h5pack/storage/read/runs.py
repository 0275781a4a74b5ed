"""Runs of rows or bytes, given as starts and lengths: cutting them at edges, and copying them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from h5pack.schema import Array, DType, spans
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.threads import spread
from h5pack.units import KIB, MIB

# NumPy's copy of one slice releases the GIL, which a gather of few items does not.
_LARGE_BYTES = 64 * KIB
# A step of a Python loop costs about as much as gathering this many items.
_ITEMS_PER_STEP = 32
# From this size a loop is faster than a gather and a scatter, which copy twice.
_LOOP_BYTES = 4 * KIB
# Copying is so fast that only this much is worth waking a thread for.
_SHARED_BYTES = 4 * MIB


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


@lru_cache(256)
def _void(size: int) -> DType:
    return np.dtype(f"V{size}")


def items_of(buffer: memoryview, size: int) -> Array:
    """The ``size`` bytes at each position of a buffer, as one item each, so that indexing is a gather."""
    return np.ndarray((len(buffer) - size + 1,), _void(size), buffer, 0, (1,))


def gather(buffer: memoryview, starts: Array, sizes: Array | int, unit: int) -> Array:
    """Runs of bytes, end to end. Every size is a multiple of ``unit``."""
    if isinstance(sizes, int) and sizes < _LARGE_BYTES:
        return items_of(buffer, sizes)[starts].view(np.uint8)
    sizes = np.broadcast_to(sizes, starts.shape)
    total = int(sizes.sum())
    if unit < _LARGE_BYTES and total < _ITEMS_PER_STEP * unit * len(starts):
        counts = sizes // unit
        positions = np.repeat(starts - (np.cumsum(sizes) - sizes), counts) + np.arange(0, total, unit)
        return np.asarray(items_of(buffer, unit)[positions]).view(np.uint8)
    out = np.empty(total, np.uint8)
    ends = np.cumsum(sizes)
    moves = np.array([starts, starts + sizes, ends - sizes, ends]).T.tolist()
    large = total >= _LARGE_BYTES * len(starts)
    source: Any = np.frombuffer(buffer, np.uint8) if large else buffer
    target: Any = out if large else out.data

    def work(first: int, last: int) -> None:
        for start, stop, place, end in moves[first:last]:
            target[place:end] = source[start:stop]

    if large and total >= _SHARED_BYTES:
        spread(work, len(moves), total // len(moves))
    else:
        work(0, len(moves))
    return out


class Moves:
    """Runs of bytes from several sources, which are to lie end to end in ``out``, grouped by source.

    ``sources`` is sorted and distinct, and the methods take positions in it.
    """

    def __init__(self, sources: Array, offsets: Array, sizes: Array | int) -> None:
        order, self._edges = group_equal(sources)
        ordered = sources[order]
        self.sources = ordered[self._edges[:-1]]
        self._ranks = self.sources.searchsorted(ordered)
        self._offsets = offsets[order]
        if isinstance(sizes, int):
            self._size, self._places, total = sizes, order * sizes, len(order) * sizes
            self._ends = self._places + sizes
        else:
            ends = sizes.cumsum()
            self._size, self._places, self._ends, total = 0, (ends - sizes)[order], ends[order], ends[-1]
        self.out = np.empty(total, np.uint8)
        self._target = self.out.data

    @lazy
    def _listed(self) -> list[list[int]]:
        listed: list[list[int]] = np.array([self._ranks, self._offsets, self._places, self._ends]).T.tolist()
        return listed

    def targets(self, source: int) -> list[tuple[int, memoryview]]:
        """Where each run of one source starts there, and the part of ``out`` that it fills."""
        runs = self._listed[self._edges[source] : self._edges[source + 1]]
        return [(offset, self._target[place:end]) for _, offset, place, end in runs]

    def only_target(self, source: int, size: int) -> memoryview | None:
        """The part of ``out`` that a source of this size fills, if it is wanted whole and once."""
        if self._edges[source + 1] - self._edges[source] > 1 or 0 < self._size < size:
            return None
        [(_, target)] = self.targets(source)
        return target if len(target) == size else None

    def copy(self, first: int, last: int, buffer: memoryview, size: int) -> None:
        """Copy the runs of some sources, which ``buffer`` holds end to end at ``size`` bytes each."""
        runs = slice(self._edges[first], self._edges[last])
        if 0 < self._size < _LOOP_BYTES and runs.stop - runs.start > 8:
            starts = (self._ranks[runs] - first) * size + self._offsets[runs]
            items_of(self._target, self._size)[self._places[runs]] = items_of(buffer, self._size)[starts]
            return
        for rank, offset, place, end in self._listed[runs]:
            start = (rank - first) * size + offset
            self._target[place:end] = buffer[start : start + end - place]
