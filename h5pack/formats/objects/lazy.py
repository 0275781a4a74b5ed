"""Arrays whose rows are made on demand: those still in a file, and sparse matrices."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import DataError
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
        self._coordinates = [np.asarray(index)[order] for index in coordinates]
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
        if parts["indptr"][0] or count > len(minor) or (lengths < 0).any():
            raise DataError("this sparse matrix is damaged: its row pointers do not fit its values")
        indices = [np.repeat(np.arange(len(lengths), dtype=minor.dtype), lengths), minor[:count]]
        return cls(shape, data[:count], indices[::-1] if format == "csc" else indices[-len(shape) :])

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
