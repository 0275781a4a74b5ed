"""The sums that a store records for the pages of its uncompressed chunks.

A page that matches its sum is sound. If the sum is missing or differs, the chunk's own checksum decides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from h5pack.errors import StoreError
from h5pack.native.disk import PageSums
from h5pack.schema import Array
from h5pack.storage.chunking import page_bytes
from h5pack.storage.read.datasets import DatasetInfo


class PageTable:
    """The sums of a run of like datasets. ``read`` is that of a reader of their records, end to end."""

    def __init__(
        self, datasets: Sequence[DatasetInfo], read: Callable[[Array, Array | None, bool], Array]
    ) -> None:
        self._read = read
        tile = (datasets[0].chunks or datasets[0].shape)[1:]
        self._page_bytes = page_bytes((1, *tile), datasets[0].dtype.itemsize)
        sizes = np.array([prod(info.chunks or info.shape) * info.dtype.itemsize for info in datasets])
        self._pages_per_chunk = -(-sizes // self._page_bytes)
        self._chunk_edges = np.cumsum([0, *(prod(info.grid) for info in datasets)])
        self._sum_edges = np.cumsum(
            [0, *(info.page_sums.shape[0] if info.page_sums else 0 for info in datasets)]
        )

    def look_up(self, copies: Array) -> PageSums:
        """The sums of the pages that each `COPY` touches. One that takes its whole chunk needs none."""
        chunks, offsets, sizes = copies["chunk"], copies["offset"], copies["size"]
        owners = self._chunk_edges.searchsorted(chunks, side="right") - 1 if len(self._sum_edges) > 2 else 0
        firsts = offsets // self._page_bytes
        counts = (offsets + sizes - 1) // self._page_bytes + 1 - firsts
        earlier_pages = (chunks - self._chunk_edges[owners]) * self._pages_per_chunk[owners]
        firsts += self._sum_edges[owners] + earlier_pages
        known = (sizes < copies["chunk_size"]) & (firsts + counts <= self._sum_edges[owners + 1])
        counts *= known
        try:
            sums = self._read(firsts[known], counts[known] if counts.max() > 1 else None, False)
        except StoreError:
            return PageSums()
        return PageSums(self._page_bytes, sums.astype(np.uint32, copy=False), np.append(0, counts.cumsum()))
