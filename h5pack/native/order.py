"""Kernels that turn positions in an epoch into rows."""

from __future__ import annotations

import numpy as np

from h5pack.native import Array, extension

GOLDEN = 0x9E3779B97F4A7C15
ROUNDS = 6


def hash_words(numbers: Array, state: int) -> Array:
    """SplitMix64's output after each of these numbers of steps from ``state``."""
    words = numbers.astype(np.uint64, order="C")
    if kernels := extension():
        kernels.hash_words(words, state)
        return words
    words *= np.uint64(GOLDEN)
    words += np.uint64(state)
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def permute(cells: Array, tables: Array, size: int) -> Array:
    """A bijection of ``range(size)``: a Feistel network over a square grid that covers it.

    ``tables`` has a row of uint32 for each of the `ROUNDS`, with a shift for each line of the grid.
    """
    if kernels := extension():
        cells = cells.astype(np.int64, order="C")
        kernels.permute(cells, tables, size)
        return cells
    cells = _mix(cells, tables)
    outside = np.flatnonzero(cells >= size)
    while len(outside):  # walking on from a cell beyond the end keeps it a bijection
        cells[outside] = _mix(cells[outside], tables)
        outside = outside[cells[outside] >= size]
    return cells


def _mix(cells: Array, tables: Array) -> Array:
    """Send each cell through the rounds of the network once."""
    side = tables.shape[1]
    left = cells // side
    right = cells - left * side
    for table in tables:
        left += table[right]
        unsigned = left.view(np.uint64)
        np.minimum(unsigned, unsigned - np.uint64(side), out=unsigned)  # modulo, without dividing
        left, right = right, left
    return np.asarray(left * side + right)


class Pieces:
    """Consecutive pieces of a range that starts at 0, given by their ``ends`` (int64, ascending).

    The kernel starts each search from a table with evenly spaced entries, so it takes a step or two where
    a binary search of random values takes many. The table is no larger than half of the ends, or 256 KiB.
    """

    def __init__(self, ends: Array) -> None:
        self.ends = ends
        self._guide: Array | None = None
        if (kernels := extension()) and 0 < len(ends) < 1 << 32:
            entries = max(len(ends), min(32 * len(ends), 1 << 16))
            self._shift = (int(ends[-1]) // entries).bit_length()
            self._guide = np.empty((int(ends[-1]) >> self._shift) + 1, np.uint32)
            kernels.fill_guide(self._guide, ends, self._shift)

    def find(self, values: Array, threads: int = 1) -> Array:
        """The number of the piece that holds each value."""
        if self._guide is None or not (kernels := extension()):
            return self.ends.searchsorted(values, side="right")
        values = np.require(values, np.int64, ["C", "A"])
        pieces = np.empty(values.shape, np.int64)
        kernels.find_pieces(pieces, values, self.ends, self._guide, self._shift, threads)
        return pieces
