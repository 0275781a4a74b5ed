"""Reading parts of rows: boxes are cut into pieces that each lie in one tile, and put together again.

A tile is a chunk of a dataset, or a tile of `h5pack.storage.tiles`. Its elements lie in C order.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from h5pack.native.chunks import copy_boxes
from h5pack.schema import Array, Ragged, spans
from h5pack.storage.read.runs import group_equal
from h5pack.units import KIB, MIB

# A piece is read from its first element to its last. Where its planes lie further apart, each is a piece.
_MAX_PLANE_BYTES = 16 * KIB
# Pieces are read this much at a time, which stays in the CPU's cache.
_STEP_BYTES = 2 * MIB


class Box(NamedTuple):
    """One box of each of some rows. It lies within its row, and takes the whole of any further axes."""

    #: int64 ``(boxes,)``.
    rows: Array
    #: int64 ``(boxes, axes)``: where each box begins on the leading axes of its row.
    starts: Array
    #: The size of every box on those axes.
    sizes: tuple[int, ...]

    def cut_from(self, rows: Array | Ragged) -> Array:
        """The boxes, given the whole row of each."""
        whole = rows.tolist() if isinstance(rows, Ragged) else rows
        corners = zip(whole, self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)
        return np.array([row[tuple(map(slice, low, high))] for row, low, high in corners])

    def on_axes(self, shape: tuple[int, ...]) -> Box:
        """The same boxes, named on every axis of rows of this shape."""
        further = shape[len(self.sizes) :]
        starts = np.zeros((len(self.rows), len(shape)), np.int64)
        starts[:, : len(self.sizes)] = self.starts
        return Box(self.rows, starts, (*self.sizes, *further))


class Pieces:
    """The parts of boxes that each lie in one tile. Every attribute has a row for each piece.

    ``starts``, ``tiles`` and ``shapes`` have a row for each box. With ``shapes``, tiles end where those do.
    """

    def __init__(
        self,
        starts: Array,
        sizes: tuple[int, ...],
        tiles: Array,
        item_bytes: int,
        shapes: Array | None = None,
    ) -> None:
        sides = np.where(strides_of(tiles) * item_bytes > _MAX_PLANE_BYTES, 1, tiles)
        sides[:, -1] = tiles[:, -1]
        firsts = starts // sides
        counts = (starts + sizes - 1) // sides + 1 - firsts
        totals = counts.prod(axis=1)
        #: The box that it is part of.
        self.boxes = boxes = np.repeat(np.arange(len(starts)), totals)
        numbers = spans(np.zeros_like(totals), totals)[:, None]
        starts, sides, tiles = starts[boxes], sides[boxes], tiles[boxes]
        edges = (firsts[boxes] + numbers // strides_of(counts)[boxes] % counts[boxes]) * sides
        lows = np.maximum(edges, starts)
        self._targets, self._sizes = lows - starts, np.minimum(edges + sides, starts + sizes) - lows
        #: The first element of its tile, and the shape of that.
        self.corners = lows // tiles * tiles
        self.tiles = tiles if shapes is None else np.minimum(tiles, shapes[boxes] - self.corners)
        self._strides = strides_of(self.tiles)
        #: The run of the tile's elements that holds it.
        self.offsets = ((lows - self.corners) * self._strides).sum(axis=1)
        self.lengths = ((self._sizes - 1) * self._strides).sum(axis=1) + 1
        self._item_bytes = item_bytes

    def fill(self, out: Array, read: Callable[[Array], Array], keys: Array) -> None:
        """Fill ``out``, which has a row for each box. ``read`` gives the runs of some pieces, end to end.

        Pieces with the same one of ``keys`` are read together, so that their chunk is decoded once.
        """
        order, edges = group_equal(keys)
        unit, axes = self._item_bytes, self._sizes.shape[1]
        out_strides = strides_of(np.array([out.shape[: 1 + axes]]))[0] * unit
        places = np.append(0, np.cumsum(self.lengths[order])) * unit
        targets = np.column_stack([self.boxes, self._targets]) @ out_strides
        table = np.column_stack([targets, targets, self._strides * unit, self._sizes])[order]
        table[:, 1 + axes] = out_strides[-1] = 1
        table[:, -1] *= unit
        for first, last in pairwise(group_equal(places[edges[:-1]] // _STEP_BYTES)[1]):
            some = slice(edges[first], edges[last])
            table[some, 0] = places[some] - places[some.start]
            copy_boxes(_as_bytes(read(order[some])), table[some], _as_bytes(out), out_strides[1:])


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def strides_of(shapes: Array) -> Array:
    """For each row of shapes, the elements from one index to the next on each axis, in C order."""
    strides = np.ones_like(shapes)
    strides[:, :-1] = np.cumprod(shapes[:, :0:-1], axis=1)[:, ::-1]
    return strides
