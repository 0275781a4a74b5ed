"""Arrays whose rows are made on demand: those still in a file, lists of arrays, and sparse matrices."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import DataError
from h5pack.files.seeking import SPOOL_BYTES, read_array, read_into
from h5pack.formats.table import BLOCK_BYTES
from h5pack.schema import Array, DType


class Lazy(ABC):
    """An array of at least one dimension that need not fit in memory."""

    shape: tuple[int, ...]
    dtype: DType
    #: The rows come from a file, so one thread takes them, each run starting where the last one stopped.
    in_order = True
    #: The memory that it holds for as long as it lives.
    held_bytes = 0

    @abstractmethod
    def take(self, start: int, stop: int) -> Array:
        """Those rows, in new memory."""

    def whole(self) -> Array:
        return self.take(0, len(self))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]


def move_to(file: Any, position: int) -> None:
    """Go forward by reading, which any stream can do and which keeps its checksum, and back by seeking."""
    if position < file.tell():
        file.seek(position)
    while file.tell() < position:
        if not file.read(min(BLOCK_BYTES, position - file.tell())):
            raise DataError(f"the file is truncated: it ends {position - file.tell():,} bytes too soon")


class FileRows(Lazy):
    """An array that lies in a file in C order, from the byte ``origin`` on."""

    def __init__(self, file: Any, origin: int, shape: tuple[int, ...], dtype: DType) -> None:
        self._file, self._origin, self.shape, self.dtype = file, origin, shape, dtype

    def take(self, start: int, stop: int) -> Array:
        move_to(self._file, self._origin + start * self.nbytes // len(self))
        return read_array(self._file, (stop - start, *self.shape[1:]), self.dtype)


class FortranRows(FileRows):
    """Each column lies unbroken in the file, so rows are gathered in panels, with one read a column."""

    _first = 0
    _panel: Array = np.empty(0)

    def take(self, start: int, stop: int) -> Array:
        if start < self._first or stop > self._first + len(self._panel):
            rows = max(stop - start, len(self) * SPOOL_BYTES // self.nbytes)
            self._read_panel(start, min(rows, len(self) - start))
        return self._panel[start - self._first : stop - self._first].copy(order="K")

    def _read_panel(self, start: int, rows: int) -> None:
        self._panel = np.empty(0)
        columns = np.empty((prod(self.shape[1:]), rows), self.dtype)
        for number, column in enumerate(columns):
            self._file.seek(self._origin + (number * len(self) + start) * self.dtype.itemsize)
            read_into(self._file, column)
        self._first, self._panel = start, columns.reshape(*self.shape[:0:-1], rows).T


class Stacked(Lazy):
    """Arrays of one shape and type, which are joined a few at a time so as not to be held twice."""

    in_order = False

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays, self.shape, self.dtype = arrays, (len(arrays), *arrays[0].shape), arrays[0].dtype
        self.held_bytes = self.nbytes

    def take(self, start: int, stop: int) -> Array:
        return np.array(self._arrays[start:stop])


class Sparse(Lazy):
    """A sparse array, made dense a run of rows at a time. NumPy checks every index, which SciPy does not."""

    in_order = False

    def __init__(self, shape: Any, data: Array, coordinates: list[Array]) -> None:
        self.shape, self.dtype = tuple(map(int, shape)), data.dtype
        for index, side in zip(coordinates, self.shape, strict=True):
            if index.shape != data.shape or (len(index) and not 0 <= index.min() <= index.max() < side):
                raise DataError("this sparse matrix is damaged: its indices do not fit its shape")
        rows = coordinates[0]
        order = np.argsort(rows, kind="stable") if (rows[1:] < rows[:-1]).any() else slice(None)
        self._data = np.asarray(data)[order]
        # The row numbers' type must hold the number of rows too, since `take` searches for it.
        rows = rows.astype(np.promote_types(rows.dtype, np.min_scalar_type(len(self))), copy=False)
        self._coordinates = [np.asarray(index)[order] for index in (rows, *coordinates[1:])]
        self.held_bytes = sum(part.nbytes for part in (self._data, *self._coordinates))

    @classmethod
    def from_parts(cls, format: str, parts: Mapping[str, Any]) -> Sparse:
        """From the attributes of a SciPy matrix of any age, in the format csr, csc or coo."""
        shape, data = parts.get("_shape", parts.get("shape")), parts["data"]
        if format == "coo":
            indices = parts["coords"] if "coords" in parts else (parts["row"], parts["col"])
            return cls(shape, data, list(indices))
        lengths, minor = np.diff(parts["indptr"]), parts["indices"]
        count = int(parts["indptr"][-1])
        major = shape[-1] if format == "csc" else prod(shape[:-1])
        if parts["indptr"][0] or count > len(minor) or (lengths < 0).any() or len(lengths) != major:
            raise DataError("this sparse matrix is damaged: its row pointers do not fit its values")
        indices = [
            np.repeat(np.arange(len(lengths), dtype=np.min_scalar_type(major)), lengths),
            minor[:count],
        ]
        return cls(shape, data[:count], indices[::-1] if format == "csc" else indices[-len(shape) :])

    def is_symmetric(self) -> bool:
        """Whether a square matrix has the very same entries when it is turned."""
        rows, columns = self._coordinates
        one, other = np.lexsort((columns, rows)), np.lexsort((rows, columns))
        pairs = (rows, columns), (columns, rows), (self._data, self._data)
        return all(np.array_equal(own[one], turned[other]) for own, turned in pairs)

    def take(self, start: int, stop: int) -> Array:
        rows, *rest = self._coordinates
        # Bounds of the indices' own type, or NumPy would convert all of those on every call.
        part = slice(*np.searchsorted(rows, np.array([start, stop], rows.dtype)))
        dense = np.zeros((stop - start, *self.shape[1:]), self.dtype)
        np.add.at(dense, (rows[part] - start, *(index[part] for index in rest)), self._data[part])
        return dense


class PickledSparse:
    """Stands in for a SciPy class while unpickling, and only keeps its state."""

    format: str
    _sparse: Sparse

    def __setstate__(self, state: dict[Any, Any]) -> None:
        parts = {key.decode() if isinstance(key, bytes) else key: value for key, value in state.items()}
        self._sparse = Sparse.from_parts(self.format, parts)


def as_lazy(value: Any) -> Lazy | None:
    if isinstance(value, Lazy):
        return value
    if isinstance(value, PickledSparse):
        return value._sparse
    if (scipy := sys.modules.get("scipy.sparse")) and scipy.issparse(value):
        matrix = value if value.format in ("csr", "csc", "coo") else value.tocoo()
        return Sparse.from_parts(matrix.format, vars(matrix))
    return None
