"""A store's rows as Arrow record batches, which polars, pandas, DuckDB and Parquet take."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from h5pack.buffers import arrow_array, arrow_bytes, arrow_lists
from h5pack.casting import cast
from h5pack.errors import DataError, quote
from h5pack.reading.blocks import categories_of, read_block, scan, schema_of
from h5pack.schema import Array, Coded, Exported, Field, Media, Ragged, Text, Values, unique_names
from h5pack.units import KIB, MIB

if TYPE_CHECKING:
    from h5pack.reading.store import Store

#: A field with more named columns than this stays one column of lists, as each column costs Arrow dearly.
_MAX_COLUMNS = 10_000
# Arrow counts time in seconds, or in these.
_FINE_UNITS = {"ms": "ms", "us": "us", "ns": "ns", "ps": "ns", "fs": "ns", "as": "ns"}
_REMEDY = "leave it out with fields= (--fields)"


class ArrowRows:
    """A column for each named column of a field, and one for each other field. Threads may share it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._fields = [field for field in schema_of(store) if prod(field.shape)]
        self._names = {name: _strings(Text.of(names), name) for name, names in categories_of(store).items()}
        columns = [column for field in self._fields for column in _columns(field)]
        names = unique_names(column.name for column in columns)
        self.schema = pa.schema(
            pa.field(name, array.type, metadata=column.to_metadata())
            for name, column, array in zip(names, columns, self._arrays(slice(0, 0)), strict=True)
        )
        #: The size of a batch. Each column takes some microseconds, however short it is.
        self.batch_bytes = min(max(4 * MIB, 16 * KIB * len(names)), 64 * MIB)

    def slices(self) -> Iterator[slice]:
        """The rows of each batch."""
        return scan(self._store, self.batch_bytes)

    def batch(self, rows: slice) -> Any:
        return pa.RecordBatch.from_arrays(list(self._arrays(rows)), schema=self.schema)

    def table(self) -> Any:
        """All rows. Even without any there is a batch, which holds the names of categories."""
        return pa.Table.from_batches(map(self.batch, [*self.slices()] or [slice(0, 0)]), self.schema)

    def reader(self) -> Any:
        """A stream, which reads nothing until it is asked for a batch."""
        return pa.RecordBatchReader.from_batches(self.schema, map(self.batch, self.slices()))

    def _arrays(self, rows: slice) -> Iterator[Any]:
        block = read_block(self._store, rows, [field.name for field in self._fields])
        for field in self._fields:
            values = block[field.name]
            if _is_spread(field):
                assert isinstance(values, np.ndarray)
                yield from (_items(column, field.name) for column in np.ascontiguousarray(values.T))
            else:
                yield self._array(values, field.name)

    def _array(self, values: Values, name: str) -> Any:
        if isinstance(values, Text):
            return _strings(values, name)
        if isinstance(values, Media):
            return arrow_bytes(values, values.lengths == 0)
        if isinstance(values, Coded):
            codes = arrow_array(values.codes.clip(0).astype(np.int32), values.codes < 0)  # polars checks all
            names = pa.DictionaryArray.from_arrays(codes, self._names[name], safe=False)
            return names if values.offsets is None else arrow_lists(names, values.offsets)
        if isinstance(values, Ragged):
            return reduce(arrow_lists, values.nesting(), _items(values.values, name))
        return _items(values, name)


def _is_spread(field: Field) -> bool:
    """Whether each of the field's columns is a column of the table."""
    width = len(field.columns or ())
    return not field.varies and field.shape == (width,) and width <= _MAX_COLUMNS


def _columns(field: Field) -> list[Exported]:
    dtype = "bfloat16" if field.bfloat16 else field.dtype.str
    whole = Exported(field.name, dtype, field.original, field.kind == "ragged", columns=field.columns)
    if _is_spread(field):
        return [whole._replace(columns=None, column=name) for name in field.columns or ()]
    if own := field.encoding:
        whole = whole._replace(media="mask" if own.mask else "rgb" if own.mode == "RGB" else own.kind)
    return [whole._replace(attrs=field.attrs or None, varying=field.varying if field.varying > 1 else None)]


def _items(values: Array, name: str) -> Any:
    """Numbers or times, in lists of a fixed size for each axis after the first. NaN and NaT are null."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    flat, changed = cast(values.reshape(-1), _arrow_dtype(values.dtype))
    if changed is None and flat.dtype == "M8[D]":
        days, changed = cast(np.where(np.isnat(flat), 0, flat.view(np.int64)), np.dtype(np.int32))
        array = arrow_array(days, np.isnat(flat)).view(pa.date32())
    else:
        array = arrow_array(flat, np.isnan(flat) if flat.dtype.kind in "fMm" else None)
    if changed is not None:
        raise DataError(f"{values.reshape(-1)[changed][0]} does not fit {array.type}; {_REMEDY}", column=name)
    for side in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, side)
    return array


def _arrow_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The nearest type that Arrow has, and that its readers take: DuckDB has no float16."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    if dtype.kind in "Mm" and dtype != "M8[D]":
        return np.dtype(f"{dtype.kind}8[{_FINE_UNITS.get(np.datetime_data(dtype)[0], 's')}]")
    return dtype


def _strings(text: Text, name: str) -> Any:
    """Empty text is null."""
    try:
        return arrow_bytes(text, text.lengths == 0).cast(pa.large_string())
    except pa.ArrowInvalid:
        bad = next(each for each in text.tolist() if each.encode(errors="ignore").decode() != each)
        raise DataError(
            f"{quote(bad)} is not UTF-8, as Arrow's text must be; {_REMEDY}", column=name
        ) from None
