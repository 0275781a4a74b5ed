"""The order of rows in an epoch, and its division into ranks and batches, as pure functions."""

from __future__ import annotations

from dataclasses import dataclass
from math import isqrt

import numpy as np

from h5pack.errors import UsageError
from h5pack.hashing import hash_rows
from h5pack.native.order import ROUNDS, permute
from h5pack.schema import Array, spans
from h5pack.storage.read.lazy import lazy

_SORTED_ROWS = 1 << 16


class Permutation:
    """A random order of ``range(size)``, of which any part can be had without making the rest.

    A small one is a sort by hash. A large one is a Feistel network over a grid that just covers it, so
    a billion rows take a few megabytes and no time to start.
    """

    def __init__(self, size: int, *seeds: int) -> None:
        self._size = size
        self._sorted: Array | None = None
        if size <= _SORTED_ROWS:
            self._sorted = hash_rows(np.arange(size), *seeds).argsort()
            return
        side = isqrt(size - 1) + 1
        hashes = np.array([hash_rows(np.arange(side), *seeds, number) for number in range(ROUNDS)])
        self._tables = (hashes % np.uint64(side)).astype(np.uint32)

    def __getitem__(self, positions: Array) -> Array:
        if self._sorted is not None:
            return self._sorted.take(positions)
        return permute(positions, self._tables, self._size)


@dataclass(frozen=True)
class BatchEdges:
    """Where each of one rank's batches starts, as a position in the epoch's order.

    Ranks take consecutive shares that differ by at most one row, and all get the same number of batches.
    """

    rows: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    #: Whether a rank whose last batch would be empty moves a row there from the batch before.
    borrows: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise UsageError(
                f"rank must be from 0 to world_size - 1 = {self.world_size - 1}, not {self.rank}"
            )
        if 0 < self.rows < self.world_size and not self.drop_last:
            raise UsageError(f"{self.rows} rows cannot give each of {self.world_size} ranks a batch")

    @lazy
    def batches(self) -> int:
        if self.drop_last:
            return self.rows // self.world_size // self.batch_size
        return -(-self.rows // (self.world_size * self.batch_size))

    @lazy
    def first(self) -> int:
        return self.rows * self.rank // self.world_size

    @lazy
    def stop(self) -> int:
        end = self.rows * (self.rank + 1) // self.world_size
        return min(end, self.first + self.batches * self.batch_size)

    def __getitem__(self, batch: int) -> int:
        """Where a batch starts."""
        latest = self.stop - 1 if self.borrows and batch < self.batches else self.stop
        return min(self.first + batch * self.batch_size, latest)

    def spare_row(self) -> tuple[int, int]:
        """The row that fills up this rank's smaller share, as a rank and a place in that rank's last batch.

        With the filled last batches of all ranks end to end, each row comes once before any repeats.
        """
        shares = np.diff(self.rows * np.arange(self.world_size + 1) // self.world_size)
        sizes = shares - (self.batches - 1) * self.batch_size
        filled = np.flatnonzero(np.arange(sizes.max()) < sizes[:, None])
        spare, earlier = filled[filled >= len(filled)], np.count_nonzero(sizes[: self.rank] < sizes.max())
        return divmod(int(spare[earlier % len(spare)]), int(sizes.max()))


class RunOrder:
    """Runs of ``run_rows`` consecutive rows, in random order. One run is short, unless they divide evenly."""

    def __init__(self, rows: int, run_rows: int, *seeds: int) -> None:
        self._run_rows = run_rows
        self._whole, self._short_rows = divmod(rows, run_rows)
        self._order = Permutation(self._whole, *seeds)
        self._short_slot = int(hash_rows(np.array([self._whole]), *seeds, 1)[0]) % (self._whole + 1)

    def runs(self, start: int, stop: int) -> tuple[Array, Array]:
        """The rows at these positions, as starts and lengths, sorted by start."""
        size = self._run_rows
        slots = np.arange(start // size, min((stop - 1) // size + 2, self._whole + 1))
        after, short = slots > self._short_slot, slots == self._short_slot
        begins = slots * size - after * (size - self._short_rows)
        ends = begins + np.where(short, self._short_rows, size)
        runs = np.full(len(slots), self._whole)
        runs[~short] = self._order[(slots - after)[~short]]
        low, high = np.maximum(begins, start), np.minimum(ends, stop)
        starts, lengths = (runs * size + low - begins)[high > low], (high - low)[high > low]
        order = starts.argsort()
        return starts[order], lengths[order]


def bucket_order(lengths: Array, batch_size: int, seeds: tuple[int, ...] | None) -> Array:
    """An order in which each batch has similar lengths. Batches are shuffled by ``seeds``, or else ascend."""
    order = lengths.argsort(kind="stable")
    if seeds is None:
        return order
    batches = -(-len(order) // batch_size)
    # The last batch may be short, and takes its rows from a random place like any other.
    places, sizes = Permutation(batches, *seeds)[np.arange(batches)], np.full(batches, batch_size)
    sizes[-1] = len(order) - (batches - 1) * batch_size
    starts = places * batch_size - np.where(places > places[-1], batch_size - sizes[-1], 0)
    return np.asarray(order[spans(starts, sizes)])
