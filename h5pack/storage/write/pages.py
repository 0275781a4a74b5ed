"""Recording a sum for each page of a dataset's chunks, so that a row can be checked without its chunk."""

from __future__ import annotations

from posixpath import dirname

import h5py
import numpy as np

from h5pack.schema import Array
from h5pack.storage import format as layout
from h5pack.units import KIB

# How many sums a chunk of the record holds, and how many pages a dataset needs to get a record.
_CHUNK_SUMS, _LEAST_SUMS = 4 * KIB, KIB


class PageSumWriter:
    """Appends to the record of one dataset. Sums that it is not given stay 0, which means unknown."""

    def __init__(self, group: h5py.Group, path: str, pages_per_chunk: int) -> None:
        self._group = group
        self._name = layout.PAGE_SUMS.format(path)
        self._pages_per_chunk = pages_per_chunk
        self._record: h5py.Dataset | None = None
        self._waiting: list[Array] = []
        # The pages whose sums are waiting.
        self._start = self._stop = 0

    def reopen(self, chunks: int) -> None:
        """Go on after this many chunks, dropping the sums of later ones."""
        self._waiting = []
        self._start = self._stop = chunks * self._pages_per_chunk
        found = self._group.get(self._name)
        if isinstance(found, h5py.Dataset) and found.maxshape == (None,):
            self._record = found
            found.resize(self._start, axis=0)

    def add(self, sums: Array) -> None:
        """The sums of the next chunks, with a row for each."""
        self._waiting.append(np.maximum(sums.reshape(-1), 1))  # 0 means unknown, so it is stored as 1
        self._stop += sums.size
        if self._stop - self._start >= _CHUNK_SUMS:
            self.flush()

    def flush(self) -> None:
        if not self._waiting or (self._record is None and self._stop < _LEAST_SUMS):
            return
        if self._record is None:
            self._record = self._create()
        self._record.resize(self._stop, axis=0)
        self._record[self._start : self._stop] = np.concatenate(self._waiting)
        self._waiting, self._start = [], self._stop

    def _create(self) -> h5py.Dataset:
        # A release before 2.0 may have replaced the field with one of another kind, and left its record.
        if isinstance(self._group.get(parent := dirname(self._name)), h5py.Dataset):
            del self._group[parent]
        self._group.pop(self._name, None)
        return self._group.create_dataset(self._name, (0,), "<u4", maxshape=(None,), chunks=(_CHUNK_SUMS,))
