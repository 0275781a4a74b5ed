"""Row maps: for each row of a view, a row of the view under it. Every view is built on one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from h5pack.native.order import Pieces
from h5pack.schema import Array, DType, spans
from h5pack.storage.read.runs import cut_at

# Work on all rows goes this many at a time, so that its temporary arrays stay small.
_STEP_ROWS = 1 << 18
# Listed rows are read as runs if those are at least this long on average.
_RUN_ROWS = 16


class Listed:
    """A row map that holds every row's number, as `row_type`."""

    def __init__(self, rows: Array) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Array) -> Array:
        return self._rows.take(rows).astype(np.int64)

    def map_runs(self, starts: Array, lengths: Array, stream: bool) -> tuple[Array, Array | None]:
        """The rows under these runs, as runs or as single rows."""
        rows = self[rows_of(starts, lengths)]
        if stream and np.count_nonzero(np.diff(rows) != 1) < len(rows) // _RUN_ROWS:
            return _join(rows)
        return rows, None

    def runs(self) -> tuple[Array, Array]:
        """All of it as starts and lengths, with as few runs as can be."""
        return _join(self._rows)

    def count_before(self, rows: Array) -> Array:
        """How many of its rows, which must ascend, are below each of these."""
        return self._rows.searchsorted(rows.astype(self._rows.dtype))


class Runs:
    """A row map of runs that each have ``stride`` between their rows. It holds two numbers for each run."""

    def __init__(self, starts: Array, lengths: Array, stride: int = 1) -> None:
        self.starts, self.lengths = starts[lengths > 0], lengths[lengths > 0]
        #: Where each run starts in the map, and where the last one ends.
        self.bounds = np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int64)
        self.pieces = Pieces(self.bounds[1:])
        self._stride = stride
        self._shifts = self.starts - self.bounds[:-1] * stride

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def __getitem__(self, rows: Array) -> Array:
        shifts = self._shifts if len(self._shifts) == 1 else self._shifts.take(self.pieces.find(rows))
        return np.asarray(shifts + (rows if self._stride == 1 else rows * self._stride))

    def map_runs(self, starts: Array, lengths: Array, stream: bool) -> tuple[Array, Array | None]:
        if self._stride != 1 or not len(self):
            return self[rows_of(starts, lengths)], None
        pieces, starts, cut = cut_at(self.bounds, starts, lengths)
        return self.starts[pieces] + starts, cut

    def runs(self) -> tuple[Array, Array]:
        if self._stride == 1:
            return self.starts, self.lengths
        return self[np.arange(len(self))], np.ones(len(self), np.int64)

    def count_before(self, rows: Array) -> Array:
        if not len(self):
            return np.zeros_like(rows)
        run = np.maximum(self.starts.searchsorted(rows, side="right") - 1, 0)
        within = -((self.starts[run] - rows) // self._stride)
        return np.asarray(self.bounds[run] + within.clip(0, self.lengths[run]))


RowMap = Listed | Runs


def row_type(rows: int) -> DType:
    """The smallest type for the numbers up to ``rows`` that NumPy can index with."""
    return np.min_scalar_type(rows) if rows < 1 << 32 else np.dtype(np.int64)


def row_slices(rows: int, width: int = 1) -> Iterator[slice]:
    """``range(rows)`` in slices of a bounded size, for rows of ``width`` values."""
    size = max(_STEP_ROWS // width, 1)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def row_numbers(rows: slice) -> Array:
    """The rows of a slice from `row_slices`."""
    return np.arange(rows.start, rows.stop)


def as_run(rows: slice) -> tuple[Array, Array]:
    """The rows of a slice from `row_slices`, as starts and lengths."""
    return np.array([rows.start]), np.array([rows.stop - rows.start])


def rows_of(starts: Array, lengths: Array | None) -> Array:
    """Every row of some runs. Without ``lengths`` they are single rows already."""
    if lengths is None:
        return starts
    if len(lengths) == 1:
        return np.arange(starts[0], starts[0] + lengths[0])
    if len(lengths) and (lengths == lengths[0]).all():  # as in windows, and twice as fast
        return np.add.outer(starts, np.arange(lengths[0])).reshape(-1)
    return spans(starts, lengths)


def rows_where(mask: Array) -> Listed:
    """`np.flatnonzero`, without its 8 bytes a row."""
    rows, filled = np.empty(np.count_nonzero(mask), row_type(len(mask))), 0
    for step in row_slices(len(mask)):
        found = np.flatnonzero(mask[step])
        rows[filled : filled + len(found)] = found + step.start
        filled += len(found)
    return Listed(rows)


def _join(rows: Array) -> tuple[Array, Array]:
    """Row numbers as the starts and lengths of runs of consecutive ones."""
    begins = np.ones(len(rows), bool)
    np.not_equal(rows[1:], rows[:-1] + 1, out=begins[1:])
    firsts = np.flatnonzero(begins)
    return rows[firsts].astype(np.int64), np.diff(firsts, append=len(rows))
