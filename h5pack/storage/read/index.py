"""The table of chunks for a run of datasets, filled in from the file as chunks are asked for.

No copy of it is ever stored: after an edit with h5py, a stale entry would give old data with a good checksum.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import StoreError, quote
from h5pack.schema import Array
from h5pack.storage.read.btree import BTree, Entries
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.decoding import ChunkError
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.runs import cut_at, group_equal

#: The address of a chunk that was never written. An address of 0 has not been looked up yet.
UNWRITTEN = -1


class ChunkIndex:
    """Chunks are numbered through the datasets, and in C order over the grid of each."""

    def __init__(self, datasets: Sequence[DatasetInfo], name: str, axis: int, memory: Memory) -> None:
        self.datasets = datasets
        self.bounds = np.cumsum([0, *(prod(info.grid) for info in datasets)])
        self._name = name
        self._axis = axis
        self._memory = memory
        self._place = memory.reserve(4 * len(self))
        self._trees: dict[int, BTree] = {}
        self._listed: set[int] = set()

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trees": {}, "_listed": set()}

    @property
    def _table(self) -> tuple[Array, ...]:
        return self._memory.columns(self._place, 4)

    @property
    def addresses(self) -> Array:
        """The address of each chunk that has been looked up, and 0 for the others."""
        return self._table[0]

    @property
    def checked(self) -> Array:
        """The address of each chunk that a reader has found sound, and 0 for the others."""
        return self._table[3]

    def look_up(self, chunks: Array) -> tuple[Array, Array, Array]:
        """Each chunk's address, stored size and filter mask."""
        addresses, sizes, masks, _ = self._table
        unknown = chunks[addresses[chunks] == 0]
        if len(unknown):
            owners, numbers, _ = cut_at(self.bounds, unknown, None)
            order, edges = group_equal(owners)
            for start, stop in pairwise(edges):
                try:
                    self._load(int(owners[order[start]]), numbers[order[start:stop]])
                except ChunkError as error:
                    raise self.damage(self._blame(unknown[order[start:stop]]), error) from error
        return addresses[chunks], sizes[chunks], masks[chunks]

    def _blame(self, chunks: Array) -> int:
        """The first of these chunks that cannot be looked up."""
        owners, numbers, _ = cut_at(self.bounds, chunks, None)
        while len(chunks) > 1:
            half = len(chunks) // 2
            try:
                self._load(int(owners[0]), numbers[:half])
                chunks, numbers = chunks[half:], numbers[half:]
            except ChunkError:
                chunks, numbers = chunks[:half], numbers[:half]
        return int(chunks[0])

    def _load(self, owner: int, numbers: Array) -> None:
        info, first = self.datasets[owner], self.bounds[owner]
        addresses, sizes, masks, _ = self._table
        if owner not in self._listed:
            entries = self._find(owner, numbers)
            if (entries.addresses + entries.sizes > info.file.size).any():
                raise ChunkError("the chunk index points outside the file")
            # The address goes in last: other threads and processes take it as the sign of a full entry.
            sizes[first + entries.numbers] = entries.sizes
            masks[first + entries.numbers] = entries.masks
            addresses[first + entries.numbers] = entries.addresses
            if owner not in self._trees:
                self._listed.add(owner)
        addresses[first + numbers[addresses[first + numbers] == 0]] = UNWRITTEN

    def _find(self, owner: int, numbers: Array) -> Entries:
        """Entries of one dataset that include these, if they were written."""
        info = self.datasets[owner]
        assert info.placement is not None
        if info.placement.kind != "btree":
            return _list_chunks(info)
        if owner not in self._trees:
            self._trees[owner] = BTree(info)
        return self._trees[owner].find(numbers)

    def locate(self, chunk: int) -> tuple[DatasetInfo, tuple[int, ...]]:
        """A chunk's dataset, and its first element there."""
        owner = int(self.bounds.searchsorted(chunk, side="right")) - 1
        info = self.datasets[owner]
        position = np.unravel_index(chunk - self.bounds[owner], info.grid)
        return info, tuple(int(n) * side for n, side in zip(position, info.chunks or info.shape, strict=True))

    def damage(self, chunk: int, problem: object) -> DamageError:
        info, corner = self.locate(chunk)
        start = corner[self._axis]
        stop = min(start + (info.chunks or info.shape)[self._axis], info.shape[self._axis])
        return DamageError(info, self._name, start, stop, str(problem))


class DamageError(StoreError):
    """The rows of a field from ``start`` to before ``stop`` cannot be read."""

    def __init__(
        self, info: DatasetInfo | str, name: str = "", start: int = 0, stop: int = 0, problem: str = ""
    ) -> None:
        self.start, self.stop, self.problem = start, stop, problem
        if not isinstance(info, str):  # pickle and DataLoader rebuild an error from its message alone
            within = "" if info.path.split("/")[1] == name else f" (dataset {info.path})"
            place = f"field {quote(name)}{within}, rows {start} to {stop - 1}"
            info = f"{info.file.path} is damaged: {place}: {problem}"
        super().__init__(info)


def _list_chunks(info: DatasetInfo) -> Entries:
    """Every chunk of a dataset that is contiguous, or has an index that only HDF5 reads."""
    assert info.placement is not None
    if info.chunks is None:
        return Entries(*np.array([[0], [info.placement.address], [info.nbytes], [0]]))
    found: list[int] = []
    try:
        info.file.dataset(info.path).id.chunk_iter(
            lambda chunk: found.extend(
                (chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset)
            )
        )
        table = np.array(found, np.int64).reshape(-1, 3 + len(info.shape))
        numbers = np.asarray(np.ravel_multi_index(tuple((table[:, 3:] // info.chunks).T), info.grid))
    except (KeyError, OSError, OverflowError, RuntimeError, ValueError) as error:
        raise ChunkError(f"the chunk index cannot be read ({error})") from error
    return Entries(numbers, table[:, 0], table[:, 1], table[:, 2])
