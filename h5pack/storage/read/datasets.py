"""What there is to know about a dataset, taken once through h5py so that reading needs no h5py."""

from __future__ import annotations

import os
from dataclasses import dataclass
from math import prod

import h5py
import numpy as np

from h5pack.errors import StoreError
from h5pack.schema import Array, DType
from h5pack.storage.codecs import SHUFFLE
from h5pack.storage.read.decoding import Filters, can_decode
from h5pack.storage.read.handle import OpenFile
from h5pack.storage.read.headers import Placement, find_placement

# A sparse dataset can have room for more chunks than a table of them could hold.
_MAX_CHUNKS = 1 << 31
_MAX_CHUNK_BYTES = (1 << 31) - 1


@dataclass(eq=False, slots=True)
class DatasetInfo:
    """One dataset. ``placement`` is None if only h5py can read it."""

    file: OpenFile
    path: str
    shape: tuple[int, ...]
    dtype: DType
    chunks: tuple[int, ...] | None
    filters: Filters
    placement: Placement | None
    #: Where the file's own addresses count from: the size of its userblock.
    base: int = 0
    #: One element of a chunk that was never written. None in h5pack's stores, which write them all.
    fill: bytes | None = None
    #: The first element of each chunk that was written as zeros, where h5pack kept that record.
    blank: Array | None = None

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis. A contiguous dataset counts as one chunk."""
        sides = self.chunks or self.shape
        return tuple(-(-length // max(side, 1)) for length, side in zip(self.shape, sides, strict=True))

    @property
    def holds_text(self) -> bool:
        return h5py.check_string_dtype(self.dtype) is not None

    @property
    def element_dtype(self) -> DType | None:
        """The type within each element, if elements are arrays of varying length."""
        inner = None if self.holds_text else h5py.check_vlen_dtype(self.dtype)
        return None if inner is None else np.dtype(inner)


class Describer:
    """Describes the datasets of one file. It uses h5py's low level, as there may be 100,000 of them."""

    def __init__(self, file: OpenFile, handle: h5py.File) -> None:
        self._file = file
        self._base = int(handle.userblock_size)
        self._usual_addresses = handle.id.get_create_plist().get_sizes() == (8, 8)
        self._number = h5py.h5g.get_objinfo(handle.id).fileno
        self._types: dict[bytes, tuple[DType, bool]] = {}

    def __call__(self, dataset: h5py.h5d.DatasetID, path: str) -> DatasetInfo:
        dtype, standard = self._type_of(dataset)
        shape = dataset.shape or ()
        properties = dataset.get_create_plist()
        layout = properties.get_layout()
        chunks = properties.get_chunk() if layout == h5py.h5d.CHUNKED else None
        filters = [properties.get_filter(n) for n in range(properties.get_nfilters())]
        numbers = tuple(each[0] for each in filters)
        info = DatasetInfo(self._file, path, shape, dtype, chunks, numbers, None, self._base, b"\0")
        if layout == h5py.h5d.VIRTUAL:
            self._check_sources(h5py.Dataset(dataset), path)
        if dtype.subdtype is not None:  # elements that are arrays, which h5py shows as further axes
            info.shape, info.dtype, info.chunks = (*shape, *dtype.shape), dtype.base, None
        usual = all(settings == (dtype.itemsize,) for number, _, settings, _ in filters if number == SHUFFLE)
        if standard and usual and can_decode(numbers) and shape and 0 not in shape:
            info.placement = self._place(dataset, info)
        if info.placement and chunks and _has_own_fill(properties):
            info.fill = np.array(h5py.Dataset(dataset).fillvalue, dtype).tobytes()
        return info

    def _type_of(self, dataset: h5py.h5d.DatasetID) -> tuple[DType, bool]:
        """The NumPy type, and whether the file holds exactly its bytes."""
        stored = dataset.get_type()
        key = stored.encode()
        if key not in self._types:
            try:
                dtype = stored.dtype
            except (TypeError, ValueError):  # NumPy has nothing like it
                dtype = np.dtype(object)
            standard = dtype.kind in "biufcS" and stored == h5py.h5t.py_create(dtype, logical=True)
            self._types[key] = dtype, standard
        return self._types[key]

    def _place(self, dataset: h5py.h5d.DatasetID, info: DatasetInfo) -> Placement | None:
        status = h5py.h5g.get_objinfo(dataset)  # h5o.get_info would walk the whole chunk index
        if status.fileno != self._number or not self._usual_addresses:  # behind an external link
            return None
        placement = find_placement(self._file, self._base, status.objno[0])
        if placement is None or info.chunks is None:
            return placement
        if prod(info.grid) > _MAX_CHUNKS or prod(info.chunks) * info.dtype.itemsize > _MAX_CHUNK_BYTES:
            return None
        return None if placement.kind == "listed" and not self._can_list(dataset) else placement

    def _can_list(self, dataset: h5py.h5d.DatasetID) -> bool:
        """`chunk_iter` misplaces chunks if the one unlimited axis is not the first, or in old releases."""
        unlimited = [side == h5py.h5s.UNLIMITED for side in dataset.get_space().get_simple_extent_dims(True)]
        recent = h5py.version.hdf5_version_tuple >= (1, 14, 4)
        return recent and (sum(unlimited) != 1 or unlimited[0])

    def _check_sources(self, dataset: h5py.Dataset, path: str) -> None:
        """HDF5 reads a virtual dataset's missing source as fill values, and says nothing."""
        if os.environ.get("HDF5_VDS_PREFIX"):
            return
        folder = os.path.dirname(dataset.file.filename)
        for name in {source.file_name for source in dataset.virtual_sources()} - {"."}:
            places = (name, os.path.join(folder, name), os.path.join(folder, os.path.basename(name)))
            if "%" not in name and not any(map(os.path.exists, places)):
                raise StoreError(
                    f"{self._file.path}: the virtual dataset {path} needs {name}, which is missing"
                )


def _has_own_fill(properties: h5py.h5p.PropDCID) -> bool:
    defined = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    return bool(defined and properties.get_fill_time() != h5py.h5d.FILL_TIME_NEVER)
