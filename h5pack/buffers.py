"""NumPy arrays as Arrow arrays. They go as buffers, since Arrow's friendlier constructors import pandas."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from h5pack.schema import Array, Ragged


def arrow_array(values: Array, missing: Array | None = None) -> Any:
    """A 1-D array, with nulls where ``missing``. It shares the memory of contiguous numbers."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    return _from_buffers(pa.from_numpy_dtype(values.dtype), len(values), missing, data)


def arrow_bytes(rows: Ragged, missing: Array | None = None) -> Any:
    """Rows of bytes, such as text, which is not checked to be UTF-8."""
    return _from_buffers(pa.large_binary(), len(rows), missing, rows.offsets, rows.values)


def arrow_lists(items: Any, offsets: Array) -> Any:
    """A list of the items between each two offsets."""
    return pa.LargeListArray.from_arrays(arrow_array(offsets.astype(np.int64, copy=False)), items)


def _from_buffers(kind: Any, length: int, missing: Array | None, *arrays: Array) -> Any:
    valid = np.packbits(~missing, bitorder="little") if missing is not None and missing.any() else None
    buffers = [
        None if each is None else pa.py_buffer(np.ascontiguousarray(each)) for each in (valid, *arrays)
    ]
    return pa.Array.from_buffers(kind, length, buffers)
