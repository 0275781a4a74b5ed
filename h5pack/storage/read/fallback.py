"""Reading rows through h5py: for other filters, virtual and compact datasets, and types of varying size."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import h5py
import numpy as np

from h5pack.errors import StoreError, quote
from h5pack.schema import Array, DType, spans
from h5pack.storage.codecs import load_plugins
from h5pack.storage.read.boxes import Box
from h5pack.storage.read.datasets import DatasetInfo, sequence_dtype
from h5pack.storage.read.geometry import without_axis
from h5pack.storage.read.index import DamageError
from h5pack.units import KIB

# Reading this much more costs no more than another call.
_GAP_BYTES = 4 * KIB
_MAX_GAP_ROWS = 64
_LAST_BUILT_IN_FILTER = 6


class H5pyReader:
    """The rows of one dataset, with the interface of `DirectReader`."""

    def __init__(self, info: DatasetInfo, name: str, axis: int) -> None:
        self._info = info
        self._name = name
        self._axis = axis
        self.rows = info.shape[axis]

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Array:
        info = self._info
        info.file.check()
        rows = starts if lengths is None else spans(starts, lengths)
        out = np.empty((len(rows), *without_axis(info.shape, self._axis)), info.dtype)
        if not out.size:
            return out
        order = rows.argsort(kind="stable")
        rows = rows[order]
        gap = min(1 + _GAP_BYTES // out[:1].nbytes, _MAX_GAP_ROWS)
        for first, last in pairwise([0, *(np.flatnonzero(np.diff(rows) > gap) + 1).tolist(), len(rows)]):
            start, stop = int(rows[first]), int(rows[last - 1]) + 1
            with info.file.doubting_cache():
                run = self._read_run(start, stop)
            if len(starts) == 1:
                return np.ascontiguousarray(run)
            out[order[first:last]] = run[rows[first:last] - start]
        return out

    def read_box(self, box: Box, depth: int) -> Array:
        self._info.file.check()
        runs = []
        for row, low, high in zip(
            *(each.tolist() for each in (box.rows, box.starts, box.starts + box.sizes)), strict=True
        ):
            with self._info.file.doubting_cache():
                runs.append(self._read_run(row, row + depth, list(map(slice, low, high))))
        return np.array(runs)

    def _read_run(self, start: int, stop: int, within: Sequence[slice] = ()) -> Array:
        info = self._info
        # The sources of a virtual dataset may have any filter.
        if info.chunks is None or max(info.filters, default=0) > _LAST_BUILT_IN_FILTER:
            load_plugins()
        try:
            with self._dataset() as dataset:
                run = _read_along(dataset, self._axis, start, stop, within)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            self._check_filters()
            raise DamageError(info, self._name, start, stop, f"HDF5 cannot read them ({error})") from error
        _mend_byte_order(run, info.dtype)
        return np.moveaxis(run, self._axis, 0)

    @contextmanager
    def _dataset(self) -> Iterator[h5py.Dataset]:
        info = self._info
        if info.external_folder is None:
            yield info.file.dataset(info.path)
            return
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_efile_prefix(os.fsencode(info.external_folder))
        with info.file.open_h5py() as file:
            yield h5py.Dataset(h5py.h5d.open(file.id, info.path.encode(errors="surrogateescape"), access))

    def _check_filters(self) -> None:
        for number in self._info.filters:
            if not h5py.h5z.filter_avail(number):
                raise StoreError(
                    f"{self._info.file.path}: field {quote(self._name)} needs HDF5 filter {number}, which is "
                    "not installed; put its plugin on HDF5_PLUGIN_PATH, or leave it out with fields= "
                    "(on the command line, --drop)"
                )


def _read_along(dataset: h5py.Dataset, axis: int, start: int, stop: int, within: Sequence[slice]) -> Array:
    """``within`` is for the leading axes of a row."""
    stored, index = dataset.id.get_type(), [*within, *[slice(None)] * (axis - len(within))]
    if not stored.detect_class(h5py.h5t.BITFIELD) or dataset.dtype.hasobject:
        return np.asarray(dataset[(*index[:axis], slice(start, stop), *index[axis:])])
    # h5py cannot convert PyTables' booleans, so the bytes are read as they are.
    shape = (*dataset.shape[:axis], stop - start, *dataset.shape[axis + 1 :])
    run, space = np.empty(shape, dataset.dtype), dataset.id.get_space()
    space.select_hyperslab(tuple(start if n == axis else 0 for n in range(len(shape))), shape)
    dataset.id.read(h5py.h5s.create_simple(shape), space, run, stored)
    return run[(*index[:axis], slice(None), *index[axis:])]


def _mend_byte_order(values: Array, dtype: DType) -> None:
    """Give sequences in a foreign byte order their true type: h5py calls them native, and swaps nothing."""
    for name in dtype.names or ():
        _mend_byte_order(values[name], dtype[name].base)
    inner = sequence_dtype(dtype)
    if inner is not None and inner.kind in "iufc" and not inner.isnative and _mislabels_sequences():
        for place in np.ndindex(values.shape):
            values[place] = values[place].view(inner)


@cache
def _mislabels_sequences() -> bool:
    one = np.ones(1, np.dtype("i4").newbyteorder())
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("one", (1,), h5py.vlen_dtype(one.dtype))
        dataset[0] = one
        return bool(dataset[0][0] != 1)
