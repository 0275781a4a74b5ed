"""What there is to know about a dataset, taken once through h5py so that reading needs no h5py."""

from __future__ import annotations

import operator
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import h5py
import numpy as np

from h5pack.bfloat16 import BITS
from h5pack.errors import StoreError
from h5pack.schema import Array, DType
from h5pack.storage.access import open_h5py
from h5pack.storage.codecs import SHUFFLE
from h5pack.storage.format import FORMAT_ATTRIBUTE, hdf5_bfloat16
from h5pack.storage.read.decoding import Filters, can_decode
from h5pack.storage.read.handle import OpenFile
from h5pack.storage.read.headers import Placement, find_placement
from h5pack.system import real_path

# A sparse dataset can have room for more chunks than a table of them could hold.
_MAX_CHUNKS = 1 << 31
_MAX_CHUNK_BYTES = (1 << 31) - 1


class _Missing(Exception):
    """What a virtual or external dataset needs from another file, and does not get."""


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
    #: The sums of the pages of its chunks, where h5pack kept that record.
    page_sums: DatasetInfo | None = None
    #: The folder of the raw files that hold its values, if that is not the working folder.
    external_folder: str | None = None

    @property
    def nbytes(self) -> int:
        """The size of its values, decoded."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis. A contiguous dataset counts as one chunk."""
        sides = self.chunks or self.shape
        return tuple(-(-length // max(side, 1)) for length, side in zip(self.shape, sides, strict=True))


def is_text(dtype: DType) -> bool:
    """Whether a type is one of HDF5's strings, of fixed or varying length."""
    return h5py.check_string_dtype(dtype) is not None


def sequence_dtype(dtype: DType) -> DType | None:
    """The type within each element, if elements are arrays of varying length."""
    inner = None if is_text(dtype) else h5py.check_vlen_dtype(dtype)
    return None if inner is None else np.dtype(inner)


def enum_names(dtype: DType) -> dict[int, str] | None:
    """The name of each value, if the type is an enum."""
    values = h5py.check_enum_dtype(dtype)
    return None if values is None else {int(value): name for name, value in values.items()}


class Describer:
    """Describes the datasets of one file. It uses h5py's low level, as there may be 100,000 of them."""

    def __init__(self, file: OpenFile, handle: h5py.File) -> None:
        self._file = file
        self._base = int(handle.userblock_size)
        self._usual_addresses = handle.id.get_create_plist().get_sizes() == (8, 8)
        self._number = h5py.h5g.get_objinfo(handle.id).fileno
        self.is_netcdf = _is_netcdf(handle, file.path)
        self._types: dict[bytes, tuple[DType, bool]] = {}

    def __call__(self, dataset: h5py.h5d.DatasetID, path: str, *, bits: bool = False) -> DatasetInfo:
        """With ``bits``, bfloat16 is described as `BITS`, unless h5py has to read it."""
        dtype, standard = self._type_of(dataset)
        if bits and not standard and dataset.get_type() == hdf5_bfloat16():
            info = self._describe(dataset, path, BITS, True)
            if info.placement or not info.nbytes:
                return info
        return self._describe(dataset, path, dtype, standard)

    def _describe(self, dataset: h5py.h5d.DatasetID, path: str, dtype: DType, standard: bool) -> DatasetInfo:
        shape = dataset.shape or ()
        properties = dataset.get_create_plist()
        layout = properties.get_layout()
        chunks = properties.get_chunk() if layout == h5py.h5d.CHUNKED else None
        filters = [properties.get_filter(n) for n in range(properties.get_nfilters())]
        numbers = tuple(each[0] for each in filters)
        info = DatasetInfo(self._file, path, shape, dtype, chunks, numbers, None, self._base, b"\0")
        if not self._file.is_remote and (layout == h5py.h5d.VIRTUAL or properties.get_external_count()):
            try:
                _check_virtual(dataset, set())
                info.external_folder = _find_external(dataset)
            except _Missing as error:
                del properties  # HDF5 crashes at exit if a traceback still holds those of a virtual dataset
                raise StoreError(f"{self._file.path}: the dataset {path} needs {error}") from None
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


def _is_netcdf(handle: h5py.File, path: str) -> bool:
    """netCDF has signed its files since 2016. Older ones are known by their ending and their dimensions."""
    if FORMAT_ATTRIBUTE in handle.attrs:
        return False
    if "_NCProperties" in handle.attrs or "_nc3_strict" in handle.attrs:
        return True
    members = handle.values() if re.search(r"(?i)\.(nc4?|cdf)\b[^/]*$", path) else ()
    return any(each is not None and "DIMENSION_LIST" in each.attrs for each in members)


def _has_own_fill(properties: h5py.h5p.PropDCID) -> bool:
    defined = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    return bool(defined and properties.get_fill_time() != h5py.h5d.FILL_TIME_NEVER)


def _check_virtual(dataset: h5py.h5d.DatasetID, seen: set[tuple[str, str]]) -> None:
    """HDF5 reads what is missing behind a virtual dataset as fill values, and says nothing."""
    own = os.fsdecode(h5py.h5f.get_name(dataset))
    for name, inner, least_values, least_shape in _virtual_sources(dataset):
        if "%b" in name + inner:  # a numbered series, which ends where its files do
            continue
        name, inner = name.replace("%%", "%"), inner.replace("%%", "%")
        path = own if name == "." else _find_virtual(name, os.path.dirname(own))
        try:
            source = open_h5py(path)
        except StoreError:
            raise _Missing(f"{name}, which is damaged or being written") from None
        with source:
            found = source.get(inner)
            if not isinstance(found, h5py.Dataset):
                raise _Missing(f"{inner} in {path}, which is missing")
            if prod(found.shape) < least_values or any(map(operator.lt, found.shape, least_shape)):
                raise _Missing(f"more of {inner} in {path} than its shape {found.shape} holds")
            if (key := (real_path(path), inner)) not in seen:
                seen.add(key)
                _check_virtual(found.id, seen)
                if _find_external(found.id):
                    raise _Missing(
                        f"the raw files beside {path}; work in that folder, where HDF5 looks for them"
                    )


def _find_virtual(name: str, folder: str) -> str:
    """A virtual dataset's source file, by the places that HDF5 tries, in its order."""
    places = [name] if os.path.isabs(name) else []
    relative = os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    places += [os.path.join(prefix, relative) for prefix in (*filter(None, prefixes), folder, "")]
    for place in places:
        if os.path.exists(place):
            return place
    raise _Missing(f"{name}, which is missing")


def _virtual_sources(dataset: h5py.h5d.DatasetID) -> list[tuple[str, str, int, tuple[int, ...]]]:
    """The file and dataset of each source, and the number of values or the shape that it must have."""
    properties, sources = dataset.get_create_plist(), []
    for number in range(properties.get_virtual_count() if properties.get_layout() == h5py.h5d.VIRTUAL else 0):
        values, shape = 0, tuple[int, ...]()
        with suppress(OSError, RuntimeError, TypeError, ValueError):  # it takes nothing, or all that there is
            taken = properties.get_virtual_srcspace(number)
            if taken.get_select_type() == h5py.h5s.SEL_ALL:
                values = properties.get_virtual_vspace(number).get_select_npoints()
            else:
                shape = tuple(last + 1 if last < 2**62 else 0 for last in taken.get_select_bounds()[1])
        names = properties.get_virtual_filename(number), properties.get_virtual_dsetname(number)
        sources.append((*names, values, shape))
    return sources


def _find_external(dataset: h5py.h5d.DatasetID) -> str | None:
    """Check a dataset's raw files, as HDF5 reads zeros past their end. Those beside the HDF5 file win."""
    properties = dataset.get_create_plist()
    parts = [properties.get_external(number) for number in range(properties.get_external_count())]
    names = [os.fsdecode(name) for name, _, _ in parts]
    beside = os.path.dirname(os.fsdecode(h5py.h5f.get_name(dataset)))
    folder = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", beside)
    if not folder and all(os.path.exists(os.path.join(beside, name)) for name in names):
        folder = beside
    left = prod(dataset.shape or ()) * dataset.get_type().get_size()
    for name, (_, offset, size) in zip(names, parts, strict=True):
        wanted, path = min(size, left), os.path.join(folder, name)
        if wanted and not os.path.isfile(path):
            raise _Missing(f"{name}, which is missing")
        if wanted and os.path.getsize(path) < offset + wanted:
            raise _Missing(f"{offset + wanted:,} bytes of {name}, which has {os.path.getsize(path):,}")
        left -= wanted
    elsewhere = folder and not all(map(os.path.isabs, names)) and not os.path.samefile(folder, ".")
    return folder if elsewhere else None
