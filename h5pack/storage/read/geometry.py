"""From rows to the bytes that hold them, and back, for any chunk shape and any axis of rows.

A *band* is all the chunks that hold the same rows, and a *tile* is the part of a row in one of them.
A *strip* is a part of a row that lies in one piece within a chunk, followed there by the same part of the
next row. Whole-row chunks have one strip; a (3, T) dataset read along its second axis has three.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from h5pack.schema import Array, spans
from h5pack.storage.read.boxes import Box, Pieces, strides_of
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.runs import cut_at


class Fragments(NamedTuple):
    """Runs of bytes within decoded chunks. ``sizes`` is one number when all are the same."""

    chunks: Array
    offsets: Array
    sizes: Array | int

    @property
    def nbytes(self) -> int:
        return self.sizes * len(self.chunks) if isinstance(self.sizes, int) else int(self.sizes.sum())


def without_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


class Geometry:
    """Datasets end to end. They may differ in length and in the rows of a chunk, and in nothing else."""

    def __init__(self, datasets: Sequence[DatasetInfo], axis: int) -> None:
        first = datasets[0]
        self.dtype = first.dtype
        self.row_shape = without_axis(first.shape, axis)
        self._axis = axis
        self._tile = without_axis(first.chunks or first.shape, axis)
        self._grid = without_axis(first.grid, axis)
        self._strip_count = prod(self.row_shape[:axis]) * prod(self._grid[axis:])
        #: The bytes of one row in one strip.
        self.step = self.dtype.itemsize * prod(self._tile[axis:])
        #: The number of chunks in a band.
        self.tiles = prod(self._grid)
        self._whole = self._strip_count == 1 and self._tile == self.row_shape

        lengths = np.array([info.shape[axis] for info in datasets])
        self._chunk_rows = np.array([(info.chunks or info.shape)[axis] for info in datasets])
        self._bands = -(-lengths // self._chunk_rows)
        self._row_bounds = np.concatenate([[0], np.cumsum(lengths)])
        self._first_chunks = (np.cumsum(self._bands) - self._bands) * self.tiles
        self._chunk_shapes = np.array([info.chunks or info.shape for info in datasets])
        self._grids = np.array([info.grid for info in datasets])
        self.rows = int(self._row_bounds[-1])
        #: The most rows in a chunk.
        self.chunk_rows = int(self._chunk_rows.max())
        #: Whether this is the usual case: one dataset, whose chunks hold whole rows.
        self.simple = len(datasets) == 1 and self._whole
        #: The decoded size of a chunk of each dataset.
        self.chunk_bytes = self._chunk_rows * (self.dtype.itemsize * prod(self._tile))

    @lazy
    def _strips(self) -> tuple[Array, Array, Array]:
        """Where each strip is, in three columns.

        They give its chunk along the axes before the rows, its number within that chunk, and its chunk along
        the axes after the rows.
        """
        axis = self._axis
        outer = lane = np.zeros(1, np.int64)
        for length, side, count in zip(self.row_shape[:axis], self._tile, self._grid, strict=False):
            outer = np.add.outer(outer * count, np.arange(length) // side).reshape(-1)
            lane = np.add.outer(lane * side, np.arange(length) % side).reshape(-1)
        inner = np.arange(prod(self._grid[axis:]))
        outer, lane, inner = (
            np.repeat(outer, len(inner)),
            np.repeat(lane, len(inner)),
            np.tile(inner, len(lane)),
        )
        return outer[:, None], lane[:, None], inner[:, None]

    def fragments(self, starts: Array, lengths: Array | None) -> Fragments:
        """Where runs of rows are: all runs for the first strip, then for the next. No run may be empty."""
        if lengths is None and self.simple:
            bands, within = np.divmod(starts, self.chunk_rows)
            return Fragments(bands, within * self.step, self.step)
        datasets: Array | int = 0
        if len(self._bands) > 1:
            datasets, starts, lengths = cut_at(self._row_bounds, starts, lengths)
        chunk_rows = self._chunk_rows[datasets]
        bands = starts // chunk_rows
        within = starts - bands * chunk_rows
        sizes: Array | int = self.step
        if lengths is not None:
            stops = within + lengths
            if (stops > chunk_rows).any():
                counts = -(-stops // chunk_rows)
                if not isinstance(datasets, int):
                    datasets, chunk_rows = np.repeat(datasets, counts), np.repeat(chunk_rows, counts)
                onward = spans(np.zeros_like(counts), counts)
                bands = np.repeat(bands, counts) + onward
                within = np.maximum(np.repeat(within, counts) - onward * chunk_rows, 0)
                lengths = np.minimum(np.repeat(stops, counts) - onward * chunk_rows, chunk_rows) - within
            if (lengths == lengths[0]).all():
                sizes = int(lengths[0]) * self.step
            else:
                sizes = np.tile(lengths * self.step, self._strip_count)
        if self._strip_count > 1:
            outer, lane, inner = self._strips
            bands = (outer * self._bands[datasets] + bands) * prod(self._grid[self._axis :]) + inner
            within = lane * chunk_rows + within
        if not isinstance(datasets, int):
            bands += self._first_chunks[datasets]
        within *= self.step
        return Fragments(bands.reshape(-1), within.reshape(-1), sizes)

    def pieces(self, box: Box, depth: int) -> tuple[Pieces, Fragments]:
        """The pieces of boxes that name every axis and span ``depth`` rows, and where each piece is.

        Their axes are in the dataset's order.
        """
        datasets, rows, _ = cut_at(self._row_bounds, box.rows, None)
        axis, itemsize = self._axis, self.dtype.itemsize
        starts, sizes = (
            np.insert(box.starts, axis, rows, axis=1),
            (*box.sizes[:axis], depth, *box.sizes[axis:]),
        )
        pieces = Pieces(starts, sizes, self._chunk_shapes[datasets], itemsize)
        datasets = datasets[pieces.boxes]
        chunks = (pieces.corners // pieces.tiles * strides_of(self._grids[datasets])).sum(axis=1)
        chunks += self._first_chunks[datasets]
        return pieces, Fragments(chunks, pieces.offsets * itemsize, pieces.lengths * itemsize)

    def assemble(self, data: Array) -> Array:
        """Rows, from the bytes of their fragments end to end."""
        values = data.view(self.dtype)
        if self._whole:
            return values.reshape((-1, *self.row_shape))
        axis, shape = self._axis, self.row_shape
        grid, tile = self._grid[axis:], self._tile[axis:]
        strips = values.reshape(*shape[:axis], *grid, -1, *tile)
        rows = strips.shape[len(shape)]
        if self._strip_count <= 8 or self.step >= 4096:  # NumPy transposes slowly when the last axis is short
            out = np.empty((rows, *shape), self.dtype)
            for strip in np.ndindex(strips.shape[: len(shape)]):
                region = (slice(n * side, (n + 1) * side) for n, side in zip(strip[axis:], tile, strict=True))
                target = out[(slice(None), *strip[:axis], *region)]
                target[...] = strips[strip][tuple(map(slice, target.shape))]
            return out
        paired = (n for inner in range(len(grid)) for n in (axis + inner, len(shape) + 1 + inner))
        padded = (count * side for count, side in zip(grid, tile, strict=True))
        whole = strips.transpose(len(shape), *range(axis), *paired).reshape(rows, *shape[:axis], *padded)
        return np.ascontiguousarray(whole[(slice(None), *map(slice, shape))])
